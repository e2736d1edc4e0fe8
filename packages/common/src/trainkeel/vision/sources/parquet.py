"""Parquet shards of encoded images, as the Hugging Face Hub stores them."""

import bisect
import hashlib
import io
import logging
import os
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.vision.formats.image_file import decode, read_header
from trainkeel.vision.formats.limits import MAX_CLASSES
from trainkeel.vision.sources import parquet_groups as groups
from trainkeel.vision.sources.labels import labels_from_values
from trainkeel.vision.sources.parquet_columns import Columns, find_columns, log_unused_columns
from trainkeel.vision.sources.store import Group, Labels, Store, Survey

logger = logging.getLogger(__name__)

PACKED = -1  # The offset of an image that can only be read by unpacking its row group.
UNLABELLED = -1  # The class number that `datasets` gives to an image without a label.
SLOW_GROUP_BYTES = 2**22  # Unpacking so much for each image takes longer than decoding a photograph.


class RowGroup(NamedTuple):
    """The place of a row group in its shard and in the source."""

    shard: int
    number: int
    first_row: int  # In the shard.
    first_index: int  # In the source.


class ParquetStore(Store):
    """The rows of Parquet shards. Opening reads them once, and keeps each image's offset, size and hash.

    An image is known by its hash, so the fingerprint and the held-out split do not depend on the sharding.
    """

    def __init__(self, name: str, paths: Sequence[Path], channels: int | None, test: Sequence[Path] = ()) -> None:
        self.name, self.channels = name, channels
        self.paths = [path.absolute() for path in paths]
        self._test_paths = [path.absolute() for path in test]
        self._root = Path(os.path.commonpath([path.parent for path in self.paths]))
        self._columns = _shared_columns(paths)
        self._groups: list[RowGroup] = []
        self._offsets, self._sizes, self._hashes = array("q"), array("q"), array("Q")
        self._survey: Survey = {}
        self._unpacked = groups.UnpackedGroups()
        values = [value for shard in range(len(paths)) for value in self._index_shard(shard)]
        if not len(self):
            raise UserError(f"{name} holds no images")
        self.labels = self._labels(values)
        self._warn_if_slow()

    @cached_property
    def test(self) -> Store | None:  # type: ignore[override]
        # A run with data.eval_source never asks for the test split, and need not read it.
        return ParquetStore(f"{self.name}:test", self._test_paths, self.channels) if self._test_paths else None

    def __len__(self) -> int:
        return len(self._sizes)

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        group = self._group(index)
        path, where = self.paths[group.shard], self.where(index)
        with reading(where, "an image"):
            if self._offsets[index] == PACKED:
                content = self._unpacked.images(path, group.number, self._columns.image)[index - group.first_index]
            else:
                with path.open("rb") as file:
                    file.seek(self._offsets[index])
                    content = file.read(self._sizes[index])
            if _hash(content) != self._hashes[index]:
                raise UserError(f"{where} has changed since the file was opened")
            return decode(io.BytesIO(content), where, self.channels, needed)

    def survey(self) -> Survey:
        return self._survey

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        yield np.asarray(self._hashes)[rows].astype("<u8").tobytes()

    def lots(self) -> np.ndarray:
        # The top 53 bits of a hash fill a float64 exactly.
        return np.asarray((np.asarray(self._hashes) >> np.uint64(11)) / 2.0**53)

    def item_name(self, index: int) -> str:
        path, row = self._place(index)
        return f"{path.relative_to(self._root).as_posix()}/{row}"

    def where(self, index: int) -> str:
        path, row = self._place(index)
        return f"{path}, row {row}"

    def _group(self, index: int) -> RowGroup:
        return self._groups[bisect.bisect_right(self._groups, index, key=lambda group: group.first_index) - 1]

    def _place(self, index: int) -> tuple[Path, int]:
        """Return an image's shard and its row there, counted from 0."""
        group = self._group(index)
        return self.paths[group.shard], group.first_row + index - group.first_index

    def _index_shard(self, shard: int) -> list[Any]:
        """Add a shard's images to the index, and return the values of its label column."""
        path, start = self.paths[shard], len(self)
        values: list[Any] = []
        with reading(path, "a Parquet file"), groups.open_parquet(path) as file:
            for number in range(file.num_row_groups):
                self._groups.append(RowGroup(shard, number, len(self) - start, len(self)))
                self._index_group(file, number, path)
                if self._columns.label is not None:
                    values += groups.group_values(file, number, self._columns.label, path)
        return values

    def _index_group(self, file: Any, number: int, path: Path) -> None:
        """Check the header of each image in a row group, and find where the file holds its bytes."""
        start, stored = groups.plain_bytes(groups.column_chunk(file, number, self._columns.image, path), path)
        position = 0
        offsets: dict[int, int] = {}  # By hash, since dictionary encoding stores a repeated image once.
        for content in groups.group_values(file, number, self._columns.image, path):
            index = len(self)
            where = self.where(index)
            if not content:
                raise UserError(
                    f"{where} holds no image in {self._columns.image};"
                    " if the file has only paths, name the images' folder, or embed their bytes"
                )
            with reading(where, "an image"):
                header = read_header(io.BytesIO(content), where, self.channels)
            self._survey.setdefault(header, Group(index)).count += 1
            key = _hash(content)
            if key not in offsets:
                found = stored.find(content, position)
                offsets[key] = start + found if found >= 0 else PACKED
                position = found + len(content) if found >= 0 else len(stored)
            self._offsets.append(offsets[key])
            self._sizes.append(len(content))
            self._hashes.append(key)

    def _labels(self, values: list[Any]) -> Labels | None:
        """Turn the label column into labels. A split in which no row has one, as is usual for tests, has none."""
        column, classes = self._columns.label, self._columns.classes
        missing = [index for index, value in enumerate(values) if value in (None, "", UNLABELLED) or value != value]
        if len(missing) == len(values):
            if values:
                logger.info("%s has no labels: the column %s is empty or -1 in every row", self.name, column)
            return None
        if missing:
            raise UserError(f"{self.where(missing[0])} has no {column}, unlike others ({len(missing)} such images)")
        limit = len(classes) if classes else MAX_CLASSES
        for index, value in enumerate(values):
            if isinstance(value, int | float) and not (0 <= value < limit and value % 1 == 0):
                raise UserError(f"{self.where(index)}: its {column} {value} is not a class from 0 to {limit - 1}")
        return labels_from_values(values, f"{self.name}, column {column}", classes)

    def _warn_if_slow(self) -> None:
        """Warn if shuffled reading will unpack a large row group for nearly every image."""
        packed = np.asarray(self._offsets) == PACKED
        size = int(np.asarray(self._sizes)[packed].sum())
        count = sum(bool(packed[group.first_index : group.first_index + 1].any()) for group in self._groups)
        if size > groups.KEPT_BYTES and count > 1 and size > count * SLOW_GROUP_BYTES:
            logger.warning(
                "%s is compressed in row groups of %d MB, and a shuffled read unpacks one for each image; if loading"
                ' is slow, write the shards again with compression="none"',
                *(self.name, size // count // 10**6),
            )


def _shared_columns(paths: Sequence[Path]) -> Columns:
    """Return the columns to read. Every shard's metadata is checked here, so that a faulty one is refused at once."""
    found: list[Columns] = []
    for path in paths:
        with reading(path, "a Parquet file"), groups.open_parquet(path) as file:
            columns = find_columns(file.schema_arrow, path)
            for number in range(file.num_row_groups):
                groups.column_chunk(file, number, columns.image, path)
            if not found:
                log_unused_columns(file.schema_arrow, columns, path)
                found.append(columns)
        if columns != found[0]:
            part = "class names" if columns[:2] == found[0][:2] else "columns of images or labels"
            raise UserError(f"{path} has other {part} than {paths[0]}")
    return found[0]


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
