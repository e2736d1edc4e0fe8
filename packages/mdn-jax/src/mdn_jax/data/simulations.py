"""Pairs (θ, x) in memory, and the checks that every source passes through."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.cells import is_number
from mdn_jax.data.floats import as_floats
from mdn_jax.data.rows import Rows, as_rows, plain_rows, take, values_of
from mdn_jax.data.supports import (
    MAX_COUNT,
    Support,
    Supports,
    default_names,
    encode_labels,
    parse_supports,
    undeclared_labels,
)
from mdn_jax.data.tasks import concatenate_observations
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)
MAX_EVAL_ROWS = 10_000


@dataclass(frozen=True)
class Simulations:
    """N simulated pairs (θ, x), with the names and supports of the d parameters.

    Args:
        theta: The parameters, [N, d].
        x: The observations, as an array [N, ...] or as `Rows`.
        names: The name of each parameter.
        supports: The support of each parameter.
        columns: The names of the columns of x, if they are known.
        summary: How the source says that x is to be read: `set`, `sequence` or `flat`.
    """

    theta: NDArray[np.float64]
    x: Any
    names: tuple[str, ...]
    supports: tuple[Support, ...]
    columns: tuple[str, ...] = ()
    summary: str | None = None

    def __len__(self) -> int:
        """Return the number of simulations."""
        return len(self.theta)

    def take(self, index: Any) -> Self:
        """Select some of the simulations.

        Args:
            index: A slice, an array of row numbers or a boolean mask.

        Returns:
            Those simulations.
        """
        return dataclasses.replace(self, theta=self.theta[index], x=take(self.x, index))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Split off validation rows. The split is the same whatever the run's seed.

        Args:
            fraction: The share to hold out. At least 2 rows and at most 10,000 are held out.

        Returns:
            The training rows and the validation rows.

        Raises:
            UserError: If fewer than 8 rows would be left to train on.
        """
        held = min(max(round(fraction * len(self)), 2), MAX_EVAL_ROWS)
        if len(self) - held < 8:
            raise UserError(f"{len(self)} usable simulations are too few to train on; at least 10 are needed")
        order = np.random.default_rng(derive_seed("split")).permutation(len(self))
        return self.take(np.sort(order[held:])), self.take(np.sort(order[:held]))

    def fingerprint(self) -> str:
        """Hash the exact values of θ and x.

        Returns:
            32 hexadecimal digits.
        """
        digest = hashlib.sha256()
        for array in (self.theta, *as_rows(self.x)):
            digest.update(b"" if array is None else np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()[:32]

    def rough_fingerprint(self) -> str:
        """Identify simulations in a way that survives another machine's rounding, for those that are drawn again."""
        words = []
        for array in (self.theta, values_of(self.x)):
            values = np.nan_to_num(np.asarray(array, np.float64).reshape(len(array), -1), posinf=0, neginf=0)
            scales = np.abs(values).mean(0) + 1e-30
            order = np.cos(np.arange(len(values))) @ (values / scales).mean(1) / len(values) ** 0.5
            words.append(f"{values.shape} {np.log(scales).mean():.4f} {order:.3f}")
        return " ".join(words)


def checked(
    theta: Any,
    x: Any,
    names: Sequence[str] = (),
    support: Supports = None,
    columns: Sequence[str] = (),
    summary: str | None = None,
    origin: str = "the data",
    row_numbers: Sequence[int] | None = None,
    missing: bool = False,
) -> Simulations:
    """Return checked simulations, without the rows that hold NaN, inf or a masked entry.

    With `missing`, x may have NaN or masked entries, as long as one is left. Messages name a row by its `origin` and
    its entry in `row_numbers`.
    """
    theta = _encode_categories(theta, names, support, origin)
    theta, rows = as_floats(theta, "theta"), plain_rows(x)
    theta, values = (array[:, None] if array.ndim == 1 else array for array in (theta, rows.values))
    if theta.ndim != 2 or values.ndim < 2 or len(theta) != len(values) or not (theta.size and values.size):
        raise UserError(f"{origin}: expected theta [N, d] and x [N, ...], got {theta.shape} and {values.shape}")
    names = _checked_names(names, theta.shape[1], "parameters") or default_names(theta.shape[1])
    columns = _checked_names(columns, values.shape[-1], "observation columns")
    if isinstance(x, Rows) or (values.ndim == 3 and rows.mask is not None):
        x = _complete_rows(rows, values, origin)
        usable = _has_values(x.values, missing, x.mask[..., None])
        usable &= x.times is None or np.isfinite(x.times).all(1)
    else:
        x, usable = values, _has_values(values, missing)
    usable &= np.isfinite(theta).all(1)
    numbers = np.arange(len(theta)) if row_numbers is None else np.asarray(row_numbers)
    data = Simulations(theta, x, names, parse_supports(support, names), columns, summary).take(usable)
    _check_supports(data, origin, numbers[usable])
    if not usable.any():
        raise UserError(f"{origin}: every row holds a missing or infinite value")
    if not usable.all():
        dropped = f"dropped {np.sum(~usable):,} of {len(usable):,} {'simulations' if isinstance(x, Rows) else 'rows'}"
        log.warning("%s: %s that hold NaN or inf, the first being row %d", origin, dropped, numbers[~usable][0])
        if not missing and _has_values(values_of(x)[~usable], missing=True).any():
            log.info("data.missing keeps the rows of which only some cells are missing")
    if max(np.abs(data.theta).max(), np.nanmax(np.abs(values_of(data.x)))) > 1e37:
        raise UserError(f"{origin} holds values beyond 1e37, which float32 cannot; rescale them or take logarithms")
    counts = data.theta[:, [support.discrete for support in data.supports]]
    if counts.size and counts.max() > MAX_COUNT:
        advice = "declare its support as positive"
        raise UserError(f"{origin}: the count {counts.max():.0f} is beyond 2^24, which float32 would round; {advice}")
    return data


def _has_values(values: NDArray[Any], missing: bool, counted: Any = True) -> Any:
    """Say for each observation whether it has a finite value where it is `counted`, and no value that is refused."""
    axes = tuple(range(1, values.ndim))
    refused = np.isinf(values) if missing else ~np.isfinite(values)
    return (np.isfinite(values) & counted).any(axes) & ~refused.any(axes)


def _encode_categories(theta: Any, names: Sequence[str], support: Supports, origin: str) -> Any:
    """Replace the labels in a data frame's categorical columns by their numbers."""
    if not hasattr(theta, "iloc") or theta.ndim != 2 or len(names) != theta.shape[1]:
        return theta
    columns = [theta.iloc[:, j] for j in range(len(names))]
    for j, (name, own) in enumerate(zip(map(str, names), parse_supports(support, list(map(str, names))), strict=True)):
        if own.labels:
            columns[j] = encode_labels(list(columns[j]), own, f"{origin}, column {name}", range(len(theta)))
        elif isinstance(first := next(iter(columns[j]), 0), str) and not is_number(first):
            raise undeclared_labels(f"{origin}, column {name}", name, list(columns[j]))
    return np.column_stack([as_floats(column, "theta") for column in columns])


def concatenate(parts: Sequence[Simulations]) -> Simulations:
    """Join simulations of one task."""
    x = concatenate_observations([part.x for part in parts], "the rounds' x has")
    return dataclasses.replace(parts[-1], theta=np.concatenate([part.theta for part in parts]), x=x)


def _checked_names(names: Sequence[str], count: int, what: str) -> tuple[str, ...]:
    """Return the names as a tuple. There must be none, or `count` different ones."""
    if len(names) and (isinstance(names, str) or len(names) != count or len(set(names)) != count):
        raise UserError(f"{count} {what} need {count} different names, got {list(names)}")
    return tuple(map(str, names))


def _complete_rows(x: Rows, values: NDArray[Any], origin: str) -> Rows:
    """Return the rows with a full mask, and with zeros wherever it hides a row."""
    try:
        if values.ndim != 3:
            raise ValueError
        mask = np.broadcast_to(np.asarray(True if x.mask is None else x.mask, bool), values.shape[:2])
        times = None if x.times is None else np.where(mask, np.broadcast_to(x.times, mask.shape), 0.0)
    except (ValueError, TypeError):
        shapes = ", ".join(str(np.shape(part)) for part in x if part is not None)
        raise UserError(f"{origin}: expected values [N, n, p] with mask and times [N, n], got {shapes}") from None
    return Rows(np.where(mask[..., None], values, 0), mask, times)


def _check_supports(data: Simulations, origin: str, numbers: NDArray[Any]) -> None:
    for column, name, support in zip(data.theta.T, data.names, data.supports, strict=True):
        # A bound such as 0.1 may have been rounded to float32 along with the data.
        with np.errstate(over="ignore"):
            low = min(support.low, float(np.float32(support.low)))
            high = max(support.high, float(np.float32(support.high)))
        outside = (column < low) | (column > high) | (support.discrete & (column != np.floor(column)))
        if outside.any():
            row = int(outside.argmax())
            where = f"{origin}, row {numbers[row]}, column {name}"
            raise UserError(f"{where}: {column[row]:.9g} is outside the support {support}")
