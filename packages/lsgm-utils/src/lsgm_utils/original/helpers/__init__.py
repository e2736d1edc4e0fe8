"""The original's helpers for its own training scripts."""
