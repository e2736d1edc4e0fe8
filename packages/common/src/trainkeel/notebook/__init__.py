"""What trainkeel shows in a notebook. Outside of one, nothing here has any effect."""

import lazy_loader

# __init__.pyi lists what the packages may import from this folder. Each name loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
