"""Find the classes that `--class` names, and match a data set's classes with a model's."""

from collections.abc import Sequence

import numpy as np

from trainkeel.errors import UserError, suggestion


def cycle_classes(
    asked: int | str | Sequence[int | str] | None, known: Sequence[str], null: int, count: int
) -> np.ndarray:
    """Return labels [count] that cycle through the `asked` classes, or through all that are `known`.

    The name "null" gives the label `null`, and so does a model that knows no classes.
    """
    if asked is None:
        labels = list(range(len(known))) or [null]
    else:
        labels = [_find_label(name, known, null) for name in ([asked] if isinstance(asked, int | str) else asked)]
    if not labels:
        raise UserError("classes: expected at least one class")
    return np.array(labels, np.int64)[np.arange(count) % len(labels)]


def _find_label(name: int | str, known: Sequence[str], null: int) -> int:
    """Find a class by its exact name, else by its name in another case, else by its number."""
    text = str(name)
    matches = [other for other in known if other.casefold() == text.casefold()]
    if isinstance(name, str) and matches:
        return known.index(text if text in matches else matches[0])
    if text == "null":
        return null
    if text.isdecimal() and int(text) < len(known):
        return int(text)
    if not known:
        raise UserError(f"--class {name}: this prior was trained without labels")
    expected = f"a name or a number from 0 to {len(known) - 1}"
    raise UserError(f"--class {name}: expected {expected}; {suggestion(text, known)}")


def match_classes(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the index of each class among the `known` ones, or None for a class that is not among them.

    Classes match by name. If the known classes have only numbers for names, and are as many, they match by position.
    """
    if list(classes) == list(known):  # Two classes may share a name, as ImageNet's two cranes do.
        return list(range(len(classes)))
    numbers = {name: number for number, name in enumerate(known)}
    unnamed = list(known) == [str(number) for number in range(len(classes))] and numbers.keys().isdisjoint(classes)
    return list(range(len(classes))) if unnamed else [numbers.get(name) for name in classes]
