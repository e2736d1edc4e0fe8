"""The IDX files of MNIST and its relatives, plain or gzipped."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.arrays import MAX_ARRAY_BYTES
from trainkeel.vision.sources.arrays import ArrayStore, Mapped, array_labels
from trainkeel.vision.sources.listing import is_ignored

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IMAGES = re.compile(r"(.*?)(?:images[-._])?idx[34](?:-\w+)?(?:\.gz)?", re.IGNORECASE)
TEST = re.compile(r"t10k|test", re.IGNORECASE)


def idx_files(folder: Path) -> list[Path]:
    """Return the folder's IDX images files. A file that is there both plain and gzipped is listed once."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        match = IMAGES.fullmatch(path.name)
        if match and not is_ignored(path.name) and path.is_file():
            found.setdefault(match[1], path)
    return list(found.values())


def open_idx_folder(folder: Path, channels: int | None) -> ArrayStore:
    """Open the one data set in a folder, with its test split if it has one."""
    files = idx_files(folder)
    tests = [path for path in files if TEST.search(path.name)] if len(files) > 1 else []
    trains = [path for path in files if path not in tests]
    if len(trains) != 1 or len(tests) > 1:
        raise UserError(f"{folder} holds several IDX data sets; name one images file, such as {files[0]}")
    store = open_idx(trains[0], channels)
    store.test = open_idx(tests[0], channels) if tests else None
    return store


def open_idx(path: Path, channels: int | None) -> ArrayStore:
    """Open an images file, with the labels file of the same prefix if there is one beside it."""
    store = ArrayStore(str(path), read_idx(path), channels)
    if match := IMAGES.fullmatch(path.name):
        pattern = re.compile(re.escape(match[1]) + r"labels[-._]idx1(-\w+)?(\.gz)?", re.IGNORECASE)
        if found := sorted(other for other in path.parent.iterdir() if pattern.fullmatch(other.name)):
            values = read_idx(found[0])
            store.labels = array_labels(values.array if isinstance(values, Mapped) else values, len(store), str(path))
    return store


def read_idx(path: Path) -> np.ndarray | Mapped:
    """Return the array in an IDX file. A plain file is memory-mapped, and a gzipped one is read whole."""
    with reading(path, "an IDX file"), path.open("rb") as raw:
        zipped = raw.peek(2).startswith(b"\x1f\x8b")
        file = gzip.GzipFile(fileobj=raw) if zipped else raw
        zero, code, axes = struct.unpack(">HBB", file.read(4))
        if zero or code not in TYPES:
            raise UserError(f"{path} is not an IDX file: it starts with other bytes")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        dtype = np.dtype(TYPES[code])
        size = math.prod(shape) * dtype.itemsize
        if zipped and size > MAX_ARRAY_BYTES:
            raise UserError(f"{path} unpacks to more than the limit of {MAX_ARRAY_BYTES:,} bytes; unpack it first")
        # Deflate packs at most 1032 bytes into one, so a false size is refused before memory is taken for it.
        capacity = 1032 * path.stat().st_size if zipped else path.stat().st_size - file.tell()
        if size <= capacity:
            if not zipped:
                return Mapped(path.absolute(), file.tell(), shape, False, dtype)
            values = file.read(size)
            if len(values) == size:
                file.read(1)  # Reaching the end checks the CRC.
                return np.frombuffer(values, dtype).reshape(shape)
    raise UserError(f"{path} is cut short: it does not hold an array of the shape {shape}")
