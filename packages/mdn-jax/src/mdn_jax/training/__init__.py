"""Fitting a posterior on the core's loop."""
