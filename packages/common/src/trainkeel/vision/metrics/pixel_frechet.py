"""The `frechet_distance` of the packages' `eval` commands, for images from anywhere."""

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import open_images

BATCH = 1000


def pixel_frechet_distance(samples: object, test: object, train: object) -> float:
    """Between `samples` and `test`, on the top 64 principal components of the pixels of `train`. It needs torch.

    Each is an `ImageSet` or a source for `open_images`, such as the `images` that a package's `sample` returns. Pixels
    are scaled to [0, 1] and pooled to at most 32 a side. Fewer images give a larger distance, so compare equal counts.
    """
    import trainkeel.torch  # noqa: F401 (without torch, it names the extra to install)
    from trainkeel.vision.metrics.pixel_scores import principal_distance

    sets = {
        name: source if isinstance(source, ImageSet) else open_images(source)
        for name, source in (("train", train), ("test", test), ("samples", samples))
    }
    for name, images in sets.items():
        if images.shape != sets["train"].shape:
            raise UserError(f"{name} has images of {list(images.shape)}, but train of {list(sets['train'].shape)}")
        if len(images) < 2:
            raise UserError(f"{name}: a Fréchet distance needs at least 2 images, got {len(images)}")
    basis, real, drawn = map(_pixels, sets.values())
    return float(principal_distance(basis, real, drawn)["frechet_distance"])


def _pixels(images: ImageSet) -> np.ndarray:
    """[n, D] in [0, 1]."""
    import torch

    from trainkeel.vision.metrics.pixel_scores import shrink

    batches = (
        images.load_batch(rows)["images"] for rows in np.array_split(range(len(images)), 1 + len(images) // BATCH)
    )
    return np.concatenate([shrink(torch.from_numpy(batch)).flatten(1).numpy() / 2 + 0.5 for batch in batches])
