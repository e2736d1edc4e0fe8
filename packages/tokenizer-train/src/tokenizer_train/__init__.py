"""Image tokenizers (2D, 1D, Prologue) and their autoregressive prior."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
