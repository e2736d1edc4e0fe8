"""Arrays in .npz files, a few rows at a time, so that memory does not grow with the data."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trainkeel.errors import UserError
from trainkeel.files import PathLike, atomic_file

CHUNK_BYTES = 2**24


def write_rows(file: IO[bytes], count: int, chunks: Iterable[np.ndarray]) -> None:
    """One .npy array of `count` rows from chunks of them."""
    for index, chunk in enumerate(chunks):
        if index == 0:
            header = {
                "descr": npy.dtype_to_descr(chunk.dtype),
                "fortran_order": False,
                "shape": (count, *chunk.shape[1:]),
            }
            npy.write_array_header_1_0(file, header)
        file.write(chunk.tobytes())


def write_npz(
    path: PathLike,
    key: str,
    count: int,
    chunks: Iterable[np.ndarray],
    others: Mapping[str, Any],
    compress: bool = False,
) -> None:
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", compression) as archive:
        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            write_rows(member, count, chunks)
        for name, value in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(value), allow_pickle=False)


@contextmanager
def open_rows(path: PathLike, key: str) -> Iterator[tuple[tuple[int, ...], np.dtype, Iterator[np.ndarray]]]:
    """The shape, dtype and chunks of rows of one array."""
    with readable(path), zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            found = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
            raise UserError(f"{path} has no array named {key}, only: {found}")
        with archive.open(f"{key}.npy") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, dtype = read_header(file)
            if (
                dtype.hasobject
                or int(np.prod(shape, dtype=object)) * dtype.itemsize > archive.getinfo(file.name).file_size
            ):
                raise ValueError(f"{key} is pickled or cut short")
            yield shape, dtype, _chunks(file, shape, dtype, by_column)


def _chunks(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, by_column: bool) -> Iterator[np.ndarray]:
    row_bytes = max(1, int(np.prod(shape[1:])) * dtype.itemsize)
    rows = shape[0] if by_column else max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, shape[0], rows):
        count = min(rows, shape[0] - start)
        yield np.frombuffer(file.read(count * row_bytes), dtype).reshape(
            (count, *shape[1:]), order="F" if by_column else "C"
        )


@contextmanager
def readable(path: PathLike) -> Iterator[None]:
    """Turn the ways in which reading an .npz fails into one line."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, IsADirectoryError) as error:
        raise UserError(f"{path} is not a readable .npz file: {error}") from error
