"""Observations that consist of several rows: a set of trials, or a time series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdn_jax.data.floats import as_array, as_flags, as_floats, masked_floats
from trainkeel.errors import UserError


class Rows(NamedTuple):
    """Up to n rows of p numbers per observation. A plain array [..., n, p] stands for `Rows(array)`."""

    values: Any  # [..., n, p]. What the mask hides may be anything, NaN included.
    mask: Any = None  # [..., n], true for the rows that count; by default all.
    times: Any = None  # [..., n], for a sequence at irregular times; rows are put in their order.


def plain_rows(x: Any, name: str = "x") -> Rows:
    """Return an array [..., n, p] or `Rows` as `Rows` of plain arrays, in float64.

    A row that a NumPy masked array hides as a whole does not count. Any other hidden entry becomes NaN.
    """
    values, mask, times = x if isinstance(x, Rows) else Rows(x)
    values = masked_floats(values, name)
    mask = None if mask is None else as_flags(mask, f"the mask of {name}")
    if values.ndim > 1 and np.ma.is_masked(values) and (hidden := np.ma.getmaskarray(values).all(-1)).any():
        try:
            mask = ~hidden if mask is None else mask & ~hidden
        except ValueError:
            raise UserError(f"the mask of {name} must have shape {hidden.shape}: one entry per row") from None
    return Rows(np.ma.filled(values, np.nan), mask, None if times is None else as_floats(times, f"the times of {name}"))


def stack_rows(observations: Sequence[Any]) -> Rows:
    """Pad observations [n_i, p] (arrays or `Rows`) of different lengths to one `Rows` [len(observations), n, p]."""
    return concatenate_rows([take(_arrays(x), None) for x in observations])


def concatenate_rows(batches: Sequence[Rows]) -> Rows:
    """Join batches [B_i, n_i, p], padding them to the longest."""
    n = max(batch.values.shape[1] for batch in batches)

    def join(arrays: list[Any]) -> Any:
        return np.concatenate([_pad(np.asarray(array), n) for array in arrays])

    mask = join([np.ones(b.values.shape[:2], bool) if b.mask is None else b.mask.astype(bool) for b in batches])
    if all(batch.times is None for batch in batches):
        return Rows(join([batch.values for batch in batches]), mask)
    times = [np.full(b.values.shape[:2], np.nan) if b.times is None else b.times for b in batches]
    return Rows(join([batch.values for batch in batches]), mask, join(times))


def _arrays(x: Any) -> Rows:
    """As `plain_rows`, but values that hide nothing keep their type."""
    rows, given = plain_rows(x), as_array(values_of(x))
    return rows if np.ma.is_masked(given) else rows._replace(values=given)


def _pad(array: Any, n: int) -> Any:
    missing = n - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing), *[(0, 0)] * (array.ndim - 2)]) if missing else array


def take(x: Any, index: Any) -> Any:
    """Index the leading axis of an array or of `Rows`."""
    return Rows(*(None if part is None else part[index] for part in x)) if isinstance(x, Rows) else x[index]


def values_of(x: Any) -> Any:
    return x.values if isinstance(x, Rows) else x
