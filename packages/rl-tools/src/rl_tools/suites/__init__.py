"""Benchmark suites as Gymnasium environments. Each module has a factory `make`, and needs an extra of this package.

Stored configs name these factories in `env.id`, so they must not move.
"""
