"""Fits a posterior on the core's training loop."""
