"""Tests of whether a posterior can be trusted, on B simulated pairs (θ*, x) with n draws for each."""

import lazy_loader

# __init__.pyi lists the public names. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
