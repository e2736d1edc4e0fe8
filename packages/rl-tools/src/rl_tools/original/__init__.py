"""The files of the original R2-Dreamer code."""
