"""A Fréchet distance that needs no pretrained network, because it is taken on principal components of pixels."""

from typing import TYPE_CHECKING, Any

import numpy as np

from trainkeel.errors import UserError, import_extra
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import open_images
from trainkeel.vision.metrics.frechet import Moments, frechet_distance

if TYPE_CHECKING:
    from torch import Tensor

COMPONENTS = 64
LARGEST_SIDE = 32
LOADED_IMAGES = 1000  # Images are loaded this many at a time.
MOMENT_ROWS = 4096  # Rows are converted to float64 this many at a time.


def pixel_frechet_distance(samples: object, test: object, train: object) -> float:
    """Compute the `frechet_distance` that the packages' `eval` commands report, for images from anywhere.

    Pixels are scaled to [0, 1], pooled to at most 32 a side, and projected on the top 64 principal components of the
    training images. Fewer images give a larger distance, so compare equal counts. This function needs torch.

    Args:
        samples: An `ImageSet` or a source for `open_images`, such as the `images` that a package's `sample` returns.
        test: The real images to compare with, given in the same way.
        train: The images whose principal components are used, given in the same way.

    Returns:
        The distance between `samples` and `test`.

    Raises:
        UserError: The sets differ in their images' shape, or one has fewer than 2 images.
    """
    sets = {
        name: source if isinstance(source, ImageSet) else open_images(source)
        for name, source in (("train", train), ("test", test), ("samples", samples))
    }
    for name, images in sets.items():
        if images.shape != sets["train"].shape:
            raise UserError(f"{name} has images of {list(images.shape)}, but train of {list(sets['train'].shape)}")
        if len(images) < 2:
            raise UserError(f"{name}: a Fréchet distance needs at least 2 images, got {len(images)}")
    basis, real, drawn = map(_load_pooled, sets.values())
    return float(principal_distance(basis, real, drawn)["frechet_distance"])


def pooled_pixels(images: "Tensor") -> "Tensor":
    """Pool images [B, C, H, W] in [-1, 1] to at most 32 pixels a side, and return rows [B, D] in [0, 1] on the CPU."""
    from torch.nn.functional import adaptive_avg_pool2d  # Imported here, since `trainkeel.vision` works without torch.

    size = min(images.shape[2], LARGEST_SIDE), min(images.shape[3], LARGEST_SIDE)
    return adaptive_avg_pool2d(images.cpu(), size).flatten(1) / 2 + 0.5


def principal_distance(
    train: np.ndarray, test: np.ndarray, samples: np.ndarray, of: str = "the training images' pixels"
) -> dict[str, Any]:
    """Compute the distance between `samples` and `test` on the principal components of `train`, all [n, D].

    Returns:
        `frechet_distance`, and `frechet_features`, which describes the components as being those `of` something.
    """
    if min(len(train), len(test), len(samples)) < 2:
        return {"frechet_distance": None, "frechet_features": "none: a set has fewer than 2 images"}
    moments = _moments(train)
    _, ascending = np.linalg.eigh(moments.covariance)
    components = ascending[:, ::-1][:, : min(COMPONENTS, len(train) - 1)]
    real = _moments((test - moments.mean) @ components)
    fake = _moments((samples - moments.mean) @ components)
    return {
        "frechet_distance": frechet_distance(fake.mean, fake.covariance, real.mean, real.covariance),
        "frechet_features": f"{components.shape[1]} principal components of {of}",
    }


def _load_pooled(images: ImageSet) -> np.ndarray:
    torch = import_extra("torch", "common", "torch")
    parts = np.array_split(range(len(images)), 1 + len(images) // LOADED_IMAGES)
    batches = (torch.from_numpy(images.load_batch(rows)["images"]) for rows in parts)
    return np.concatenate([pooled_pixels(batch).numpy() for batch in batches])


def _moments(rows: np.ndarray) -> Moments:
    moments = Moments()
    for start in range(0, len(rows), MOMENT_ROWS):
        moments.update(rows[start : start + MOMENT_ROWS])
    return moments
