"""Observations that consist of several rows: a set of trials, or a time series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Up to n rows of p numbers per observation. A plain array [..., n, p] stands for `Rows(array)`."""

    values: Any  # [..., n, p]. What the mask hides may be anything, NaN included.
    mask: Any = None  # [..., n], true for the rows that count; by default all.
    times: Any = None  # [..., n], for a sequence at irregular times; rows are put in their order.


def stack_rows(observations: Sequence[Any]) -> Rows:
    """Pad observations [n_i, p] (arrays or `Rows`) of different lengths to one `Rows` [len(observations), n, p]."""
    return concatenate_rows(
        [Rows(*(None if a is None else np.asarray(a)[None] for a in _rows(x))) for x in observations]
    )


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


def _rows(x: Any) -> Rows:
    return x if isinstance(x, Rows) else Rows(x)


def _pad(array: Any, n: int) -> Any:
    missing = n - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing), *[(0, 0)] * (array.ndim - 2)]) if missing else array


def take(x: Any, index: Any) -> Any:
    """Index the leading axis of an array or of `Rows`."""
    return Rows(*(None if part is None else part[index] for part in x)) if isinstance(x, Rows) else x[index]


def values_of(x: Any) -> Any:
    return x.values if isinstance(x, Rows) else x
