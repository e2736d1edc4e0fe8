"""Everything for users of the original R2-Dreamer code: reading its files, and its helper functions."""
