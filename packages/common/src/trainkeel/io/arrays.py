"""Reading .npy and .npz files: headers are checked before memory is taken, and nothing is unpickled."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trainkeel.errors import UserError
from trainkeel.io.archives import open_zip, reading, zip_members
from trainkeel.io.atomic import PathLike

MAX_ARRAY_BYTES = 2**33  # The limit on an array that is read whole.
MAX_HEADER_BYTES = 10_000  # numpy's own limit, which it applies only after reading the header.
CHUNK_BYTES = 2**22


class ArrayHeader(NamedTuple):
    """The shape, memory order and type that a .npy file declares."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def npy_header(file: IO[bytes], name: str, size: int | None = None) -> ArrayHeader:
    """Read a .npy file's header, and leave the file at its first value. Refuse an array that exceeds `size` bytes."""
    first_version = npy.read_magic(file) == (1, 0)
    field = file.read(2 if first_version else 4)
    if (length := int.from_bytes(field, "little")) > MAX_HEADER_BYTES:
        raise UserError(f"{name} has a header that is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    header = ArrayHeader(*read(io.BytesIO(field + file.read(length))))
    if header.dtype.hasobject:
        raise UserError(f"{name} holds pickled Python objects, which are never loaded; save plain arrays")
    if min(header.shape, default=0) < 0 or not header.dtype.itemsize:
        raise UserError(f"{name} is damaged: no array is {header.dtype} of the shape {header.shape}")
    if size is not None and file.tell() + header.nbytes > size:
        raise UserError(f"{name} is cut short: {size:,} bytes cannot hold an array of the shape {header.shape}")
    return header


class Npz:
    """An open .npz file. Names match in any case, and an exact match wins."""

    def __init__(self, archive: zipfile.ZipFile, path: PathLike) -> None:
        self.archive, self.path = archive, path
        self.members = {name.removesuffix(".npy"): info for name, info in zip_members(archive, path).items()}
        self._folded = {name.lower(): info for name, info in self.members.items()}

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._folded

    def first_of(self, keys: Sequence[str]) -> str | None:
        """Return the first of these names that the file has, or None."""
        return next((key for key in keys if key in self), None)

    def info(self, key: str) -> zipfile.ZipInfo:
        if key not in self:
            raise self.lacks([key])
        return self.members.get(key) or self._folded[key.lower()]

    def lacks(self, keys: Sequence[str]) -> UserError:
        """Return the error that says that the file has none of these arrays."""
        found = ", ".join(list(self.members)[:10]) or "nothing"
        return UserError(f"{self.path} has no array named {', '.join(keys)}; it holds {found}")

    @contextmanager
    def open(self, key: str) -> Iterator[tuple[IO[bytes], ArrayHeader]]:
        """Yield an array's file, positioned at its first value, and its header."""
        with self.archive.open(info := self.info(key)) as file:
            yield file, npy_header(file, f"{self.path}/{info.filename}", info.file_size)

    def header(self, key: str) -> ArrayHeader:
        with self.open(key) as (_, header):
            return header

    def read(self, key: str, advice: str = "") -> np.ndarray:
        """Read a whole array. `advice` is added to the error for one that is too large."""
        with self.open(key) as (file, header):
            self.check_size(header.nbytes, key, advice)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def chunks(self, key: str) -> Iterator[np.ndarray]:
        """Yield an array a few rows at a time, so that memory does not grow with its length."""
        with self.open(key) as (file, (shape, fortran, dtype)):
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            rows = max(1, shape[0] if fortran else CHUNK_BYTES // max(1, row_bytes))
            self.check_size(rows * row_bytes, key, "; save it in C order" if fortran else "")
            for start in range(0, shape[0], rows):
                count = min(rows, shape[0] - start)
                values = np.frombuffer(file.read(count * row_bytes), dtype)
                yield values.reshape((count, *shape[1:]), order="F" if fortran else "C")

    def check_size(self, size: int, what: str, advice: str = "") -> None:
        if size > MAX_ARRAY_BYTES:
            raise UserError(f"{self.path}: {what} unpacks to more than the limit of {MAX_ARRAY_BYTES:,} bytes{advice}")


@contextmanager
def open_npz(path: PathLike) -> Iterator[Npz]:
    """Open an .npz file. Inside the block, a decoder's error becomes a `UserError` that names the file."""
    with reading(path, "a .npz file"), open_zip(path) as archive:
        yield Npz(archive, path)


def read_npz(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Read these arrays whole. The size limit applies to all of them together."""
    with open_npz(path) as npz:
        keys = [*required, *(key for key in optional if key in npz)]
        npz.check_size(sum(npz.header(key).nbytes for key in keys), " with ".join(keys))
        return {key: npz.read(key) for key in keys}
