"""Entropies of tokens: of counts, of logits, and of each position given the ones before it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainkeel.vision.formats import plain_array

Indices = NDArray[np.intp]
MAX_BLOCK, TILE = 32, 256  # The columns and rows that `conditional_entropy` copies at a time.


def nats_per_unit(log_base: float) -> float:
    """What to divide nats by, to get the units of `log_base`."""
    if not log_base > 0 or log_base == 1:
        raise ValueError(f"log_base must be positive and not 1, got {log_base}")
    return math.log(log_base)


def entropy_from_counts(counts: Iterable[float], log_base: float = 2.0) -> float:
    """The entropy of the frequencies `counts / sum(counts)`; NaN if nothing was counted."""
    unit, values = nats_per_unit(log_base), [float(count) for count in counts]
    if any(count < 0 for count in values):
        raise ValueError(f"counts cannot be negative, got {min(values)}")
    total = math.fsum(values)
    return math.fsum(c * math.log(total / c) for c in values if c) / total / unit if total else math.nan


def compute_posterior_entropy_from_logits(logits: Tensor, log_base: float = 2.0) -> Tensor:
    """The entropy of the softmax of logits [..., K], as float32 [...]. Logits may be −inf."""
    log_p = logits.float().log_softmax(-1)
    # 0·log 0 is 0; masking the logarithm, not the product, keeps the gradient finite too.
    return -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1) / nats_per_unit(log_base)


def compute_aggregated_entropy_from_counts(count_matrix: Tensor, log_base: float = 2.0) -> Tensor:
    """The entropy of each row of counts or weights [L, K], as float32 [L]. An empty row has 0."""
    counts = count_matrix.float()
    totals = counts.sum(-1, keepdim=True)
    nats: Tensor = torch.special.entr(counts / totals.masked_fill(totals == 0, 1)).sum(-1)
    return nats / nats_per_unit(log_base)


def conditional_entropy(tokens: Tensor | ArrayLike, log_base: float = 2.0) -> tuple[list[float], list[int]]:
    """For each position d of the rows [n, L]: H(X_d | X_<d), and the number of distinct prefixes X_<d.

    These are plug-in estimates, which sum to the entropy of whole rows and so to at most log n. Once every row has
    a prefix of its own they are 0, however random the tokens are.
    """
    unit = nats_per_unit(log_base)
    table = plain_array(tokens, "the tokens")
    if table.ndim != 2:
        raise ValueError(f"expected tokens [n, L], got the shape {list(table.shape)}")
    n, length = table.shape
    if n == 0:
        return [math.nan] * length, [int(d == 0) for d in range(length)]

    # Rows with the same prefix form a group, which is named by one of them, its leader.
    rows, leaders = np.arange(n), np.zeros(n, np.intp)
    entropies, prefixes = [0.0] * length, np.ones(length + 1, np.int64)
    start = 0
    while start < length and len(rows):
        # Blocks start narrow, since with varied tokens hardly any row is left after the first few positions.
        block = _transposed(table[:, start : start + min(start + 1, MAX_BLOCK)], rows)
        sizes = np.bincount(leaders, minlength=len(rows))
        for d, ids in enumerate(block, start):
            nats, new_groups = _split(ids, leaders, sizes)
            entropies[d] = nats / n / unit
            prefixes[d + 1 :] += new_groups
        shared = sizes[leaders] > 1  # A lone row adds nothing from here on.
        rows, leaders = rows[shared], (shared.cumsum() - 1)[leaders[shared]]
        start += len(block)
    return entropies, prefixes[:length].tolist()


def _transposed(table: NDArray[Any], rows: Indices) -> NDArray[Any]:
    """`table[rows].T`, contiguous; copied in tiles that fit the cache, which is several times quicker."""
    columns = np.empty((table.shape[1], len(rows)), table.dtype)
    for start in range(0, len(rows), TILE):
        columns[:, start : start + TILE] = table[rows[start : start + TILE]].T
    return columns


def _split(ids: NDArray[Any], leaders: Indices, sizes: Indices) -> tuple[float, int]:
    """Split the groups by their rows' next ids, in place. Returns Σ size·entropy in nats, and how many groups are new.

    Only the rows that differ from their leader are sorted, which keeps twins and near-constant tokens cheap.
    """
    moved = np.flatnonzero(ids != ids.take(leaders))
    if not len(moved):
        return 0.0, 0
    codes, ranks = np.unique(ids[moved], return_inverse=True)  # Ranks, so that the key cannot overflow.
    keys, member, group, counts = np.unique(leaders[moved] * len(codes) + ranks, True, True, True)
    parents, starts = np.unique(keys // len(codes), return_index=True)
    before = sizes[parents]
    sizes[parents] -= np.add.reduceat(counts, starts)
    sizes[moved[member]] = counts
    leaders[moved] = moved[member][group]
    return _sum_xlogx(before) - _sum_xlogx(sizes[parents]) - _sum_xlogx(counts), len(keys)


def _sum_xlogx(counts: Indices) -> float:
    return float((counts * np.log(counts)).sum())
