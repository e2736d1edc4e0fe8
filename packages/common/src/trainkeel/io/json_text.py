"""Parses users' JSON, with errors that name the cause."""

import json
from typing import Any

from trainkeel.errors import UserError


def parse_json(text: str, where: str, *, fold_keys: bool = False, one_line: bool = False) -> Any:
    """Return the value in `text`. A key with two different values is refused, where `json` would keep the last.

    Args:
        text: The JSON.
        where: The file or row that an error names.
        fold_keys: Whether to return keys in lower case and without surrounding spaces.
        one_line: Whether `where` already names the line.
    """

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            earlier = found.setdefault(key.strip().lower() if fold_keys else key, value)
            if earlier is not value and earlier != value:
                raise UserError(f"{where}: the key {key!r:.60} is there twice")
        return found

    try:
        return json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        line = "" if one_line else f", line {error.lineno}"
        raise UserError(f"{where}{line}: not valid JSON ({_cause(error)})") from error
    except RecursionError as error:
        raise UserError(f"{where} is nested too deeply") from error
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{where} holds too long a number") from error


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 1]
    if not before and not after:
        return "it is empty"
    if after in ("]", "}") and before == ",":
        return "a comma follows the last item"
    return "comments are not allowed" if after in ("/", "#") else error.msg
