"""The original project's helpers, for those who keep a training loop of their own."""
