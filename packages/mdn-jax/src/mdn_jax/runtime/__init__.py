"""Devices, compilation and array storage in JAX."""
