"""Reads archives safely, and turns a decoder's errors into one line that names the file."""

import os
import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeel.errors import RunError, UserError

# Unless a library raises them, these errors show a bug in our code and say nothing about the file.
MISTAKES = (AssertionError, AttributeError, NameError, TypeError)


@contextmanager
def reading(name: object, what: str) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged file into one line that names the file.

    A mistake in the calling code, such as a `TypeError` that no library has raised, keeps its traceback.
    """
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if isinstance(error, MISTAKES) and not _raised_by_a_library(error):
            raise
        reason = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        if isinstance(error, LookupError):  # Its text alone, such as 'x', explains nothing.
            reason = f"{type(error).__name__}: {reason}"
        raise UserError(f"{name} cannot be read as {what}: {reason}") from error


def _raised_by_a_library(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    if packages[-1] in packages[:2]:  # The first frame is that of `reading`, and the second its caller's.
        return False
    installed = {"site-packages", "dist-packages"} & set(Path(frames[-1].f_code.co_filename).parts)
    return bool(installed) or packages[-1] in sys.stdlib_module_names


def check_member(name: str, archive: object) -> str:
    """Return the normalised name of an archive's member. Refuse a name that points outside the archive."""
    parts = name.replace("\\", "/").split("/")
    if ".." in parts:
        raise UserError(f"{archive} is refused: its member {name!r} points outside the archive")
    return "/".join(part for part in parts if part not in ("", "."))


def open_zip(path: str | os.PathLike[str]) -> zipfile.ZipFile:
    """Open a user's zip file for reading."""
    try:
        # Many tools write UTF-8 names without the flag that says so.
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)  # The format's own default is code page 437.


def zip_members(archive: zipfile.ZipFile, path: object) -> dict[str, zipfile.ZipInfo]:
    """Return the files of an archive from `open_zip`, by their normalised names."""
    members = {check_member(info.filename, path): info for info in archive.infolist()}
    return {name: info for name, info in members.items() if not info.is_dir()}


def read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: object, max_bytes: int) -> bytes:
    """Return the bytes of a member, and refuse one that is larger than `max_bytes`."""
    if info.file_size > max_bytes:
        raise UserError(f"{name} is larger than the limit of {max_bytes:,} bytes")
    with archive.open(info) as file:
        return file.read(info.file_size + 1)  # Without a size, zipfile inflates far past what the archive declares.
