"""Fast paths that several packages share.

Each one asks `use_fast_path`, and stands beside a plain form that the tests compare it with. A fast path is worth
keeping only if it shortens a whole training step by a tenth or more.
"""

import lazy_loader

# __init__.pyi lists what the packages may import from this folder. Each name loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
