"""Optimizers, learning-rate schedules and moving averages of weights.

A new optimizer gets a branch in `optimizers.make_optimizer`, and a new schedule goes in `schedules.py`. A package
offers either one by adding its name to the choices in its config.
"""

import lazy_loader

# __init__.pyi lists what the packages may import from this folder. Each name loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
