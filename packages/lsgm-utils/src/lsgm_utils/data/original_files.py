"""The original's data files as sources of images: LMDB databases, and Omniglot's chardata.mat."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.errors import UserError, import_extra
from trainkeel.io import MAX_ARRAY_BYTES, reading
from trainkeel.vision.formats import Header, decode, read_header
from trainkeel.vision.sources import ArrayStore, Store, Survey, group_headers, spread

OMNIGLOT_SIDE = 28
SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"RIFF", b"BM", b"GIF8", b"II*\0", b"MM\0*")
_ONE_READER = threading.Lock()


def read_original_data(path: Path) -> Store | None:
    """The images at `path`, if it is one of these files or a folder with them under the original's names."""
    try:
        if (path / "train.lmdb").exists():
            train, held_out = LMDBStore(path / "train.lmdb"), path / "validation.lmdb"
            train.test = LMDBStore(held_out) if held_out.exists() else None
            return train
        if (path / "data.mdb").is_file() or (path.suffix.lower() in (".lmdb", ".mdb") and path.is_file()):
            return LMDBStore(path)
        matrix = path / "chardata.mat" if path.is_dir() else path
        return _omniglot(matrix) if matrix.suffix.lower() == ".mat" and matrix.is_file() else None
    except OSError:  # The core names what is wrong with such a path.
        return None


class LMDBStore(Store):
    """The keys are 0, 1, ... as text, and the values encoded images or the RGB bytes of square ones."""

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
        """Never left open: lmdb refuses to open a path twice in a process, also after a fork. Opening is cheap."""
        lmdb = import_extra("lmdb", "lsgm-utils", "lmdb")
        options = {"subdir": self.path.is_dir(), "readonly": True, "lock": False, "readahead": False}
        with (
            _ONE_READER,
            reading(self.name, "an LMDB database"),
            lmdb.open(str(self.path), **options) as database,
            database.begin() as transaction,
        ):
            file = self.path / "data.mdb" if self.path.is_dir() else self.path
            # It is mapped into memory, where a read past the end would kill the process.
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
    """The side of a raw image; 0 for an encoded one, which by chance may have such a length too."""
    side = math.isqrt(len(value) // 3)
    if 3 * side * side != len(value):
        return 0
    if value.startswith(SIGNATURES):
        with suppress(Exception):  # Then the first pixels only look like a signature.
            decode(io.BytesIO(value), "")
            return 0
    return side


def _omniglot(path: Path) -> ArrayStore:
    from scipy.io import loadmat, whosmat

    with reading(path, "a MATLAB file"):
        shapes = {name: shape for name, shape, _ in whosmat(path)}
        if "data" not in shapes:
            raise UserError(f"{path} has no array named data, only: {', '.join(shapes) or 'nothing'}")
        names = [name for name in ("data", "testdata") if name in shapes]
        for name in names:
            if (
                len(shape := shapes[name]) != 2
                or shape[0] != OMNIGLOT_SIDE**2
                or 8 * math.prod(shape) > MAX_ARRAY_BYTES
            ):
                raise UserError(f"{path}: {name} has the shape {list(shape)}; expected [784, N], within 8 GiB")
        arrays = {
            name: np.asarray(x, np.float32) for name, x in loadmat(path, variable_names=names).items() if name in names
        }
    stores = []
    for name, split in zip(names, ("train", "test"), strict=False):
        if not (valid := ((arrays[name] >= 0) & (arrays[name] <= 1)).all(0)).all():
            raise UserError(f"{path}: column {valid.argmin() + 1} of {name} has values outside 0 to 1")
        images = arrays[name].T.reshape(-1, OMNIGLOT_SIDE, OMNIGLOT_SIDE).transpose(0, 2, 1)  # Stored by columns.
        stores.append(ArrayStore(f"{path}:{split}", np.ascontiguousarray(np.round(255 * images), np.uint8), 1))
    stores[0].test = stores[1] if stores[1:] else None
    return stores[0]
