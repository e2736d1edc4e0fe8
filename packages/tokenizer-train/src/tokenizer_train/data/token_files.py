"""Reading and writing token files.

A token file is an .npz whose `data` is an unsigned array [images, crops·L + 1], with the label in the last column.
That is the original project's format. This package adds `about`, a JSON text with the format's version, the layout,
the classes and the tokenizer's fingerprint.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenizer_train.models.layout import TokenLayout
from trainkeel.errors import UserError
from trainkeel.io import ArrayHeader, Npz, PathLike, npy_header, open_npz, parse_json, write_npz

FORMAT, VERSION = "tokenizer-train-tokens", 1


def row_dtype(layout: TokenLayout, num_classes: int) -> np.dtype:
    """Return the smallest dtype that holds the visual ids, the prologue ids and the labels with the null class."""
    return np.min_scalar_type(max(layout.visual_codes - 1, layout.prologue_codes - 1, num_classes))


def write_tokens(
    path: PathLike, count: int, rows: Iterable[np.ndarray], layout: TokenLayout, classes: Sequence[str], tokenizer: str
) -> None:
    """Write `count` rows, given in chunks. `tokenizer` is the fingerprint of the weights that made them."""
    about = {"format": FORMAT, "version": VERSION, "layout": dataclasses.asdict(layout), "classes": list(classes)}
    write_npz(path, "data", count, rows, {"about": json.dumps(about | {"tokenizer": tokenizer})}, compress=True)


class TokenFile:
    """A token file whose header has been checked against L, the number of tokens in a crop.

    Attributes:
        about: The file's metadata. It is empty for the original project's files.
        fingerprint: A string that changes whenever the rows do.
        count: The number of rows.
    """

    def __init__(self, path: PathLike, length: int) -> None:
        self.path, self.length = path, length
        with open_npz(path) as npz:
            shape, _, dtype = npz.header("data")
            if len(shape) != 2 or dtype.kind not in "iu" or shape[0] == 0:
                raise UserError(f"{path}: expected integers [images, crops·L + 1] in data, got {dtype} {list(shape)}")
            self.about = _read_about(npz) if "about" in npz else {}
            self.fingerprint = f"{shape}-{npz.info('data').CRC:08x}"
        self.count, width = shape[0], shape[1] - 1
        written = TokenLayout(**self.about["layout"]).length if self.about else length
        if written != length or width < length or width % length:
            found = f"crops of {written} tokens" if self.about else f"rows of {width} tokens and a label"
            raise UserError(f"{path} has {found}, which do not divide into crops of {length} tokens")

    def chunks(self) -> Iterator[np.ndarray]:
        with open_npz(self.path) as npz:
            yield from npz.chunks("data")

    def checked_chunks(self, layout: TokenLayout, num_classes: int) -> Iterator[np.ndarray]:
        """Yield the rows in chunks, after checking that their ids and labels are in range."""
        start = 0
        for chunk in self.chunks():
            rows = torch.from_numpy(chunk.astype(np.int64))
            layout.check(rows[:, :-1].reshape(-1, self.length), str(self.path))
            invalid = (rows[:, -1] < 0) | (rows[:, -1] > num_classes)
            if invalid.any():
                row = int(invalid.nonzero()[0])
                label = chunk[row, -1]
                raise UserError(f"{self.path}, row {start + row}: label {label} is not one of {num_classes} classes")
            start += len(chunk)
            yield chunk


def _read_about(npz: Npz) -> dict[str, Any]:
    about = parse_json(str(npz.read("about")), f"{npz.path}/about")
    version = about.get("version") if isinstance(about, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{npz.path} has format version {version}; this package reads up to {VERSION}")
    match about:
        case {"layout": dict(layout), "classes": list(), "tokenizer": str()}:
            fields = {field.name for field in dataclasses.fields(TokenLayout)}
            if layout.keys() == fields and all(isinstance(value, int) for value in layout.values()):
                return dict(about)
    raise UserError(f"{npz.path}: about does not give the layout, classes and tokenizer of a token file")


def read_tokens(path: PathLike, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Read a whole token file, from `tokenize` or from the original project.

    Args:
        path: The .npz file.
        length: The number of tokens in one crop.

    Returns:
        The tokens [images, crops, length] and the labels [images], both int64.

    Raises:
        UserError: If the file cannot be read, or its rows do not divide into crops of that length.
    """
    rows = np.concatenate(list(TokenFile(path, length).chunks())).astype(np.int64)
    return rows[:, :-1].reshape(len(rows), -1, length), rows[:, -1]


@dataclass
class TokenSet:
    """A data set of token rows, in memory or in a .npy file. With `indices`, it has only those rows."""

    name: str
    source: np.ndarray | Path
    length: int
    indices: np.ndarray | None = None

    def __len__(self) -> int:
        if self.indices is not None:
            return len(self.indices)
        return self._header[0].shape[0] if isinstance(self.source, Path) else len(self.source)

    @cached_property
    def _header(self) -> tuple[ArrayHeader, int]:
        """The file's header and its length. It is cached, because parsing it takes longer than reading a batch."""
        assert isinstance(self.source, Path)
        with self.source.open("rb") as file:
            return npy_header(file, self.name), file.tell()

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        if not isinstance(self.source, Path):
            return np.asarray(self.source[indices])
        # The rows are read instead of mapped. In shuffled order, a whole mapped file would soon be resident.
        header, start = self._header
        width, dtype = header.shape[1], header.dtype
        size = width * dtype.itemsize
        with self.source.open("rb", buffering=0) as file:
            rows = b"".join(os.pread(file.fileno(), size, start + size * row) for row in indices.tolist())
        return np.frombuffer(rows, dtype).reshape(len(indices), width)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return `tokens` [B, L] and `labels` [B]. Each seed picks a crop. Without seeds, the first is taken."""
        rows = self._rows(indices if self.indices is None else self.indices[indices]).astype(np.int64)
        crops = rows[:, :-1].reshape(len(rows), -1, self.length)
        picks = 0 if seeds is None else (seeds % np.uint64(crops.shape[1])).astype(np.int64)
        return {"tokens": crops[np.arange(len(rows)), picks], "labels": rows[:, -1]}
