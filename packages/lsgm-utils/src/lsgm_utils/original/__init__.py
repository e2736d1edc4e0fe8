"""The original's checkpoints, arguments and data files."""
