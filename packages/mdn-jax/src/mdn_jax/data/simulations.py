"""Pairs (θ, x) in memory, and the checks that every source passes through."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.floats import as_floats
from mdn_jax.data.rows import Rows, plain_rows, take, values_of
from mdn_jax.data.supports import Support, Supports, parse_supports
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)
MAX_EVAL_ROWS = 10_000
MAX_COUNT = 2**24


@dataclass(frozen=True)
class Simulations:
    theta: NDArray[np.float64]  # [N, d]
    x: Any  # [N, ...], or `Rows`.
    names: tuple[str, ...]
    supports: tuple[Support, ...]
    columns: tuple[str, ...] = ()  # The names in x, if known.
    summary: str | None = None  # How the source says that its x is to be read.

    def __len__(self) -> int:
        return len(self.theta)

    def take(self, index: Any) -> Self:
        return dataclasses.replace(self, theta=self.theta[index], x=take(self.x, index))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """The training and the validation rows; the same whatever the run's seed."""
        held = min(max(round(fraction * len(self)), 2), MAX_EVAL_ROWS)
        if len(self) - held < 8:
            raise UserError(f"{len(self)} usable simulations are too few to train on; at least 10 are needed")
        order = np.random.default_rng(derive_seed("split")).permutation(len(self))
        return self.take(np.sort(order[held:])), self.take(np.sort(order[:held]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (self.theta, *(self.x if isinstance(self.x, Rows) else [self.x])):
            digest.update(b"" if array is None else np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()[:32]

    def rough_fingerprint(self) -> str:
        """For simulations that are drawn again at each start: another machine rounds their last bits differently."""
        words = []
        for array in (self.theta, self.x.values if isinstance(self.x, Rows) else self.x):
            values = np.nan_to_num(np.asarray(array, np.float64).reshape(len(array), -1), posinf=0, neginf=0)
            scales = np.abs(values).mean(0) + 1e-30
            order = np.cos(np.arange(len(values))) @ (values / scales).mean(1) / len(values) ** 0.5
            words.append(f"{values.shape} {np.log(scales).mean():.4f} {order:.3f}")
        return " ".join(words)


def checked(
    theta: Any,
    x: Any,
    *,
    names: Sequence[str] = (),
    support: Supports = None,
    columns: Sequence[str] = (),
    summary: str | None = None,
    origin: str = "the data",
    row_numbers: Sequence[int] | None = None,
) -> Simulations:
    """Check shapes and supports, and drop the rows that hold NaN, inf or a masked entry.

    Args:
        origin: With `row_numbers`, how a message names a row.
    """
    theta, rows = as_floats(theta, "theta"), plain_rows(x)
    values = rows.values
    theta, values = (array[:, None] if array.ndim == 1 else array for array in (theta, values))
    if theta.ndim != 2 or values.ndim < 2 or len(theta) != len(values) or not (theta.size and values.size):
        raise UserError(f"{origin}: expected theta [N, d] and x [N, ...], got {theta.shape} and {values.shape}")
    names = _names(names if len(names) else [f"theta_{j}" for j in range(theta.shape[1])], theta.shape[1], "parameters")
    columns = _names(columns, values.shape[-1], "observation columns") if len(columns) else ()
    supports = parse_supports(support, names)
    if isinstance(x, Rows) or (values.ndim == 3 and rows.mask is not None):
        x = _complete_rows(rows, values, origin)
        usable = np.isfinite(x.values).all((1, 2)) & x.mask.any(1)
        usable &= x.times is None or np.isfinite(x.times).all(1)
    else:
        x, usable = values, np.isfinite(values).reshape(len(values), -1).all(1)
    usable &= np.isfinite(theta).all(1)
    numbers = np.arange(len(theta)) if row_numbers is None else np.asarray(row_numbers)
    _check_supports(theta[usable], names, supports, origin, numbers[usable])
    if not usable.any():
        raise UserError(f"{origin}: every row holds a missing or infinite value")
    if not usable.all():
        dropped = f"dropped {np.sum(~usable):,} of {len(usable):,} {'simulations' if isinstance(x, Rows) else 'rows'}"
        log.warning("%s: %s that hold NaN or inf, the first being row %d", origin, dropped, numbers[~usable][0])
    if max(np.abs(array[usable]).max() for array in (theta, values_of(x))) > 1e37:
        raise UserError(f"{origin} holds values beyond 1e37, which float32 cannot; rescale them or take logarithms")
    counts = theta[usable][:, [support.discrete for support in supports]]
    if counts.size and counts.max() > MAX_COUNT:
        advice = "declare its support as positive"
        raise UserError(f"{origin}: the count {counts.max():.0f} is beyond 2^24, which float32 would round; {advice}")
    return Simulations(theta, x, names, supports, columns, summary).take(usable)


def _names(names: Sequence[str], count: int, what: str) -> tuple[str, ...]:
    if isinstance(names, str) or len(names) != count or len(set(names)) != count:
        raise UserError(f"{count} {what} need {count} different names, got {list(names)}")
    return tuple(map(str, names))


def _complete_rows(x: Rows, values: NDArray[Any], origin: str) -> Rows:
    """With a mask, and with zeros wherever it hides a row."""
    try:
        if values.ndim != 3:
            raise ValueError
        mask = np.broadcast_to(np.asarray(True if x.mask is None else x.mask, bool), values.shape[:2])
        times = None if x.times is None else np.where(mask, np.broadcast_to(x.times, mask.shape), 0.0)
    except (ValueError, TypeError):
        shapes = ", ".join(str(np.shape(part)) for part in x if part is not None)
        raise UserError(f"{origin}: expected values [N, n, p] with mask and times [N, n], got {shapes}") from None
    return Rows(np.where(mask[..., None], values, 0), mask, times)


def _check_supports(
    theta: NDArray[Any], names: Sequence[str], supports: Sequence[Support], origin: str, numbers: NDArray[Any]
) -> None:
    for column, name, support in zip(theta.T, names, supports, strict=True):
        # A bound such as 0.1 may have been rounded to float32 along with the data.
        with np.errstate(over="ignore"):
            low, high = (
                pick(bound, float(np.float32(bound))) for pick, bound in ((min, support.low), (max, support.high))
            )
        outside = (column < low) | (column > high) | (support.discrete & (column != np.floor(column)))
        if outside.any():
            row = int(outside.argmax())
            where = f"{origin}, row {numbers[row]}, column {name}"
            raise UserError(f"{where}: {column[row]:.9g} is outside the support {support}")
