"""Sources with one file per image: a folder, or a folder in a zip archive."""

import copy
import hashlib
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from trainkeel.errors import UserError, suggestion
from trainkeel.io.archives import open_zip, reading, zip_members
from trainkeel.io.text import decode_text, read_text
from trainkeel.io.zip_index import ZipIndex
from trainkeel.vision.formats.header import Header
from trainkeel.vision.formats.image_file import decode, read_header
from trainkeel.vision.formats.limits import MAX_IMAGE_BYTES
from trainkeel.vision.sources.labels import LABEL_FILES, label_tables, labels_for_files
from trainkeel.vision.sources.listing import READABLE, is_ignored, portable, select_images, suffix, warn_of_repeats
from trainkeel.vision.sources.store import Labels, Store, Survey, group_headers, spread

MAX_LABEL_BYTES = 2**28
# A run recognises its data by the content of evenly spaced files, up to about these limits.
HASHED_FILES, HASHED_BYTES = 256, 2**26
FOLDED_LABEL_FILES = {name.lower() for name in LABEL_FILES}


class FileStore(Store):
    """Encoded image files with relative names and sizes in bytes. `channels` is the configured count, if any."""

    def __init__(self, name: str, names: list[str], sizes: Sequence[int], channels: int | None) -> None:
        self.name, self.names, self.channels = name, names, channels
        self.sizes = np.array(sizes, np.int64)
        if self.sizes.max() > MAX_IMAGE_BYTES:
            largest = self.where(int(self.sizes.argmax()))
            raise UserError(f"{largest} is larger than the limit of {MAX_IMAGE_BYTES:,} bytes for one image")

    @abstractmethod
    def open(self, index: int) -> IO[bytes]:
        """Open an image's encoded bytes as a seekable file."""

    def __len__(self) -> int:
        return len(self.names)

    def item_name(self, index: int) -> str:
        return self.names[index]

    def where(self, index: int) -> str:
        return f"{self.name}/{self.names[index]}"

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        with reading(self.where(index), "an image"), self.open(index) as file:
            return decode(file, self.where(index), self.channels, needed)

    def survey(self) -> Survey:
        return group_headers(enumerate(self.map(self._header, range(len(self)))))

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        for row in rows:
            yield b"%s\0%d\0" % (self._key(row), self.sizes[row])

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        # `identity` misses an edit of an uncompressed file, which keeps its size.
        count = min(HASHED_FILES, max(4, HASHED_BYTES // max(1, int(self.sizes[rows].max()))))
        for row in spread(rows, count).tolist():
            with reading(self.where(row), "an image"), self.open(row) as file:
                content = file.read(int(self.sizes[row]))
            yield content

    def lots(self) -> np.ndarray:
        digests = b"".join(hashlib.sha256(self._key(index)).digest()[:8] for index in range(len(self)))
        # The top 53 bits of a hash fill a float64 exactly.
        return np.asarray((np.frombuffer(digests, ">u8") >> np.uint64(11)) / 2.0**53)

    def _key(self, index: int) -> bytes:
        return portable(self.names[index]).encode(errors="surrogateescape")

    def _header(self, index: int) -> Header:
        with reading(self.where(index), "an image"), self.open(index) as file:
            return read_header(file, self.where(index), self.channels)


class LabelledFolder(FileStore):
    """A folder, on disk or in an archive, whose labels are in its sub-folders' names or in files of their own."""

    tables: list[str]  # Its metadata.csv and metadata.jsonl files.

    @abstractmethod
    def _find(self, name: str, parents: int) -> tuple[str, str] | None:
        """Return the path and the text of a file in this folder or up to `parents` levels above it, or None."""

    @cached_property
    def labels(self) -> Labels | None:  # type: ignore[override]
        # The labels are read on first use, so that a faulty table does not stop a run that never used it.
        return labels_for_files(self.names, self.name, self._find, self.tables)

    def earlier_reading(self) -> Store | None:
        if not self.tables:
            return None
        store = copy.copy(self)
        store.labels = labels_for_files(self.names, self.name, self._find)
        return store


class FolderStore(LabelledFolder):
    """The images below a folder on disk. `sizes` is the result of `walk`."""

    def __init__(self, root: Path, sizes: dict[str, int], channels: int | None) -> None:
        self.tables = label_tables(sizes)
        names = select_images(sizes, str(root), (*LABEL_FILES, *self.tables))
        super().__init__(str(root), names, [sizes[name] for name in names], channels)
        self.root = root.resolve()
        self._spellings = {name.lower(): name for name in sizes if name.lower() in FOLDED_LABEL_FILES}

    def open(self, index: int) -> IO[bytes]:
        return (self.root / self.names[index]).open("rb")

    def _find(self, name: str, parents: int) -> tuple[str, str] | None:
        for folder in [self.root, *self.root.parents][: parents + 1]:
            path = folder / (self._spellings.get(name.lower(), name) if folder == self.root else name)
            if os.path.isfile(path):  # noqa: PTH113 (False, not an error, where access is denied)
                return str(path), read_text(path, MAX_LABEL_BYTES)
        return None


class SingleFile(FileStore):
    """A source of one image file."""

    def __init__(self, path: Path, channels: int | None) -> None:
        self.path = path.absolute()
        super().__init__(str(path), [path.name], [path.stat().st_size], channels)

    def where(self, index: int) -> str:
        return self.name

    def open(self, index: int) -> IO[bytes]:
        return self.path.open("rb")


class ZipStore(LabelledFolder):
    """The images below the folder `inner` of a zip archive. Its directory is parsed once, and not by workers."""

    def __init__(self, path: Path, inner: str, channels: int | None) -> None:
        self.path = path.absolute()
        with reading(path, "a zip archive"), open_zip(path) as archive:
            members = {name: info for name, info in zip_members(archive, path).items() if not is_ignored(name)}
        tops = {name.partition("/")[0] for name in members}
        if not inner and len(tops) == 1 and tops.isdisjoint(members):
            inner = tops.pop()  # Zipping a folder wraps its content in its name.
        prefix = f"{inner}/" if inner else ""
        inside = {name.removeprefix(prefix): info for name, info in members.items() if name.startswith(prefix)}
        if inner and not inside:
            folders = sorted({str(parent) for name in members for parent in PurePosixPath(name).parents[:-1]})
            raise UserError(f"{path} has no folder {inner}" + (f"; {suggestion(inner, folders)}" if folders else ""))
        self.tables = label_tables(inside)
        names = select_images(inside, str(path / inner), (*LABEL_FILES, *self.tables))
        super().__init__(str(path / inner), names, [inside[name].file_size for name in names], channels)
        used = {inside[name].filename for name in names}
        warn_of_repeats(filter(used.__contains__, archive.namelist()), str(path))
        self._given_path, self._inner = path, PurePosixPath(inner)
        others = [name for name in members if suffix(name) not in READABLE]
        with reading(path, "a zip archive"):
            self._index = ZipIndex(path, archive, [*map(inside.__getitem__, names), *map(members.__getitem__, others)])
        self._others = {
            name.lower(): (name, row, members[name].file_size) for row, name in enumerate(others, len(names))
        }

    def _find(self, name: str, parents: int) -> tuple[str, str] | None:
        for folder in [self._inner, *self._inner.parents][: parents + 1]:
            if found := self._others.get(str(folder / name).lower()):
                spelling, row, size = found
                where = str(self._given_path / spelling)
                if size > MAX_LABEL_BYTES:
                    raise UserError(f"{where} is larger than the limit of {MAX_LABEL_BYTES:,} bytes")
                with reading(where, "text"), self._index.open(row) as file:
                    return where, decode_text(file.read(size + 1), where)
        return None

    def open(self, index: int) -> IO[bytes]:
        return self._index.open(index)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_others": {}}  # Workers read no labels.
