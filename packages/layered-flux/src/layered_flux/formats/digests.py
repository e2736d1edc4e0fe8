"""Cheap digests that identify files and values, and the held-out split that is derived from them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from trainkeel.errors import UserError
from trainkeel.seeding import held_out_mask

T = TypeVar("T")
PART = 2**16  # The number of bytes read at each of three places in a file.


def file_digest(path: Path) -> str:
    """Return a digest of a file's size, start, middle and end. Its name does not count."""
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
    """Return a digest of the text form of plain values."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def split_by_hash(items: Iterable[T], keys: Iterable[str], fraction: float) -> tuple[list[T], list[T]]:
    """Return the training items and the held-out ones. An item's side follows from a hash of its key."""
    draws = [int(digest_of(key)[:12], 16) / 16**12 for key in keys]
    pairs = list(zip(items, held_out_mask(draws, fraction), strict=True))
    return [item for item, held in pairs if not held], [item for item, held in pairs if held]
