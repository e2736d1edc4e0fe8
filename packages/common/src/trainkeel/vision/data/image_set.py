"""Load a split of a source as batches for a model."""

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
    """Images of one shape, by index. `open_data` and `open_images` make these. A set can be pickled for workers.

    Attributes:
        name: What to call the set beside a score, such as "fashion-mnist:test".
        shape: The shape (C, H, W) of every image.
        labels: The images' class ids, int64 [n], or None.
        classes: The names of the classes. It is empty without labels.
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
        preprocessing: Preprocessing,
        crop: str,
        flip: bool = False,
    ) -> None:
        self.name = name
        self.shape = (preprocessing.channels, *preprocessing.size)
        self.labels = None if labels is None else labels.ids[rows]
        self.classes = () if labels is None else labels.classes
        self.intensity_range = preprocessing.intensity_range
        self._store, self._rows, self._survey = store, rows, survey
        self._preprocessing, self._crop, self._flip = preprocessing, crop, flip
        self._cached_final: np.ndarray | None = None  # Every image at its final size, [n, H, W, C].
        self._cached_halved: list[np.ndarray] | None = None  # Every image at the size that random crops start from.

        deep = any(header.deep for header in survey)
        # An array of the right size needs no decoding or resizing, so its batches are sliced straight out of it.
        self._fits_as_stored = (
            isinstance(store, ArrayStore)
            and store.images.shape[1:3] == preprocessing.size
            and store.header.channels <= preprocessing.channels
            and store.images.dtype != np.bool_
            and not preprocessing.as_pictures
        )
        # The whole source's size decides, so that the held-out share of a large one does not grow in memory with it.
        count = len(rows) if self._fits_as_stored else len(store)
        pixel_bytes = preprocessing.channels * (4 if deep else 1)
        small = count * self._cached_pixels(survey) * pixel_bytes <= CACHE_BYTES
        direct = self._fits_as_stored and crop != "random"
        self.in_memory = small or (direct and isinstance(store, ArrayStore) and isinstance(store.data, np.ndarray))
        if small and self._fits_as_stored and deep:
            self._stored(np.arange(len(rows)))  # This finds a NaN now, and not in the middle of a run.
        # A user's dataset may augment its images, which a cache would undo.
        if small and not self._fits_as_stored and not isinstance(store, DatasetStore):
            self._fill_cache(deep)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, {len(self)} images of {self.shape}, {len(self.classes)} classes)"

    def item_name(self, index: int) -> str:
        """Name one of the images.

        Args:
            index: The image's index in this set.

        Returns:
            The file's relative name, or else the source's name and the image's index in it.
        """
        return self._store.item_name(int(self._rows[index]))

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Load, crop and normalise some of the images.

        Args:
            indices: The images to load, [B].
            seeds: One seed per image, uint64 [B], on which alone its crop and flip depend. None turns those off.

        Returns:
            "images", float32 [B, C, H, W] in [-1, 1], and "labels", int64 [B], which are -1 without labels.

        Raises:
            ValueError: The indices are not whole numbers, or the number of seeds differs from theirs.
            UserError: An image cannot be decoded, or holds NaN or infinity.
        """
        indices = np.asarray(indices)
        if indices.size and indices.dtype.kind not in "iu":  # A cast would turn a mask into the indices 0 and 1.
            raise ValueError(f"expected whole numbers as indices, got {indices.dtype}")
        indices = indices.astype(np.int64, copy=False)
        if seeds is not None and len(seeds) != len(indices):
            raise ValueError(f"expected one seed per image, got {len(seeds)} for {len(indices)}")
        # Each image gets four random numbers: the first for its flip, and the others for its crop.
        is_random = self._crop in ("random", "native")
        draws = uniform(seeds, 4) if seeds is not None and (self._flip or is_random) else None
        crop_draws = draws[:, 1:] if draws is not None and is_random else None
        if self._cached_final is not None:
            images = self._to_model_input(self._cached_final[indices])
        elif self._fits_as_stored and crop_draws is None:
            stored = self._stored(indices)
            images = self._to_model_input(stored if stored.dtype == np.uint8 else self._preprocessing.normalise(stored))
        else:
            images = np.empty((len(indices), *self.shape), np.float32)
            for place, index in enumerate(indices):
                seed = int(index if seeds is None else seeds[place])
                # A user's dataset may draw from the global generators.
                with seeded(seed) if isinstance(self._store, DatasetStore) else nullcontext():
                    image = self._cropped(index, None if crop_draws is None else crop_draws[place])
                images[place] = self._to_model_input(image)
        if draws is not None and self._flip:
            mirrored = draws[:, 0] < 0.5
            images[mirrored] = images[mirrored, :, :, ::-1]
        labels = np.full(len(indices), -1, np.int64) if self.labels is None else self.labels[indices]
        return {"images": images, "labels": labels}

    def ten_crop(self, indices: np.ndarray) -> np.ndarray:
        """Cut ten crops out of each image, after resizing it to 1.1 times the set's size.

        Args:
            indices: The images to load, [B].

        Returns:
            The four corners and the middle, then those of the mirror image, float32 [B, 10, C, H, W] in [-1, 1].
        """
        images = np.empty((len(indices), 10, *self.shape), np.float32)
        for place, index in enumerate(indices):
            image = self._prepared(index)
            if self._crop == "native":  # The ten crops then keep the picture's scale too.
                image = crops.native_crop(image, (self.shape[1] * 11 // 10, self.shape[2] * 11 // 10), None)
            images[place] = self._to_model_input(crops.ten_crops(image, self._preprocessing.size))
        return images

    def whole(self, index: int) -> np.ndarray:
        """Return one image at its own size, float32 [C, H, W] in [-1, 1]."""
        row = int(self._rows[index])
        return self._to_model_input(self._preprocessing.prepare(self._store.read(row), self._store.where(row)))

    def change_of_size(self) -> str | None:
        """Return a sentence on the source's images that are resized or cropped, or None if there are none."""
        size = self._preprocessing.size
        others = {header: group for header, group in self._survey.items() if (header.height, header.width) != size}
        if not others:
            return None
        header, group = next(iter(others.items()))
        count = f"{sum(group.count for group in others.values())} of {len(self._store)} images"
        how = {"native": "cropped", "none": "resized"}.get(self._crop, "resized and cropped")
        example = f"{self._store.item_name(group.first)} is {header.height}×{header.width}"
        return f"{self._store.name}: {count} are {how} to {size[0]}×{size[1]}; {example}"

    def _stored(self, indices: np.ndarray) -> np.ndarray:
        """Slice images [B, H, W, C] out of a source that is an array."""
        assert isinstance(self._store, ArrayStore)
        images: np.ndarray = self._store.images[self._rows[indices]]
        check_finite(images, lambda place: self.item_name(indices[place]))
        return images

    def _prepared(self, index: int) -> np.ndarray:
        """Return one image [H, W, C], decoded and ready to be cropped."""
        if self._cached_halved is not None:
            return self._cached_halved[index]
        row = int(self._rows[index])
        needed = None if self._crop == "native" else max(self._preprocessing.size)
        return self._preprocessing.prepare(self._store.read(row, needed), self._store.where(row))

    def _cropped(self, index: int, draws: np.ndarray | None = None) -> np.ndarray:
        """Return one image at its final size. The crop is random if there are `draws` for it."""
        image = self._prepared(index)
        size = self._preprocessing.size
        if self._crop == "native":
            return crops.native_crop(image, size, draws)
        if draws is not None:
            return crops.random_crop(image, size, draws)
        return crops.resize_whole(image, size) if self._crop == "none" else crops.center_crop(image, size)

    def _to_model_input(self, images: np.ndarray) -> np.ndarray:
        """Turn prepared images [..., H, W, C] into a new float32 array [..., C, H, W] in [-1, 1]."""
        images = np.moveaxis(images, -1, -3)
        images = np.broadcast_to(images, (*images.shape[:-3], self.shape[0], *images.shape[-2:]))
        if images.dtype == np.uint8:
            return self._preprocessing.normalise(images)
        return np.ascontiguousarray(images.clip(-1, 1))  # Bicubic resizing overshoots.

    def _cached_pixels(self, survey: Survey) -> float:
        """Return the mean number of pixels that an image takes in the cache."""
        if self._crop == "native":
            return float(np.average([h.height * h.width for h in survey], weights=[g.count for g in survey.values()]))
        if self._crop != "random":
            return math.prod(self._preprocessing.size)
        zoom = crops.largest_zoom(self._preprocessing.size)
        sizes = [(header.height, header.width) for header in survey]
        pixels = [math.prod(min(crops.halvings(size, zoom), default=size)) for size in sizes]
        return float(np.average(pixels, weights=[group.count for group in survey.values()]))

    def _fill_cache(self, deep: bool) -> None:
        """Decode every image once, and keep it as small as the kind of crop allows."""
        indices = range(len(self))
        if self._crop == "native":
            self._cached_halved = list(self._store.map(self._prepared, indices))
            return
        if self._crop == "random":
            zoom = crops.largest_zoom(self._preprocessing.size)
            self._cached_halved = list(self._store.map(lambda index: crops.halve(self._prepared(index), zoom), indices))
            return
        cached = np.empty(
            (len(self), *self._preprocessing.size, self._preprocessing.channels), np.float32 if deep else np.uint8
        )
        for index, image in enumerate(self._store.map(self._cropped, indices)):
            cached[index] = self._preprocessing.normalise(image) if deep and image.dtype == np.uint8 else image
        self._cached_final = cached


def source_rows(images: ImageSet) -> tuple[np.ndarray, int]:
    """Return the images' indices in their source, [n], and the number of images in that source."""
    return images._rows, len(images._store)


def content_fingerprint(images: ImageSet) -> str:
    """Return a hash of some of the set's files, which notices an edit that keeps their names and sizes."""
    digest = hashlib.sha256()
    for part in images._store.content(images._rows):
        digest.update(part)
    return digest.hexdigest()[:32]
