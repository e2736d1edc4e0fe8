"""Sources that are Python objects: an array, an (images, labels) pair or a map-style dataset."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.vision.formats.casts import plain_array
from trainkeel.vision.formats.header import Header, channels_last
from trainkeel.vision.formats.pictures import picture_values
from trainkeel.vision.sources.arrays import ArrayStore, array_labels
from trainkeel.vision.sources.labels import labels_from_values
from trainkeel.vision.sources.store import Store, Survey, group_headers, spread

logger = logging.getLogger(__name__)

T = TypeVar("T")

SURVEYED_ITEMS = 1024  # So many evenly spaced items of a dataset are checked when it is opened.


def open_object(source: Any, name: str, channels: int | None) -> Store:
    """Return the store for a Python object. Messages call it `name`."""
    if isinstance(source, Image.Image):
        source = [source]
    if _is_pair(source):
        images, labels = source
        store = open_object(images, name, channels)
        labels = None if labels is None else plain_array(labels, f"the labels of {name}")
        store.labels = None if labels is None else array_labels(labels, len(store), name)
        return store
    if isinstance(source, np.ndarray) or hasattr(source, "detach"):
        return ArrayStore(name, plain_array(source, name), channels)
    if isinstance(source, Mapping) or not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise UserError(
            f"{name}: expected an array, an (images, labels) pair or a dataset with __len__ and __getitem__,"
            f" got {type(source).__name__}"
        )
    return DatasetStore(name, source, channels)


class DatasetStore(Store):
    """A dataset of images, (image, label) pairs or dicts with those keys. Items are fetched anew for every batch."""

    def __init__(self, name: str, dataset: Any, channels: int | None) -> None:
        self.name, self.dataset, self.channels = name, dataset, channels
        if not len(self):
            raise UserError(f"{name} holds no images")
        rows = spread(np.arange(len(self)), SURVEYED_ITEMS).tolist()
        seen = {row: self._describe(row) for row in rows}
        if any(label is not None for _, label in seen.values()):
            # torchvision's `targets` spare decoding every image, unless a transform changes them on the way out.
            values = plain_array(getattr(dataset, "targets", ()), f"the targets of {name}").tolist()
            if len(values) != len(self) or any(values[row] != label for row, (_, label) in seen.items()):
                seen = {row: seen.get(row) or self._describe(row) for row in range(len(self))}
                values = [label for _, label in seen.values()]
            self.labels = labels_from_values(values, name, getattr(dataset, "classes", None))
        elif isinstance(item := dataset[0], Mapping):
            unused = ", ".join(sorted(map(str, item.keys() - {"image", "img"})))
            if unused:
                logger.info('%s has no labels: its items have no "label", and %s is not used', name, unused)
        self._survey = group_headers((row, header) for row, (header, _) in seen.items())

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        return self._item(index)[0]

    def survey(self) -> Survey:
        return self._survey

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        # Reading the images twice shows whether the dataset augments them.
        first, second = ([self.read(int(row)).tobytes() for row in spread(rows, 32)] for _ in range(2))
        if first == second:
            yield from first
        else:
            logger.warning("%s returns random images, so a resumed run will not repeat exactly", self.name)

    def map(self, function: Callable[[int], T], rows: Sequence[int] | np.ndarray) -> Iterator[T]:
        return (function(int(row)) for row in rows)  # A user's code need not be thread-safe.

    def _describe(self, index: int) -> tuple[Header, Any]:
        image, label = self._item(index)
        return Header.checked(image.shape, image.dtype, self.item_name(index)), label

    def _item(self, index: int) -> tuple[np.ndarray, Any]:
        """Fetch an item, and return its image [H, W, C] and its label or None."""
        name = self.item_name(index)
        image, label = self.dataset[index], None
        if isinstance(image, Mapping):
            image, label = image.get("image", image.get("img")), image.get("label")
        elif isinstance(image, tuple | list) and len(image) == 2:
            image, label = image
        elif isinstance(image, tuple | list) and len(image) == 1:
            image = image[0]
        if hasattr(label, "tolist"):
            label = plain_array(label, f"the label of {name}").squeeze().tolist()
        if isinstance(image, Image.Image):
            with reading(name, "an image"):
                return picture_values(image), label
        if not hasattr(image, "shape"):
            raise UserError(f"{name} is a {type(image).__name__}; expected a PIL image, an array or a tensor")
        return channels_last(plain_array(image, name), self.channels, name), label


def _is_pair(source: Any) -> bool:
    """Tell (images, labels) from a sequence of two items."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    images, labels = source
    if isinstance(images, list):
        return not any(np.isscalar(item) for item in images)
    return getattr(images, "ndim", 0) >= 3 and getattr(labels, "ndim", 1) <= 2 and not isinstance(labels, Image.Image)
