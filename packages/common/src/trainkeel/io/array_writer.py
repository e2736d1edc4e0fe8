"""Writing arrays a few rows at a time, so that memory does not grow with the data."""

import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trainkeel.io.atomic import PathLike, atomic_file


def write_rows(file: IO[bytes], count: int, chunks: Iterable[np.ndarray]) -> None:
    """Write one .npy array of `count` rows from chunks of those rows."""
    for index, chunk in enumerate(chunks):
        if index == 0:
            shape = (count, *chunk.shape[1:])
            header = {"descr": npy.dtype_to_descr(chunk.dtype), "fortran_order": False, "shape": shape}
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
    """Write an .npz atomically: the array `key` from chunks of its `count` rows, and the arrays in `others` whole."""
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", compression) as archive:
        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            write_rows(member, count, chunks)
        for name, value in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(value), allow_pickle=False)
