"""Posterior draws for real observations."""
