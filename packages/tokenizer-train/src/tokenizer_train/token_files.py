"""Token files: an .npz whose `data` is unsigned [images, crops·L + 1], with the label in the last column.

That much is the original's format. Ours add `about`, a JSON text with the version, layout, classes and tokenizer.
"""

import dataclasses
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenizer_train.models.layout import TokenLayout
from trainkeel.errors import UserError
from trainkeel.files import PathLike
from trainkeel.vision.npz import open_rows, readable, write_npz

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
        with open_rows(path, "data") as (shape, dtype, _):
            if len(shape) != 2 or dtype.kind not in "iu" or shape[0] == 0:
                raise UserError(f"{path}: expected integers [images, crops·L + 1] in data, got {dtype} {list(shape)}")
        with readable(path), np.load(path) as arrays, zipfile.ZipFile(path) as archive:
            self.about: dict[str, Any] = json.loads(str(arrays["about"])) if "about" in arrays else {}
            self.fingerprint = f"{shape}-{archive.getinfo('data.npy').CRC:08x}"
        if self.about.get("version", VERSION) > VERSION:
            raise UserError(f"{path} has format version {self.about['version']}; this package reads up to {VERSION}")
        self.count, width = shape[0], shape[1] - 1
        written = TokenLayout(**self.about["layout"]).length if self.about else length
        if written != length or width < length or width % length:
            found = f"crops of {written} tokens" if self.about else f"rows of {width} tokens and a label"
            raise UserError(f"{path} has {found}, which do not divide into crops of {length} tokens")

    def chunks(self) -> Iterator[np.ndarray]:
        with open_rows(self.path, "data") as (_, _, chunks):
            yield from chunks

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


def read_tokens(path: PathLike, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens [images, crops, length] and labels [images] of a token file, both int64."""
    rows = np.concatenate(list(TokenFile(path, length).chunks())).astype(np.int64)
    return rows[:, :-1].reshape(len(rows), -1, length), rows[:, -1]


@dataclass
class TokenSet:
    """The rows `indices` of an uncompressed array of token rows, in memory or mapped from a .npy file."""

    name: str
    source: np.ndarray | Path
    length: int
    indices: np.ndarray | None = None

    def _rows(self) -> np.ndarray:
        if isinstance(self.source, Path):
            self.source = np.load(self.source, mmap_mode="r")
        return np.asarray(self.source)

    def __len__(self) -> int:
        return len(self._rows() if self.indices is None else self.indices)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """`tokens` [B, L] and `labels` [B]: of the crop that each seed picks, or of the first."""
        rows = self._rows()[indices if self.indices is None else self.indices[indices]].astype(np.int64)
        crops = rows[:, :-1].reshape(len(rows), -1, self.length)
        picks = 0 if seeds is None else (seeds % np.uint64(crops.shape[1])).astype(np.int64)
        return {"tokens": crops[np.arange(len(rows)), picks], "labels": rows[:, -1]}
