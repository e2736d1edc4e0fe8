"""The original's data files as sources of images: LMDB databases, and Omniglot's chardata.mat."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lsgm_utils.config import NO_DATA
from trainkeel.errors import UserError, import_extra
from trainkeel.io import MAX_ARRAY_BYTES, reading
from trainkeel.vision.formats import Header, decode, read_header
from trainkeel.vision.sources import ArrayStore, Store, Survey, group_headers, spread

OMNIGLOT_SIDE = 28
# The first bytes of PNG, JPEG, WebP, BMP, GIF and TIFF files.
SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"RIFF", b"BM", b"GIF8", b"II*\0", b"MM\0*")
_ONE_READER = threading.Lock()


def read_data(path: Path) -> Store | None:
    """Open one of these files, or a folder that has them under the original's names. Return None for other paths."""
    if str(path) == NO_DATA:
        raise UserError("data.source is not set: an imported model or a published preset names no images")
    try:
        if (path / "train.lmdb").exists():
            train, held_out = LMDBStore(path / "train.lmdb"), path / "validation.lmdb"
            train.test = LMDBStore(held_out) if held_out.exists() else None
            return train
        if (path / "data.mdb").is_file() or (path.suffix.lower() in (".lmdb", ".mdb") and path.is_file()):
            return LMDBStore(path)
        matrix = path / "chardata.mat" if path.is_dir() else path
        return _omniglot(matrix) if matrix.suffix.lower() == ".mat" and matrix.is_file() else None
    except OSError:  # The core's own readers then report what is wrong with the path.
        return None


class LMDBStore(Store):
    """An LMDB database whose keys are "0", "1", ... and whose values are encoded images or raw square RGB ones."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path.absolute(), str(path)
        with self._open() as transaction:
            self._count = int(transaction.stat()["entries"])
            if not self._count:
                raise UserError(f"{path} holds no images")
            self._survey = group_headers((i, self._header(self._value(transaction, i), i)) for i in range(self._count))

    def __len__(self) -> int:
        return self._count

    def survey(self) -> Survey:
        return self._survey

    def read(self, index: int, needed: int | None = None) -> np.ndarray:
        with self._open() as transaction:
            value = self._value(transaction, index)
        if side := _raw_side(value):
            return np.frombuffer(value, np.uint8).reshape(side, side, 3)
        with reading(self.item_name(index), "an image"):
            return decode(io.BytesIO(value), self.item_name(index), needed=needed)

    def identity(self, rows: np.ndarray) -> Iterator[bytes]:
        for row in spread(rows, 64).tolist():
            with self._open() as transaction:
                value = self._value(transaction, row)
            yield value

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """Open the database for one transaction, which is cheap.

        It is never left open, because lmdb refuses to open a path twice in one process, even after a fork.
        """
        lmdb = import_extra("lmdb", "lsgm-utils", "lmdb")
        options = {"subdir": self.path.is_dir(), "readonly": True, "lock": False, "readahead": False}
        with (
            _ONE_READER,
            reading(self.name, "an LMDB database"),
            lmdb.open(str(self.path), **options) as database,
            database.begin() as transaction,
        ):
            file = self.path / "data.mdb" if self.path.is_dir() else self.path
            # The file is mapped into memory, where a read past the end would kill the process.
            if file.stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
                raise UserError(f"{self.name} is cut short; copy it again")
            yield transaction

    def _value(self, transaction: Any, index: int) -> bytes:
        if (value := transaction.get(str(index).encode())) is None:
            raise UserError(f"{self.name} has {self._count} entries but no key {index}; the keys must be 0, 1, 2, ...")
        return bytes(value)

    def _header(self, value: bytes, index: int) -> Header:
        if side := _raw_side(value):
            return Header.checked((side, side, 3), np.dtype(np.uint8), self.item_name(index))
        with reading(self.item_name(index), "an image"):
            return read_header(io.BytesIO(value), self.item_name(index))


def _raw_side(value: bytes) -> int:
    """Return the side of a raw image, or 0 for an encoded one, even if its length happens to fit a raw one."""
    side = math.isqrt(len(value) // 3)
    if 3 * side * side != len(value):
        return 0
    if value.startswith(SIGNATURES):
        with suppress(Exception):  # If decoding fails, the first pixels only look like a signature.
            decode(io.BytesIO(value), "")
            return 0
    return side


def _omniglot(path: Path) -> ArrayStore:
    """Read chardata.mat, whose `data` and `testdata` hold one image in each column."""
    from scipy.io import loadmat, whosmat

    def read_split(name: str, split: str) -> ArrayStore:
        shape = shapes[name]
        if len(shape) != 2 or shape[0] != OMNIGLOT_SIDE**2 or 8 * math.prod(shape) > MAX_ARRAY_BYTES:
            raise UserError(f"{path}: {name} has the shape {list(shape)}; expected [784, N], within 8 GiB")
        columns = np.asarray(loadmat(path, variable_names=[name])[name], np.float32)
        valid = ((columns >= 0) & (columns <= 1)).all(0)
        if not valid.all():
            raise UserError(f"{path}: column {valid.argmin() + 1} of {name} has values outside 0 to 1")
        images = columns.T.reshape(-1, OMNIGLOT_SIDE, OMNIGLOT_SIDE).transpose(0, 2, 1)  # Pixels are column-major.
        return ArrayStore(f"{path}:{split}", np.ascontiguousarray(np.round(255 * images), np.uint8), 1)

    with reading(path, "a MATLAB file"):
        shapes = {name: shape for name, shape, _ in whosmat(path)}
        if "data" not in shapes:
            raise UserError(f"{path} has no array named data, only: {', '.join(shapes) or 'nothing'}")
        train = read_split("data", "train")
        train.test = read_split("testdata", "test") if "testdata" in shapes else None
    return train
