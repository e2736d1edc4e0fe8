"""Observations that consist of several rows: a set of trials, or a time series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdn_jax.data.floats import as_array, as_flags, as_floats, masked_floats
from trainkeel.errors import UserError


class Rows(NamedTuple):
    """Observations of up to n rows with p numbers each. A plain array [..., n, p] stands for `Rows(array)`.

    Args:
        values: The rows, [..., n, p]. A masked row may hold anything, NaN included.
        mask: True for the rows that count, [..., n]. By default all do.
        times: The time of each row of a sequence, [..., n]. The model sorts the rows by it.
    """

    values: Any
    mask: Any = None
    times: Any = None


def as_rows(x: Any) -> Rows:
    return x if isinstance(x, Rows) else Rows(x)


def plain_rows(x: Any, name: str = "x") -> Rows:
    """Return an array [..., n, p] or `Rows` as `Rows` of plain arrays, in float64.

    A row that a NumPy masked array hides as a whole does not count. Any other hidden entry becomes NaN.
    """
    values, mask, times = as_rows(x)
    values = masked_floats(values, name)
    mask = None if mask is None else as_flags(mask, f"the mask of {name}")
    if values.ndim > 1 and np.ma.is_masked(values) and (hidden := np.ma.getmaskarray(values).all(-1)).any():
        try:
            mask = ~hidden if mask is None else mask & ~hidden
        except ValueError:
            raise UserError(f"the mask of {name} must have shape {hidden.shape}: one entry per row") from None
    return Rows(np.ma.filled(values, np.nan), mask, None if times is None else as_floats(times, f"the times of {name}"))


def stack_rows(observations: Sequence[Any]) -> Rows:
    """Pad observations of different lengths into one batch.

    Args:
        observations: Arrays or `Rows`, each [n_i, p].

    Returns:
        `Rows` with values [len(observations), max(n_i), p], and a mask that hides the padding.

    Example:
        >>> stack_rows([np.ones((1, 3)), np.ones((2, 3))]).mask.tolist()
        [[True, False], [True, True]]
    """
    return concatenate_rows([take(_typed_rows(x), None) for x in observations])


def concatenate_rows(batches: Sequence[Rows]) -> Rows:
    """Join batches [B_i, n_i, p], padding them to the longest."""
    n = max(batch.values.shape[1] for batch in batches)

    def join(arrays: list[Any]) -> Any:
        return np.concatenate([np.pad(a, [(0, 0), (0, n - a.shape[1])] + [(0, 0)] * (a.ndim - 2)) for a in arrays])

    masks = [np.ones(b.values.shape[:2], bool) if b.mask is None else b.mask.astype(bool) for b in batches]
    times = [np.full(b.values.shape[:2], np.nan) if b.times is None else b.times for b in batches]
    timed = any(batch.times is not None for batch in batches)
    return Rows(join([batch.values for batch in batches]), join(masks), join(times) if timed else None)


def _typed_rows(x: Any) -> Rows:
    """Return `plain_rows(x)`, but let values without masked entries keep their dtype."""
    rows, given = plain_rows(x), as_array(values_of(x))
    return rows if np.ma.is_masked(given) else rows._replace(values=given)


def take(x: Any, index: Any) -> Any:
    """Index the leading axis of an array or of `Rows`."""
    return Rows(*(None if part is None else part[index] for part in x)) if isinstance(x, Rows) else x[index]


def values_of(x: Any) -> Any:
    return as_rows(x).values


def unwrap_full_rows(x: Any) -> Any:
    """Return the plain array of `Rows` that hide nothing, for a model of a fixed shape. Anything else stays."""
    return x.values if isinstance(x, Rows) and x.mask.all() else x
