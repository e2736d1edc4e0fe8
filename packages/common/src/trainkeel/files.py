"""Files that are whole or absent, and text as people save it."""

import codecs
import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trainkeel.errors import UserError
from trainkeel.json_text import parse_json

PathLike = str | os.PathLike[str]
TEMPORARY = ".tmp-"


def temporary_beside(path: Path) -> Path:
    """An unused name in the same folder, from where a rename is atomic."""
    return path.with_name(f"{TEMPORARY}{uuid.uuid4().hex[:12]}")


def fsync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only when the block ends without an error."""
    path = Path(path)
    check_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        with temporary.open("wb") as file:
            yield file
        fsync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_output(path: PathLike, *suffixes: str, folder: bool = False, inputs: Iterable[object] = ()) -> Path:
    """Refuse, before any work is done, a place where the file (or folder) cannot be written."""
    path = Path(path)
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{path} is a {'file' if folder else 'folder'}; expected a {'folder' if folder else 'file'}")
    if path.exists() and any(isinstance(x, str | Path) and Path(x).exists() and path.samefile(x) for x in inputs):
        raise UserError(f"{path} is an input; writing there would destroy it")
    parent = next(parent for parent in (path.absolute() / "_").parents if parent.exists())
    if not parent.is_dir() and parent != path.absolute():
        raise UserError(f"{path} cannot be written: {parent} is a file")
    return path


def remove_folder(path: Path) -> None:
    """Delete a folder so that a kill never leaves a part of it under its own name."""
    shutil.rmtree(path.rename(temporary_beside(path)))


def clear_temporaries(folder: Path) -> None:
    """Delete what a killed writer left in `folder`."""
    for path in folder.glob(f"{TEMPORARY}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a mark, else Windows-1252. Lines end in a newline."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_text(path: PathLike, max_bytes: int = 2**28) -> str:
    """A user's text file, in any encoding that `decode_text` knows."""
    try:
        with Path(path).open("rb") as file:
            raw = bytearray()  # In pieces: one read would reserve all that the limit allows.
            while len(raw) <= max_bytes and (piece := file.read(2**20)):
                raw += piece
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return decode_text(bytes(raw))


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), str(path))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: arrays become lists, paths text, and non-finite numbers null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def write_json(path: PathLike, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(to_json(value, indent=2).encode() + b"\n")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
