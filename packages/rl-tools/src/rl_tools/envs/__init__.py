"""Stepping environments."""
