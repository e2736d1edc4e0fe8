"""A part of a set of examples, and how many processes should load it."""

from typing import Any

import numpy as np

from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.sources.store import usable_cores


class Subset:
    """At most `limit` examples, evenly spread: a folder is sorted by class, so its first ones would not do."""

    def __init__(self, dataset: Any, limit: int | None) -> None:
        self.dataset, self.name, total = dataset, dataset.name, len(dataset)
        count = total if limit is None else min(limit, total)
        self.indices = np.arange(count) * total // max(count, 1)

    def __len__(self) -> int:
        return len(self.indices)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        return dict(self.dataset.load_batch(self.indices[indices], seeds))


def workers_for(images: ImageSet, configured: int | str) -> int:
    if isinstance(configured, int):
        return configured
    return 0 if images.in_memory else min(8, usable_cores())
