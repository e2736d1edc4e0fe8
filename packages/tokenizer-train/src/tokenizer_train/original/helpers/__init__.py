"""The original project's helper functions, for those who keep a training loop of their own."""
