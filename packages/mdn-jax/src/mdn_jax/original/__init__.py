"""The original project's checkpoints and run folders."""
