"""Telling large files and folders apart without reading all of them."""

import hashlib
from pathlib import Path

from trainkeel.errors import UserError
from trainkeel.seeding import held_out_mask

PART = 2**16


def file_digest(path: Path) -> str:
    """Of a file's size, start, middle and end, and not of its name."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            for start in (0, size // 2, size - PART) if size > 3 * PART else range(0, size, PART):
                file.seek(start)
                digest.update(file.read(PART))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    return digest.hexdigest()[:32]


def digest_of(*values: object) -> str:
    """Of plain values, by their text."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def held_out(keys: list[str], fraction: float) -> list[bool]:
    """Return for each key whether its item is held out. The side follows from a hash of the key."""
    draws = [int(digest_of(key)[:12], 16) / 16**12 for key in keys]
    return [bool(held) for held in held_out_mask(draws, fraction)]
