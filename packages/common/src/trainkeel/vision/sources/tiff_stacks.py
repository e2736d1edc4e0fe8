"""A TIFF file with several images, as a source of its own."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.arrays import MAX_ARRAY_BYTES
from trainkeel.vision.formats.header import Header
from trainkeel.vision.formats.tiff import open_all_series
from trainkeel.vision.sources.arrays import ArrayStore
from trainkeel.vision.sources.folders import SingleFile
from trainkeel.vision.sources.store import Store, Survey, group_headers

logger = logging.getLogger(__name__)


def open_tiff_source(path: Path, channels: int | None) -> Store:
    """Open all images of the file, series after series."""
    with reading(path, "an image"), open_all_series(path, channels) as parts:
        if sum(math.prod(part.shape) * part.series.dtype.itemsize for part in parts) > MAX_ARRAY_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes once decoded")
        if len(parts) == 1 and not parts[0].is_stack() and not parts[0].series.is_multifile:
            return SingleFile(path, channels)
        first, *others = (part.images() for part in parts)
    if isinstance(first, np.ndarray) and not others:
        return _EqualImages(path, first, channels)
    images = [image for part in (first, *others) for image in part]
    if len(parts) > 1:
        logger.info("%s: its %d series hold %d images", path, len(parts), len(images))
    if len({(image.shape, image.dtype) for image in images}) == 1:
        return _EqualImages(path, np.stack(images), channels)
    return _MixedImages(path, images, channels)


class _TiffSource(Store):
    """What the stores of a TIFF file share. Version 0.1 read only the file's first series."""

    def __init__(self, path: Path, channels: int | None) -> None:
        self.name, self.path, self.channels = str(path), path, channels

    def earlier_reading(self) -> Store:
        with reading(self.path, "an image"), open_all_series(self.path, self.channels) as parts:
            stack = parts[0].stack()
        return SingleFile(self.path, self.channels) if stack is None else ArrayStore(self.name, stack, self.channels)


class _EqualImages(_TiffSource, ArrayStore):
    """Images of one shape and type, which are batched as quickly as any array."""

    def __init__(self, path: Path, images: np.ndarray, channels: int | None) -> None:
        _TiffSource.__init__(self, path, channels)
        ArrayStore.__init__(self, str(path), images, images.shape[3])


class _MixedImages(_TiffSource):
    """Images that differ in size or type."""

    def __init__(self, path: Path, images: list[np.ndarray], channels: int | None) -> None:
        super().__init__(path, channels)
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        return self.images[index]

    def survey(self) -> Survey:
        headers = (Header.checked(image.shape, image.dtype, self.name) for image in self.images)
        return group_headers(enumerate(headers))

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        return (self.images[row].tobytes() for row in rows)
