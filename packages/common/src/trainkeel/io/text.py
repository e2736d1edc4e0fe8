"""Reads users' text files, in any of the encodings and line endings that editors and spreadsheets save."""

import logging
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, refuse_url
from trainkeel.io.json_text import parse_json

log = logging.getLogger(__name__)
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905


class NotText(UserError):
    """A file that should hold text is binary."""


def decode_text(raw: bytes, name: object = "the text") -> str:
    """Return the text of UTF-8, UTF-16, UTF-32 or Windows-1252 bytes, with a plain newline at the end of each line.

    Raises:
        UserError: If the bytes fit no single encoding, as in UTF-8 with a stray byte. It names `name` and the line.
    """
    import chardet  # It is imported late so that `--help` stays quick.

    # Old Windows programs end a file with Ctrl-Z, which would make a short one look binary.
    found = chardet.detect(raw.removesuffix(b"\x1a"), include_encodings=ENCODINGS, max_bytes=len(raw) + 1)
    if found["encoding"] is None:
        raise NotText(f"{name} is not a text file; save it as UTF-8")
    try:
        if found["encoding"].lower() == "windows-1252":
            _refuse_mixed_encodings(raw)
            log.info("%s is not UTF-8, and is read as Windows-1252", name)
        text = raw.decode(found["encoding"])
    except UnicodeDecodeError as error:
        encoding = "cp1252" if error.encoding == "charmap" else error.encoding
        line = error.object[: error.start].decode(encoding, errors="ignore").count("\n") + 1
        problem = f"the byte 0x{error.object[error.start]:02X} is not valid {encoding}"
        raise UserError(f"{name}, line {line}: {problem}; correct it, or save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _refuse_mixed_encodings(raw: bytes) -> None:
    """Raise at the first stray byte of a file that also holds UTF-8 characters, which Windows-1252 would garble."""
    if not raw.decode(errors="ignore").isascii():
        raw.decode()


def read_text(path: PathLike, max_bytes: int = 2**28) -> str:
    """Return the text of a user's file, in any encoding that `decode_text` accepts."""
    try:
        with Path(refuse_url(path)).open("rb") as file:
            raw = bytearray()  # A single read would reserve as much memory as the limit allows.
            while len(raw) <= max_bytes and (piece := file.read(2**20)):
                raw += piece
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return decode_text(bytes(raw), path)


def read_json(path: PathLike) -> Any:
    """Return the value in a user's JSON file."""
    return parse_json(read_text(path), str(path))
