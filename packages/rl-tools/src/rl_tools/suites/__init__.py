"""Benchmark suites as Gymnasium environments. Each module has a factory `make` and needs an extra."""
