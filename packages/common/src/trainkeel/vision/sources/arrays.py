"""Sources that are one array of images: in memory, or in a .npy or .npz file."""

import logging
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.arrays import Npz, npy_header, open_npz
from trainkeel.vision.formats.header import Header, channels_first
from trainkeel.vision.sources.labels import labels_from_values
from trainkeel.vision.sources.store import Group, Labels, Store, Survey, spread

logger = logging.getLogger(__name__)

HASHED_BYTES = 2**26  # The fingerprint of a larger array covers only evenly spaced images.
MAPPED_BYTES = 2**26  # A smaller member of a .npz file is read whole, which also checks its CRC.

# Maps each name that the images may have in a .npz file to the names that their labels may have.
Keys = dict[str, tuple[str, ...]]
TRAIN_KEYS: Keys = {
    "x_train": ("y_train",),
    "train_images": ("train_labels",),
    **dict.fromkeys(("arr_0", "images", "x", "data", "imgs"), ("arr_1", "labels", "y", "targets", "label")),
}
TEST_KEYS: Keys = {"x_test": ("y_test",), "test_images": ("test_labels",)}
CLASS_KEYS = ("classes", "class_names")


@dataclass(frozen=True)
class Mapped:
    """A memory-mapped array. Only its location is pickled, and each process maps the file for itself."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @cached_property
    def array(self) -> np.ndarray:
        with reading(self.path, "an array"):
            order: Any = "F" if self.fortran else "C"
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.path, self.offset, self.shape, self.fortran, self.dtype)


class ArrayStore(Store):
    """Images stored as NHW, NHWC or NCHW. `channels` is the configured count, if any."""

    def __init__(self, name: str, data: np.ndarray | Mapped, channels: int | None) -> None:
        self.name, self.data = name, data
        shape = data.shape
        if len(shape) not in (3, 4):
            raise UserError(f"{name} has the shape {shape}; images are [N, H, W], [N, H, W, C] or [N, C, H, W]")
        if not shape[0]:
            raise UserError(f"{name} holds no images")
        self._channels_first = len(shape) == 4 and channels_first(shape[1:], channels, name)
        self.header = Header.checked(self.images.shape[1:], data.dtype, name)

    @property
    def images(self) -> np.ndarray:
        """The images as a view [N, H, W, C]."""
        array = _array(self.data)
        if array.ndim == 3:
            return array[..., None]
        return array.transpose(0, 2, 3, 1) if self._channels_first else array

    def __len__(self) -> int:
        return int(self.data.shape[0])

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        return np.asarray(self.images[index])

    def survey(self) -> Survey:
        return {self.header: Group(0, len(self))}

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        images = self.images
        yield repr((images.shape[1:], images.dtype.str)).encode()
        rows = spread(rows, max(4, HASHED_BYTES // images[0].nbytes))
        for part in np.array_split(rows, 16):
            yield images[part].tobytes()


def map_npy(path: Path) -> Mapped:
    """Check the header of a .npy file, and return its array without reading it."""
    with reading(path, "a .npy file"), path.open("rb") as file:
        shape, fortran, dtype = npy_header(file, str(path), path.stat().st_size)
        return Mapped(path.absolute(), file.tell(), shape, fortran, dtype)


def map_member(npz: Npz, key: str) -> np.ndarray | Mapped:
    """Return an array of a .npz file. It is memory-mapped if it is large and uncompressed, and else read whole."""
    info, path = npz.info(key), Path(npz.path)
    if info.compress_type != zipfile.ZIP_STORED or info.file_size <= MAPPED_BYTES:
        return npz.read(key, "; save it uncompressed")
    with npz.open(key) as (file, header), path.open("rb") as raw:
        # The member follows a local header of 30 bytes, a name and an extra field. The header ends with their lengths.
        raw.seek(info.header_offset + 26)
        start = info.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))) + file.tell()
    return Mapped(path.absolute(), start, *header)


def open_npz_images(path: Path, channels: int | None, name: str | None = None) -> ArrayStore:
    """Open the file's images, and its test split if it has one. `name` replaces the path in the stores' names."""
    name = name or str(path)
    used = set()
    with open_npz(path) as npz:

        def use_first(keys: Sequence[str]) -> str | None:
            key = npz.first_of(keys)
            if key is not None:
                used.add(npz.info(key).filename)
            return key

        def load(keys: tuple[str, ...]) -> np.ndarray | None:
            key = use_first(keys)
            return None if key is None else npz.read(key)

        def split(keys: Keys, title: str) -> ArrayStore | None:
            key = use_first(list(keys))
            if key is None:
                return None
            store = ArrayStore(title, map_member(npz, key), channels)
            labels = load(keys[key])
            if labels is not None:
                store.labels = array_labels(labels, len(store), title, load(CLASS_KEYS))
            return store

        test = split(TEST_KEYS, f"{name}:test")
        keys: Keys = dict.fromkeys(npz.members, ()) if len(npz.members) == 1 else TRAIN_KEYS
        train = split(keys, f"{name}:train" if test else name)
    if train is None:
        raise npz.lacks(list(TRAIN_KEYS))
    if unused := [key for key, info in npz.members.items() if info.filename not in used]:
        logger.info("%s: %d other array(s) are not used: %s", path, len(unused), ", ".join(unused[:10]))
    train.test = test
    return train


def array_labels(values: np.ndarray, count: int, name: str, classes: np.ndarray | None = None) -> Labels | None:
    """Return the labels of `count` images from an array [n], [n, 1] or one-hot [n, classes]."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.shape != (count,):
        raise UserError(f"{name} has {count} images, but labels of the shape {values.shape}; expected one class each")
    return labels_from_values(values.tolist(), name, None if classes is None else classes.tolist())


def _array(data: np.ndarray | Mapped) -> np.ndarray:
    return data.array if isinstance(data, Mapped) else data
