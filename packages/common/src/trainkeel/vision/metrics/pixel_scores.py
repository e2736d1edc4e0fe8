"""A Fréchet distance that needs no pretrained network: on principal components of pixels. This imports torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from trainkeel.torch import Batches, Runtime, in_turns
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.metrics.frechet import Moments, frechet_distance

COMPONENTS = 64
LARGEST_SIDE = 32


def shrink(images: Tensor) -> Tensor:
    """To at most 32 pixels a side, on the CPU."""
    return F.adaptive_avg_pool2d(images.cpu(), (min(images.shape[2], LARGEST_SIDE), min(images.shape[3], LARGEST_SIDE)))


def pixel_features(batches: Iterator[Tensor], count: int, runtime: Runtime, title: str | None = None) -> np.ndarray:
    """[count, D] from each rank's images [B, C, H, W]."""
    return np.concatenate(list(in_turns((shrink(x).flatten(1) / 2 + 0.5 for x in batches), count, runtime, title)))


def real_features(
    images: Subset, runtime: Runtime, batch_size: int, workers: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """`pixel_features` of a set, and its labels."""
    batches = Batches(images, batch_size * runtime.size, workers=workers, ranks=runtime).in_order()
    labels = images.dataset.labels
    return pixel_features((batch["images"] for batch in batches), len(images), runtime), (
        None if labels is None else labels[images.indices]
    )


def pixels_of(training: bool) -> str:
    """Return the name of what principal components were fitted on: the training images, or else the scored ones."""
    return "the training images' pixels" if training else "the scored images' pixels"


def principal_distance(
    train: np.ndarray, test: np.ndarray, samples: np.ndarray, of: str = pixels_of(training=True)
) -> dict[str, Any]:
    """The distance between `samples` and `test` on the principal components of `train`, all [n, D], and its name."""
    if min(len(train), len(test), len(samples)) < 2:
        return {"frechet_distance": None, "frechet_features": "none: a set has fewer than 2 images"}
    moments = _moments(train)
    components = np.linalg.eigh(moments.covariance)[1][:, ::-1][:, : min(COMPONENTS, len(train) - 1)]
    real, fake = (_moments((x - moments.mean) @ components) for x in (test, samples))
    return {
        "frechet_distance": frechet_distance(fake.mean, fake.covariance, real.mean, real.covariance),
        "frechet_features": f"{components.shape[1]} principal components of {of}",
    }


def _moments(rows: np.ndarray) -> Moments:
    moments = Moments()
    for start in range(0, len(rows), 4096):
        moments.update(rows[start : start + 4096])
    return moments
