"""Read JSON and JSONL records, accepting the usual variations of files that users write."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError
from trainkeel.io import parse_json, read_text
from trainkeel.vision.sources import portable

LISTINGS = ("jsonl", "ndjson", "json")
MAX_OBJECT_BYTES = 2**24
MAX_LISTING_BYTES = 2**31


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON file that holds one object."""
    return as_object(parse_json(read_text(path, MAX_OBJECT_BYTES), str(path), fold_keys=True), str(path))


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location, for messages, and the content of each object in a JSONL file or a JSON list."""
    text = read_text(path, MAX_LISTING_BYTES)
    if re.match(r"\s*\[", text):
        for number, value in enumerate(parse_json(text, str(path), fold_keys=True), 1):
            yield f"{path}, item {number}", as_object(value, f"{path}, item {number}")
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # Concatenated files have byte order marks in the middle.
            where = f"{path}, line {number}"
            yield where, as_object(parse_json(line, where, fold_keys=True, one_line=True), where)


def as_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected an object in braces, got {json.dumps(value)[:40]}")
    return value


def text_at(record: dict[str, Any], key: str, where: str) -> str:
    """Return the text or number at a key as stripped text, which is empty if the key is missing."""
    value = record.get(key)
    if isinstance(value, dict | list | bool):
        raise UserError(f"{where}: {key} must be text")
    return "" if value is None else portable(str(value).encode(errors="replace").decode()).replace("\0", "").strip()


def as_number(value: Any) -> Any:
    """Convert a number that was saved as text, or as a whole float such as 3.0. Return anything else unchanged."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,15}(\.\d*)?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_numbers(values: Any) -> Any:
    """Apply `as_number` to each item of a list or an array. Return anything else unchanged."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(map(as_number, values)) if isinstance(values, list) else values


def _spellings(name: str) -> list[str]:
    """Return the ways a listed path may be spelt on disk: composed or decomposed accents, and either separator."""
    names = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    return list(dict.fromkeys(spelling for name in names for spelling in (name, name.replace("\\", "/"))))


def locate(roots: Sequence[Path], name: str) -> Path:
    """Return the first existing path for a listed name, or the first candidate if none exists."""
    places = [root / spelling for root in roots for spelling in _spellings(name)]
    return next((place for place in places if os.path.exists(place)), places[0])  # noqa: PTH110 (it never raises)
