"""How far a config's `${...}` references expand, found without expanding them."""

import re
from typing import Any

from trainkeel.config.yaml_text import weight
from trainkeel.errors import UserError

MAX_EXPANDED = 20_000  # Values, by `weight`.
# Not after an escaping backslash. It ends at `}`, at a resolver's `:`, or at the `$` of a computed key.
REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^${}:]*)(?=(.?))")
Place = tuple[Any, ...]  # The keys and indices from the root.


def check_growth(root: Any) -> None:
    """Refuse references that multiply or form a circle: a few lines of them would expand without bound."""
    sizes: dict[Place, int | None] = {}  # None while it is being measured.

    def size(place: Place) -> int:
        if place in sizes:
            if (known := sizes[place]) is None:
                raise UserError(f"{_name(place)}: its ${{...}} references lead back to it")
            return known
        sizes[place], value = None, _at(root, place)
        if isinstance(value, dict | list):
            total = 1 + sum(size((*place, key)) for key in (value if isinstance(value, dict) else range(len(value))))
        else:
            targets = (_target(root, place, key.strip(), end) for key, end in REFERENCE.findall(str(value)))
            total = weight(str(value)) + sum(1 if target is None else size(target) for target in targets)
        if total > MAX_EXPANDED:
            raise UserError(f"{_name(place)} could expand past the limit of {MAX_EXPANDED:,} values")
        sizes[place] = total
        return total

    try:
        size(())
    except RecursionError:
        raise UserError("the config's ${...} references are nested too deeply") from None


def _target(root: Any, place: Place, key: str, end: str) -> Place | None:
    """What holds all that a reference can stand for. None for a resolver, and for a key that OmegaConf will miss."""
    if end == ":":
        if key.startswith("oc.") and key != "oc.env":  # The others follow keys of their own.
            raise UserError(f"{_name(place)}: ${{{key}:...}} is not supported; use ${{other.key}} or ${{oc.env:NAME}}")
        return None
    dots = len(key) - len(key.lstrip("."))
    target, parts = place[:-dots] if dots else (), re.split(r"[.\[]", key[dots:].replace("]", "").removeprefix("["))
    for part in parts[:-1] if end == "$" else parts:
        node = _at(root, target)
        if isinstance(node, dict):
            found = [part] if part in node else [name for name in node if str(name) == part]
        elif isinstance(node, list):
            found = _indices(part, len(node))
        else:
            break  # The path goes on through another reference.
        if not found:
            return target if end == "$" else None
        target = (*target, found[0])
    return target


def _indices(text: str, length: int) -> list[Any]:
    try:
        return [range(length)[int(text)]]
    except (ValueError, IndexError):
        return []


def _at(value: Any, place: Place) -> Any:
    for key in place:
        value = value[key]
    return value


def _name(place: Place) -> str:
    return ".".join(map(str, place)) or "the config"
