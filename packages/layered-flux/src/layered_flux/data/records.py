"""JSON objects as users write them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkeel.errors import UserError
from trainkeel.files import read_text


def parse_json(text: str, where: str, one_line: bool = False) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        line = "" if one_line else f", line {error.lineno}"
        raise UserError(f"{where}{line}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise UserError(f"{where} is nested too deeply") from error
    except ValueError as error:
        raise UserError(f"{where}: {error}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keys count without their case, and only once."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (key := key.strip().lower()) in found:
            raise ValueError(f"the key {key} is there twice")
        found[key] = value
    return found


def read_object(path: Path) -> dict[str, Any]:
    return as_object(parse_json(read_text(path, 2**24), str(path)), str(path))


def read_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSONL file, or of a JSON list, each after the words that locate it."""
    text = read_text(path, 2**31)
    if re.match(r"\s*\[", text):
        for number, value in enumerate(parse_json(text, str(path)), 1):
            yield f"{path}, item {number}", as_object(value, f"{path}, item {number}")
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # Files that were joined have marks in the middle.
            where = f"{path}, line {number}"
            yield where, as_object(parse_json(line, where, one_line=True), where)


def as_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected an object in braces, got {json.dumps(value)[:40]}")
    return value


def text_at(record: dict[str, Any], key: str, where: str) -> str:
    """The text or number at a key, without padding; empty if there is none."""
    value = record.get(key)
    if isinstance(value, dict | list | bool):
        raise UserError(f"{where}: {key} must be text")
    return "" if value is None else str(value).encode(errors="replace").decode().replace("\0", "").strip()
