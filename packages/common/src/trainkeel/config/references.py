"""Limits how far a config's `${...}` references expand. OmegaConf, which resolves them, has no such limit."""

import re
from typing import Any

from trainkeel.config.yaml_text import size_cost
from trainkeel.errors import UserError

MAX_EXPANDED = 20_000  # The most values after expansion, counted by `size_cost`.
# The key of a reference that is not escaped, and the character that ends it: `}`, a resolver's `:`, or the `$` of a
# computed key.
REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^${}:]*)(?=(.?))")
Place = tuple[Any, ...]  # The keys and indices that lead from the root to a node.


def check_growth(root: Any) -> None:
    """Refuse references that multiply or form a circle: a few lines of them would expand without bound."""
    sizes: dict[Place, int | None] = {}  # A node's size is None while that node is being measured.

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
            total = size_cost(str(value)) + sum(1 if target is None else size(target) for target in targets)
        if total > MAX_EXPANDED:
            raise UserError(f"{_name(place)} could expand past the limit of {MAX_EXPANDED:,} values")
        sizes[place] = total
        return total

    try:
        size(())
    except RecursionError:
        raise UserError("the config's ${...} references are nested too deeply") from None


def _target(root: Any, place: Place, key: str, end: str) -> Place | None:
    """Return the node that contains whatever a reference can resolve to, or None for a resolver or a missing key."""
    if end == ":":
        if key.startswith("oc.") and key != "oc.env":  # The other resolvers look up keys that we cannot follow.
            raise UserError(f"{_name(place)}: ${{{key}:...}} is not supported; use ${{other.key}} or ${{oc.env:NAME}}")
        return None
    dots = len(key) - len(key.lstrip("."))
    target = place[:-dots] if dots else ()  # Leading dots make a reference relative.
    parts = re.split(r"[.\[]", key[dots:].replace("]", "").removeprefix("["))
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
    """Return the index that `text` names in a list of this length, as a list of one or none."""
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
