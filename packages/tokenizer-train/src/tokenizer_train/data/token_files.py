"""Token files: an .npz whose `data` is unsigned [images, crops·L + 1], with the label in the last column.

That much is the original's format. Ours add `about`, a JSON text with the version, layout, classes and tokenizer.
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
    """The smallest that holds visual ids, prologue ids and labels, the null class among them."""
    return np.min_scalar_type(max(layout.visual_codes - 1, layout.prologue_codes - 1, num_classes))


def write_tokens(
    path: PathLike, count: int, rows: Iterable[np.ndarray], layout: TokenLayout, classes: Sequence[str], tokenizer: str
) -> None:
    about = {"format": FORMAT, "version": VERSION, "layout": dataclasses.asdict(layout), "classes": list(classes)}
    write_npz(path, "data", count, rows, {"about": json.dumps(about | {"tokenizer": tokenizer})}, compress=True)


class TokenFile:
    """A token file whose header has been checked against the row length L.

    Attributes:
        about: Empty for the original's files.
        fingerprint: Changes with its rows.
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
        """Its rows, once ids and labels are known to be in range."""
        start = 0
        for chunk in self.chunks():
            rows = torch.from_numpy(chunk.astype(np.int64))
            layout.check(rows[:, :-1].reshape(-1, self.length), str(self.path))
            for row in np.flatnonzero((chunk[:, -1] < 0) | (chunk[:, -1].astype(np.int64) > num_classes))[:1]:
                raise UserError(
                    f"{self.path}, row {start + row}: label {chunk[row, -1]} is not one of {num_classes} classes"
                )
            start += len(chunk)
            yield chunk


def _read_about(npz: Npz) -> dict[str, Any]:
    about = parse_json(str(npz.read("about")), f"{npz.path}/about")
    if isinstance(about, dict) and isinstance(version := about.get("version"), int) and version > VERSION:
        raise UserError(f"{npz.path} has format version {version}; this package reads up to {VERSION}")
    match about:
        case {"layout": dict(layout), "classes": list(), "tokenizer": str()}:
            fields = {field.name for field in dataclasses.fields(TokenLayout)}
            if layout.keys() == fields and all(isinstance(value, int) for value in layout.values()):
                return dict(about)
    raise UserError(f"{npz.path}: about does not give the layout, classes and tokenizer of a token file")


def read_tokens(path: PathLike, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens [images, crops, length] and labels [images] of a token file, both int64."""
    rows = np.concatenate(list(TokenFile(path, length).chunks())).astype(np.int64)
    return rows[:, :-1].reshape(len(rows), -1, length), rows[:, -1]


@dataclass
class TokenSet:
    """The rows `indices` of an uncompressed array of token rows, in memory or in a .npy file."""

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
        """The file's header and where it ends. Parsing it takes longer than reading a batch."""
        assert isinstance(self.source, Path)
        with self.source.open("rb") as file:
            return npy_header(file, self.name), file.tell()

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        if not isinstance(self.source, Path):
            return np.asarray(self.source[indices])
        # Read, not mapped: in shuffled order, all of a mapped file would soon count as this process's memory.
        ((_, width), _, dtype), start = self._header
        size = width * dtype.itemsize
        with self.source.open("rb", buffering=0) as file:
            rows = b"".join(os.pread(file.fileno(), size, start + size * row) for row in indices.tolist())
        return np.frombuffer(rows, dtype).reshape(len(indices), width)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """`tokens` [B, L] and `labels` [B]: of the crop that each seed picks, or of the first."""
        rows = self._rows(indices if self.indices is None else self.indices[indices]).astype(np.int64)
        crops = rows[:, :-1].reshape(len(rows), -1, self.length)
        picks = 0 if seeds is None else (seeds % np.uint64(crops.shape[1])).astype(np.int64)
        return {"tokens": crops[np.arange(len(rows)), picks], "labels": rows[:, -1]}
