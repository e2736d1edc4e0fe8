"""The supports of parameters, as users declare them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainkeel.errors import UserError, suggestion

MAX_COUNT = 2**24  # Beyond it, float32 skips integers.


class Support(NamedTuple):
    """An interval, or if `discrete` the counts 0, 1, 2, ..."""

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False

    def plain(self) -> str | list[float | None]:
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
    try:
        low, high = () if isinstance(entry, str) else entry  # type: ignore[misc]
        support = Support(_bound(low, -math.inf), _bound(high, math.inf))
    except (TypeError, ValueError):
        raise UserError(f"the support of {name} is {entry!r}; expected [low, high] or {', '.join(NAMED)}") from None
    if not support.low < support.high:
        raise UserError(f"the support of {name} is {support}; low must be below high")
    return support


def _bound(value: Any, missing: float) -> float:
    """Read one end of an interval. None leaves it open, and YAML's `.inf` may arrive as text."""
    return missing if value is None else float(value.replace(".inf", "inf") if isinstance(value, str) else value)
