"""Entropies of tokens, and bar charts over token positions. These work on any tokens, with no model or config."""
