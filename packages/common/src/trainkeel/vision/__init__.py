"""Image sources, crops, PSNR, SSIM and the Fréchet distance, in numpy. See docs/images.md."""

import lazy_loader

# The public names stand in __init__.pyi and load on first use, so that `DataConfig` imports without numpy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
