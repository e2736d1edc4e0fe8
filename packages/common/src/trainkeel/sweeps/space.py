"""Reads the keys that a sweep varies, and the values or the range of each."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trainkeel.config.schema import _literal
from trainkeel.errors import UserError
from trainkeel.io.atomic import to_json

Settings = dict[str, str]  # One value for each varied key, as the text of an override.
NUMBER = r"[+-]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?"
RANGE = re.compile(rf"({NUMBER})\.\.({NUMBER})(:.*)?")


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included, which a search draws on a linear or a logarithmic scale.

    The ends are ints only if both were written as such, which decides the type of a key that declares none.
    """

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        return f"{self.low:.15g}..{self.high:.15g}" + (":log" if self.log else "")


Space = dict[str, list[str] | Range]


def read_space(vary: Sequence[str] | Mapping[str, Any]) -> Space:
    """Read `KEY=VALUES` strings, or a mapping from each key to a list of values or to the same text."""
    if isinstance(vary, str):
        vary = [vary]
    pairs = vary.items() if isinstance(vary, Mapping) else [item.partition("=")[::2] for item in vary]
    space: Space = {}
    for name, values in pairs:
        key = name.strip()
        if not re.fullmatch(r"\w[^=\s]*", key) or (isinstance(values, str) and not values.strip()):
            raise UserError(f"--vary {key!r:.60}: expected KEY=A,B,... or KEY=LOW..HIGH")
        if key in space:
            raise UserError(f"--vary names {key} twice; give all of its values at once")
        if key == "run.seed":
            raise UserError("run.seed cannot be varied as a setting; --seeds N runs N seeds, from run.seed upwards")
        if key in ("run.best_metric", "run.best_mode"):
            raise UserError(f"{key} cannot be varied, since it ranks the trials")
        space[key] = _read_values(key, values)
    return space


def _read_values(key: str, values: Any) -> list[str] | Range:
    if isinstance(values, str):
        found = RANGE.fullmatch(values.strip())
        return _read_range(key, found) if found else _split(key, values)
    if not isinstance(values, Iterable) or isinstance(values, Mapping) or not (listed := list(values)):
        raise UserError(f"--vary {key}: expected a list of one value or more, or a range such as '1e-4..1e-2:log'")
    return [as_text(value) for value in listed]


def _read_range(key: str, found: re.Match[str]) -> Range:
    span = Range(float(found[1]), float(found[2]), found[3] == ":log")
    if found[3] not in (None, ":log"):
        raise UserError(f"--vary {key}={found[0]}: only :log may follow a range")
    if not -math.inf < span.low < span.high < math.inf:
        raise UserError(f"--vary {key}={found[0]}: a range goes from a lower to a higher finite number")
    if span.log and span.low <= 0:
        raise UserError(f"--vary {key}={found[0]}: a logarithmic range must start above 0")
    if all(end.lstrip("+-").isdecimal() for end in found.group(1, 2)):
        return Range(int(span.low), int(span.high), span.log)
    return span


def _split(key: str, text: str) -> list[str]:
    """Split at the commas that are outside brackets. A value in quotes may hold commas, and loses its quotes."""
    values, depth = [""], 0
    for token in re.findall(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if depth or not all(values):
        raise UserError(f"--vary {key}={text:.60}: {'its brackets do not match' if depth else 'a value is empty'}")
    return [value[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", value) else value for value in values]


def as_text(value: Any) -> str:
    """Write a Python value as the text of an override that gives a key that value."""
    try:
        plain = _spell_non_finite(_literal(value))
        return plain if isinstance(plain, str) else to_json(plain)
    except TypeError:
        problem = "cannot be passed to a trial's process; name your code as module:factory"
        raise UserError(f"an object of type {type(value).__name__} {problem}") from None


def _spell_non_finite(value: Any) -> Any:
    """Replace infinities and NaN by their names, since JSON would turn them into null."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spell_non_finite, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def landmarks(values: list[str] | Range) -> list[str]:
    """Return the values that are checked before a sweep starts: all of a list, or the two ends of a range."""
    if isinstance(values, Range):
        return [repr(values.low), repr(values.high)]
    return values
