"""Take a part of a set of examples, and choose how many processes load it."""

from typing import Any

import numpy as np

from trainkeel.training.workers import usable_cores
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.sources.store import spread


class Subset:
    """At most `limit` examples of a dataset. They are evenly spaced, since a folder is sorted by class."""

    def __init__(self, dataset: Any, limit: int | None) -> None:
        self.dataset, self.name = dataset, dataset.name
        self.indices = spread(np.arange(len(dataset)), len(dataset) if limit is None else limit)

    def __len__(self) -> int:
        return len(self.indices)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        return dict(self.dataset.load_batch(self.indices[indices], seeds))


def workers_for(images: ImageSet, configured: int | str) -> int:
    """Return the number of loader processes for `images`, given the value of `data.workers`."""
    if isinstance(configured, int):
        return configured
    return 0 if images.in_memory else min(8, usable_cores())
