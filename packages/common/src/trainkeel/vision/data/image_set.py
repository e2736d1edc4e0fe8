"""Some images of a source, as batches for a model."""

import hashlib
import math
from contextlib import nullcontext

import numpy as np

from trainkeel.seeding import seeded
from trainkeel.vision.data import crops
from trainkeel.vision.data.preprocessing import Preprocessing, check_finite
from trainkeel.vision.sources.arrays import ArrayStore
from trainkeel.vision.sources.objects import DatasetStore
from trainkeel.vision.sources.store import Labels, Store, Survey, uniform

CACHE_BYTES = 2**28  # A source that is no larger, once resized, is decoded once and kept.


class ImageSet:
    """Images of one shape, by index. Made by `open_data` and `open_images`; it can be pickled for workers.

    Attributes:
        name: What to call the set beside a score, such as "fashion-mnist:test".
        shape: C, H, W.
        labels: int64 [n], or None.
        classes: The names of the labels; empty without labels.
        intensity_range: The stored values that -1 and 1 stand for.
        in_memory: Whether batches are cheap enough to need no worker processes.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        survey: Survey,
        rows: np.ndarray,
        labels: Labels | None,
        recipe: Preprocessing,
        crop: str,
        flip: bool = False,
    ) -> None:
        self.name = name
        self.shape = (recipe.channels, *recipe.size)
        self.labels = None if labels is None else labels.ids[rows]
        self.classes = () if labels is None else labels.classes
        self.intensity_range = recipe.intensity_range
        self._store, self._rows, self._recipe, self._crop, self._flip = store, rows, recipe, crop, flip
        self._fitted: np.ndarray | None = None  # Every image at its final size, [n, H, W, C].
        self._halved: list[np.ndarray] | None = None  # Every image at the size that random crops start from.

        deep = any(header.deep for header in survey)
        self._fits_as_stored = (
            isinstance(store, ArrayStore)
            and store.images.shape[1:3] == recipe.size
            and store.header.channels <= recipe.channels
            and store.images.dtype != np.bool_
            and not recipe.as_pictures
        )
        # By the whole source, so that the held-out share of a large one does not grow in memory with it.
        count = len(rows) if self._fits_as_stored else len(store)
        small = count * self._kept_pixels(survey) * recipe.channels * (4 if deep else 1) <= CACHE_BYTES
        direct = self._fits_as_stored and crop != "random"
        self.in_memory = small or (direct and isinstance(store, ArrayStore) and isinstance(store.data, np.ndarray))
        if small and self._fits_as_stored and deep:
            self._stored(np.arange(len(rows)))  # Finds a NaN now, and not in the middle of a run.
        # A user's dataset may augment its images, which keeping them would undo.
        if small and not self._fits_as_stored and not isinstance(store, DatasetStore):
            self._keep(deep)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, {len(self)} images of {self.shape}, {len(self.classes)} classes)"

    def item_name(self, index: int) -> str:
        """The file's relative name, or the source's name and the index in it."""
        return self._store.item_name(int(self._rows[index]))

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Load "images", float32 [B, C, H, W] in [-1, 1], and "labels", int64 [B] (-1 without labels).

        Args:
            indices: Which images, [B].
            seeds: uint64 [B]. An image's crop and flip depend on its seed alone. None: no augmentation.
        """
        indices = np.asarray(indices)
        if indices.size and indices.dtype.kind not in "iu":  # A cast would turn a mask into the indices 0 and 1.
            raise ValueError(f"expected whole numbers as indices, got {indices.dtype}")
        indices = indices.astype(np.int64, copy=False)
        if seeds is not None and len(seeds) != len(indices):
            raise ValueError(f"expected one seed per image, got {len(seeds)} for {len(indices)}")
        draws = uniform(seeds, 4) if seeds is not None and (self._flip or self._crop == "random") else None
        cuts = draws[:, 1:] if draws is not None and self._crop == "random" else None
        if self._fitted is not None:
            images = self._finish(self._fitted[indices])
        elif self._fits_as_stored and cuts is None:
            stored = self._stored(indices)
            images = self._finish(stored if stored.dtype == np.uint8 else self._recipe.normalise(stored))
        else:
            images, foreign = np.empty((len(indices), *self.shape), np.float32), isinstance(self._store, DatasetStore)
            for place, index in enumerate(indices):
                # A user's dataset may draw from the global generators.
                with seeded(int(index if seeds is None else seeds[place])) if foreign else nullcontext():
                    images[place] = self._finish(self._fit(index, None if cuts is None else cuts[place]))
        if draws is not None and self._flip:
            mirrored = draws[:, 0] < 0.5
            images[mirrored] = images[mirrored, :, :, ::-1]
        labels = np.full(len(indices), -1, np.int64) if self.labels is None else self.labels[indices]
        return {"images": images, "labels": labels}

    def ten_crop(self, indices: np.ndarray) -> np.ndarray:
        """The corners and the middle of each image at 1.1 × its size, then their mirrors: float32 [B, 10, C, H, W]."""
        images = np.empty((len(indices), 10, *self.shape), np.float32)
        for place, index in enumerate(indices):
            images[place] = self._finish(crops.ten_crops(self._prepared(index), self._recipe.size))
        return images

    def _stored(self, indices: np.ndarray) -> np.ndarray:
        assert isinstance(self._store, ArrayStore)
        images: np.ndarray = self._store.images[self._rows[indices]]
        check_finite(images, lambda place: self.item_name(indices[place]))
        return images

    def _prepared(self, index: int) -> np.ndarray:
        if self._halved is not None:
            return self._halved[index]
        row = int(self._rows[index])
        return self._recipe.prepare(self._store.read(row, max(self._recipe.size)), self._store.where(row))

    def _fit(self, index: int, cut: np.ndarray | None = None) -> np.ndarray:
        image, size = self._prepared(index), self._recipe.size
        if cut is not None:
            return crops.random_crop(image, size, cut)
        return crops.resize_whole(image, size) if self._crop == "none" else crops.center_crop(image, size)

    def _finish(self, images: np.ndarray) -> np.ndarray:
        """From prepared [..., H, W, C] to a new float32 [..., C, H, W]."""
        images = np.moveaxis(images, -1, -3)
        images = np.broadcast_to(images, (*images.shape[:-3], *self.shape))
        if images.dtype == np.uint8:
            return self._recipe.normalise(images)
        return np.ascontiguousarray(images.clip(-1, 1))  # Bicubic resizing overshoots.

    def _kept_pixels(self, survey: Survey) -> float:
        """The mean number of pixels that keeping an image takes."""
        if self._crop != "random":
            return math.prod(self._recipe.size)
        zoom = crops.largest_zoom(self._recipe.size)
        pixels = [math.prod([header[:2], *crops.halvings(header[:2], zoom)][-1]) for header in survey]
        return float(np.average(pixels, weights=[group.count for group in survey.values()]))

    def _keep(self, deep: bool) -> None:
        indices = range(len(self))
        if self._crop == "random":
            zoom = crops.largest_zoom(self._recipe.size)
            self._halved = list(self._store.map(lambda index: crops.halve(self._prepared(index), zoom), indices))
            return
        fitted = np.empty((len(self), *self._recipe.size, self._recipe.channels), np.float32 if deep else np.uint8)
        for index, image in enumerate(self._store.map(self._fit, indices)):
            fitted[index] = self._recipe.normalise(image) if deep and image.dtype == np.uint8 else image
        self._fitted = fitted


def content_fingerprint(images: ImageSet) -> str:
    """Return a hash of some of the set's files, which notices an edit that keeps their names and sizes."""
    digest = hashlib.sha256()
    for part in images._store.content(images._rows):
        digest.update(part)
    return digest.hexdigest()[:32]
