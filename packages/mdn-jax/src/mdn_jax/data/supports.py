"""The supports of parameters, as users declare them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mdn_jax.data.cells import is_missing
from trainkeel.errors import UserError, suggestion

MAX_COUNT = 2**24  # Beyond it, float32 skips integers.
MAX_CATEGORIES = 64  # The limit on the combinations of all categorical parameters, which each need components.


class Support(NamedTuple):
    """An interval, or if `discrete` the counts 0, 1, 2, ..."""

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a categorical parameter's values. Any other parameter has none."""
        return ()

    def plain(self) -> Any:
        """Return the form for JSON or YAML, which `parse_supports` reads back."""
        bounds = [bound if math.isfinite(bound) else None for bound in (self.low, self.high)]
        return "count" if self.discrete else bounds

    def family(self, native: bool) -> str:
        """Name the family of its mixture's components: Gaussian after a link, or if `native` the support's own."""
        if self.discrete:
            return "negative_binomial" if native else "floored_lognormal"
        if native and math.isfinite(self.low):
            return "beta" if math.isfinite(self.high) else "gamma"
        return "gaussian"

    def __str__(self) -> str:
        return "0, 1, 2, ..." if self.discrete else f"[{self.low:g}, {self.high:g}]"


class Categories(Support):
    """The values 0 to C − 1, which stand for C labels and have no order."""

    _labels: tuple[str, ...]

    def __new__(cls, labels: Sequence[str]) -> Self:
        support = super().__new__(cls, 0, len(labels) - 1, True)
        support._labels = tuple(labels)
        return support

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self._labels,)

    @property
    def labels(self) -> tuple[str, ...]:
        return self._labels

    def plain(self) -> Any:
        return {"categories": list(self._labels)}

    def __str__(self) -> str:
        return f"0 to {self.high}, for {', '.join(self._labels)}"


NAMED = {"real": Support(), "positive": Support(0), "unit": Support(0, 1), "count": Support(0, discrete=True)}
Supports = Sequence[Any] | Mapping[str, Any] | None


def default_names(count: int) -> tuple[str, ...]:
    return tuple(f"theta_{j}" for j in range(count))


def parse_supports(supports: Supports, names: Sequence[str]) -> tuple[Support, ...]:
    """Return each parameter's support. The entries, in order or by name, are (low, high) or a key of `NAMED`."""
    supports = {} if supports is None else supports
    if isinstance(supports, Mapping):
        for name in supports:
            if name not in names:
                raise UserError(f"the support names {name!r}, which is no parameter; {suggestion(str(name), names)}")
        supports = [supports.get(name) for name in names]
    if isinstance(supports, str) or len(supports) != len(names):
        raise UserError(f"the support needs one entry for each of the {len(names)} parameters, got {supports!r}")
    return tuple(_parse(entry, name) for entry, name in zip(supports, names, strict=True))


def _parse(entry: Any, name: str) -> Support:
    if entry is None or isinstance(entry, Support):
        return entry or Support()
    if isinstance(entry, str) and entry.lower() in NAMED:
        return NAMED[entry.lower()]
    if isinstance(entry, Mapping) and set(entry) == {"categories"}:
        return _parse_categories(entry["categories"], name)
    try:
        low, high = () if isinstance(entry, str) else entry  # type: ignore[misc]
        support = Support(_bound(low, -math.inf), _bound(high, math.inf))
    except (TypeError, ValueError):
        expected = f"[low, high], {', '.join(NAMED)} or {{categories: [a, b]}}"
        raise UserError(f"the support of {name} is {entry!r}; expected {expected}") from None
    if not support.low < support.high:
        raise UserError(f"the support of {name} is {support}; low must be below high")
    return support


def _parse_categories(entry: Any, name: str) -> Categories:
    """Read a list of labels, or the number of categories, which are then labelled 0, 1, ..."""
    if isinstance(entry, int | str) and str(entry).isdecimal():
        entry = range(min(int(entry), MAX_CATEGORIES + 1))
    labels = [str(label) for label in entry] if isinstance(entry, list | tuple | range) else []
    if not 2 <= len(set(labels)) == len(labels) <= MAX_CATEGORIES:
        raise UserError(f"the categories of {name} must be 2 to {MAX_CATEGORIES} different labels, or their number")
    return Categories(labels)


def encode_labels(cells: Sequence[Any], support: Support, place: str, rows: Sequence[int]) -> list[float]:
    """Return the number of each label in a categorical parameter's column. A number that is no label stands for itself.

    Messages name a cell by the column's `place` and its entry in `rows`.
    """
    numbers = {form: float(i) for i in range(len(support.labels)) for form in (str(i), f"{i}.0")}
    if set(support.labels) & set(numbers):  # With labels such as 1 and 2, a number could mean two things.
        numbers = {}
    numbers |= {form: float(i) for i, label in enumerate(support.labels) for form in (f"{label}.0", label)}
    texts = [str(cell).strip() for cell in cells]
    for row, text in zip(rows, texts, strict=True):
        if text not in numbers and not is_missing(text):
            quote = '; in a key, write "yes" and "no" in quotes' if {"True", "False"} & set(support.labels) else ""
            advice = suggestion(text, support.labels) + quote
            raise UserError(f"{place}, row {row}: {text!r} is not a category; {advice}")
    return [numbers.get(text, math.nan) for text in texts]


def encode_table(table: Any, supports: Mapping[str, Support]) -> Any:
    """Return a data frame or a mapping of θ with numbers in place of its labels. Anything else stays as it is."""
    if not hasattr(table, "keys"):
        return table
    encoded = {}
    for key in table.keys():  # noqa: SIM118
        support = supports.get(str(key))
        if support and support.labels and getattr(getattr(table[key], "dtype", None), "kind", "O") in "OUb":
            cells = np.asarray(table[key], object)
            numbers = encode_labels(list(cells.ravel()), support, f"theta, column {key}", range(cells.size))
            encoded[key] = np.reshape(numbers, cells.shape)
    return {**table, **encoded} if encoded else table


def undeclared_labels(place: str, name: str, cells: Sequence[Any]) -> UserError:
    """Return the error for a parameter that holds text, but has not been declared categorical."""
    labels = ",".join(list(dict.fromkeys(str(cell).strip() for cell in cells))[:8])
    return UserError(f"{place} holds text; if it is categorical, set 'data.support.{name}.categories=[{labels}]'")


def _bound(value: Any, missing: float) -> float:
    """Read one end of an interval. None leaves it open, and YAML's `.inf` may arrive as text."""
    return missing if value is None else float(value.replace(".inf", "inf") if isinstance(value, str) else value)
