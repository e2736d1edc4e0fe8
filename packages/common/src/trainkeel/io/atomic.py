"""Writes files and folders so that they are either whole or absent, and checks outputs before they are written."""

import hashlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from trainkeel.errors import UserError
from trainkeel.io.output_guard import refuse_inputs, refuse_owned

PathLike = str | os.PathLike[str]
TEMPORARY = ".tmp-"


def temporary_beside(path: Path) -> Path:
    """Return an unused name in the same folder as `path`, so that renaming it to `path` is atomic."""
    return path.with_name(f"{TEMPORARY}{uuid.uuid4().hex[:12]}")


def fsync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    """Return a file's SHA-256 checksum in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only when the block ends without an error.

    A link stays a link, and its target is replaced. A pipe or a device gets the bytes when the block ends.
    """
    path = Path(path)
    _check_place(path, folder=False)
    if _is_stream(path):
        with tempfile.TemporaryFile() as spool:  # Many writers seek, which a pipe cannot.
            yield spool
            spool.seek(0)
            with path.open("ab") as stream:
                shutil.copyfileobj(spool, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        with temporary.open("wb") as file:
            yield file
        fsync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Return whether the path is a pipe, a device, or the file to which the shell has sent our own output."""
    if not path.is_file():
        return path.exists()
    for descriptor in (1, 2):
        with suppress(OSError):  # The descriptor may be closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def check_output(path: PathLike, *suffixes: str, folder: bool = False, inputs: Iterable[object] = ()) -> Path:
    """Refuse, before any work is done, an output that cannot be written or that would destroy something.

    Every command calls this for each of its outputs. The files of any run (config, logs, media, cache, checkpoints)
    and of any export are always protected. Links are followed. Write the file with `atomic_file`, which also writes
    through pipes and links.

    Args:
        path: The output.
        suffixes: If any are given, the name must end in one of them.
        folder: Whether the output is a folder.
        inputs: Everything that the command or its run reads; for a trained model, add `*stored.inputs`. Each is a
            file, a folder, a path into an archive (`x.zip/train`) or a pattern (`x-*.tar`). Other values, such as
            None, an array or a data set's name, are passed over. The output may not be one of them. Inside a folder
            of data it may neither add a picture nor replace a file, except an .npz at the top.

    Returns:
        The output as a `Path`.

    Raises:
        UserError: In one line that names the output and the reason.
    """
    path = Path(refuse_url(path))
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{path}: the name must end in {' or '.join(suffixes)}")
    _check_place(path, folder)
    if not (path.is_fifo() or path.is_char_device()):  # A terminal may well be both input and output.
        refuse_inputs(path, inputs)
        refuse_owned(path)
    return path


def refuse_url(path: PathLike) -> str:
    """Return the path as text. An address such as `s3://bucket/run` would become a local folder, and is refused."""
    text = os.fspath(path)
    scheme = re.match(r"([a-z][a-z0-9+]+:)/+(.*)", text)  # A `Path` has made one slash of the two.
    if scheme and not Path(text).exists():
        raise UserError(f"{scheme[1]}//{scheme[2]} is an address and not a path; use a local or a mounted folder")
    return text


def _check_place(path: Path, folder: bool) -> None:
    """Refuse a path that is a file where a folder is needed, or the reverse, or that lies below a file."""
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{path} is a {'file' if folder else 'folder'}; expected a {'folder' if folder else 'file'}")
    parent = next(parent for parent in (path.absolute() / "_").parents if parent.exists())
    if not parent.is_dir() and parent != path.absolute():
        raise UserError(f"{path} cannot be written: {parent} is a file")


def remove_folder(path: Path) -> None:
    """Delete a folder so that a kill never leaves part of it under its name. For a link, delete only the link."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(temporary_beside(path)))


def unused_name(path: Path, reason: str) -> Path:
    """Return the first of `REASON-NAME`, `REASON1-NAME`, ... that does not exist beside `path`."""
    names = (path.with_name(f"{reason}{number or ''}-{path.name}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def swap_folder(new: Path, target: Path, aside: Path) -> None:
    """Flush the folder `new` to the disk and rename it to `target`.

    An earlier `target` is first renamed to `aside`, and the caller decides whether to delete it. If the second rename
    fails, it is put back. A kill between the two renames leaves it at `aside`.
    """
    for path in [*sorted(new.rglob("*")), new]:
        if not path.is_symlink():
            fsync(path)
    if target.exists():
        target.rename(aside)
    try:
        new.rename(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise
    fsync(target.parent)


def clear_temporaries(folder: Path) -> None:
    """Delete what a killed writer left in `folder`: only names of the exact form that `temporary_beside` gives."""
    for path in folder.glob(TEMPORARY + "[0-9a-f]" * 12):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON. Arrays become lists, paths become text, and non-finite numbers become null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def write_json(path: PathLike, value: Any) -> None:
    """Write `value` atomically as strict, indented JSON."""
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
