"""Read the images of a Parquet file's row groups, and keep the last few groups that had to be unpacked.

Parquet has no access to a single row: the unit of reading is one column of a row group. But `datasets` writes images
without compression, so each lies whole in the file and can be read at its offset.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError, import_extra
from trainkeel.io.archives import reading

MAX_GROUP_BYTES = 2**30
KEPT_BYTES = 2**27  # Each process keeps unpacked row groups of up to this size together, and always the last one.
BATCH_ROWS = 32
LFS_POINTER = b"version https://git-lfs"


def open_parquet(path: Path) -> Any:
    """Open a Parquet file. It is read without Arrow's threads, which a forked worker does not have."""
    parquet = import_extra("pyarrow.parquet", "common", "parquet")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer and not the data; run git lfs pull")
    return parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)


def column_chunk(file: Any, group: int, column: str, path: Path) -> Any:
    """Return the metadata of one column of a row group, and refuse one that is too large."""
    metadata = file.metadata.row_group(group)
    chunks = (metadata.column(place) for place in range(metadata.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema == column)
    _check_size(chunk.total_uncompressed_size, group, path)
    return chunk


def group_values(file: Any, group: int, column: str, path: Path) -> Iterator[Any]:
    """Yield each row's value in one column of a row group, or None where it has none."""
    size = 0
    for batch in file.iter_batches(BATCH_ROWS, row_groups=[group], columns=[column], use_threads=False):
        size += batch.nbytes  # Repeated values are stored once, so the metadata may give a smaller size.
        _check_size(size, group, path)
        for value in batch.column(0).to_pylist():
            yield value["bytes"] if isinstance(value, dict) else value


def plain_bytes(chunk: Any, path: Path) -> tuple[int, bytes]:
    """Return a column chunk's offset in the file and its stored bytes, which are empty if it is compressed."""
    start: int = chunk.dictionary_page_offset or chunk.data_page_offset
    with path.open("rb") as file:
        file.seek(start)
        return start, file.read(chunk.total_compressed_size if chunk.compression == "UNCOMPRESSED" else 0)


class UnpackedGroups:
    """The row groups that were read last. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._groups: OrderedDict[tuple[Path, int], list[bytes]] = OrderedDict()
        self._size = 0
        # A fork may copy a lock while another thread holds it, so each process takes a lock of its own.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return UnpackedGroups, ()

    def images(self, path: Path, group: int, column: str) -> list[bytes]:
        """Return the encoded images of a row group."""
        key = path, group
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._groups:
                with reading(path, "a Parquet file"), open_parquet(path) as file:
                    self._groups[key] = list(group_values(file, group, column, path))
                self._size += sum(map(len, self._groups[key]))
            self._groups.move_to_end(key)
            while self._size > KEPT_BYTES and len(self._groups) > 1:
                self._size -= sum(map(len, self._groups.popitem(last=False)[1]))
            return self._groups[key]


def _check_size(size: int, group: int, path: Path) -> None:
    if size > MAX_GROUP_BYTES:
        raise UserError(
            f"{path}: row group {group} is larger than the limit of {MAX_GROUP_BYTES:,} bytes;"
            " write the file again with a smaller row_group_size"
        )
