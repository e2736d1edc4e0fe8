"""Read, prepare and score images. See docs/images.md.

- `sources/`: where images come from, such as folders, shards and arrays. A new image source goes there.
- `formats/`: one decoder for each kind of file.
- `data/`: the `data.` config, splits, preprocessing, crops and batches.
- `metrics/`: PSNR, SSIM and Fréchet distances.
- `fidelity/`: FID and its feature networks.
- `commands/`: what the image packages' verbs share.

Only the last two need torch.
"""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that `DataConfig` imports without numpy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
