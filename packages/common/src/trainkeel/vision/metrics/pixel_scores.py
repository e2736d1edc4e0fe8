"""A Fréchet distance that needs no pretrained network: on principal components of pixels. This imports torch."""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from trainkeel.torch import Batches, Runtime, in_turns
from trainkeel.vision.data.subsets import Subset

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
