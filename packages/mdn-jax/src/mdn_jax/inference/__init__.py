"""Reads real observations, and holds the posterior draws for them."""
