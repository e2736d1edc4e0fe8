"""Entropies of counts, of logits, and of each token position given the positions before it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainkeel.vision.formats import plain_array

Indices = NDArray[np.intp]
MAX_BLOCK = 32  # The most columns that `conditional_entropy` copies at a time.
TILE = 256  # The number of rows that it copies at a time.


def nats_per_unit(log_base: float) -> float:
    """Return the number by which nats are divided to give the units of `log_base`."""
    if not log_base > 0 or log_base == 1:
        raise ValueError(f"log_base must be positive and not 1, got {log_base}")
    return math.log(log_base)


def entropy_from_counts(counts: Iterable[float], log_base: float = 2.0) -> float:
    """Compute the entropy of a histogram.

    Args:
        counts: How often each value occurred.
        log_base: The base of the logarithm. 2 gives bits.

    Returns:
        The entropy of `counts / sum(counts)`, or NaN if nothing was counted.

    Raises:
        ValueError: If a count is negative, or the base is 1 or not positive.
    """
    unit = nats_per_unit(log_base)
    values = [float(count) for count in counts]
    if any(count < 0 for count in values):
        raise ValueError(f"counts cannot be negative, got {min(values)}")
    total = math.fsum(values)
    return math.fsum(c * math.log(total / c) for c in values if c) / total / unit if total else math.nan


def compute_posterior_entropy_from_logits(logits: Tensor, log_base: float = 2.0) -> Tensor:
    """Compute the entropy of a softmax.

    Args:
        logits: Logits [..., K], which may be −inf.
        log_base: The base of the logarithm. 2 gives bits.

    Returns:
        The entropies, float32 [...].
    """
    log_p = logits.float().log_softmax(-1)
    # 0·log 0 counts as 0. Masking the logarithm instead of the product keeps the gradient finite too.
    return -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1) / nats_per_unit(log_base)


def compute_aggregated_entropy_from_counts(count_matrix: Tensor, log_base: float = 2.0) -> Tensor:
    """Compute the entropy of each row of a table of counts.

    Args:
        count_matrix: Counts or weights, [L, K].
        log_base: The base of the logarithm. 2 gives bits.

    Returns:
        The entropies, float32 [L]. A row of zeros has the entropy 0.
    """
    counts = count_matrix.float()
    totals = counts.sum(-1, keepdim=True)
    nats: Tensor = torch.special.entr(counts / totals.masked_fill(totals == 0, 1)).sum(-1)
    return nats / nats_per_unit(log_base)


def conditional_entropy(tokens: Tensor | ArrayLike, log_base: float = 2.0) -> tuple[list[float], list[int]]:
    """Estimate the entropy of each token position d given the tokens before it, H(X_d | X_<d).

    These are plug-in estimates. They sum to the entropy of whole rows, which is at most log n. Once every row has a
    prefix of its own, they are 0, however random the tokens are.

    Args:
        tokens: Integer rows, [n, L].
        log_base: The base of the logarithm. 2 gives bits.

    Returns:
        Two lists of length L: the entropies, and the number of distinct prefixes before each position.

    Raises:
        ValueError: If the tokens are not a table, or the base is 1 or not positive.

    Example:
        >>> entropies, prefixes = conditional_entropy([[0, 5], [0, 6]])
        >>> [round(bits, 6) for bits in entropies], prefixes
        ([0.0, 1.0], [1, 1])
    """
    unit = nats_per_unit(log_base)
    table = plain_array(tokens, "the tokens")
    if table.ndim != 2:
        raise ValueError(f"expected tokens [n, L], got the shape {list(table.shape)}")
    n, length = table.shape
    if n == 0:
        return [math.nan] * length, [int(d == 0) for d in range(length)]

    # Rows with the same prefix form a group, which is identified by one of its rows, the leader.
    rows, leaders = np.arange(n), np.zeros(n, np.intp)
    entropies, prefixes = [0.0] * length, np.ones(length + 1, np.int64)
    start = 0
    while start < length and len(rows):
        # Blocks start narrow, because with varied tokens few rows still share a prefix after some positions.
        block = _transposed(table[:, start : start + min(start + 1, MAX_BLOCK)], rows)
        sizes = np.bincount(leaders, minlength=len(rows))
        for d, ids in enumerate(block, start):
            nats, new_groups = _split(ids, leaders, sizes)
            entropies[d] = nats / n / unit
            prefixes[d + 1 :] += new_groups
        shared = sizes[leaders] > 1  # A row that is alone in its group adds no more entropy.
        new_index = shared.cumsum() - 1
        rows, leaders = rows[shared], new_index[leaders[shared]]
        start += len(block)
    return entropies, prefixes[:length].tolist()


def _transposed(table: NDArray[Any], rows: Indices) -> NDArray[Any]:
    """Return `table[rows].T`, contiguous. Copying in tiles that fit the cache is several times faster."""
    columns = np.empty((table.shape[1], len(rows)), table.dtype)
    for start in range(0, len(rows), TILE):
        columns[:, start : start + TILE] = table[rows[start : start + TILE]].T
    return columns


def _split(ids: NDArray[Any], leaders: Indices, sizes: Indices) -> tuple[float, int]:
    """Split the groups by their rows' next ids, and update `leaders` and `sizes` in place.

    Only the rows that differ from their leader are sorted, so duplicate rows and nearly constant tokens cost little.

    Returns:
        The sum over the old groups of size times entropy, in nats, and the number of new groups.
    """
    moved = np.flatnonzero(ids != ids.take(leaders))
    if not len(moved):
        return 0.0, 0
    codes, ranks = np.unique(ids[moved], return_inverse=True)  # Unlike raw ids, ranks cannot overflow the key.
    row_keys = leaders[moved] * len(codes) + ranks  # Each pair of an old group and an id is a new group.
    keys, member, group, counts = np.unique(row_keys, return_index=True, return_inverse=True, return_counts=True)
    parents, starts = np.unique(keys // len(codes), return_index=True)
    before = sizes[parents]
    sizes[parents] -= np.add.reduceat(counts, starts)
    sizes[moved[member]] = counts
    leaders[moved] = moved[member][group]
    return _sum_xlogx(before) - _sum_xlogx(sizes[parents]) - _sum_xlogx(counts), len(keys)


def _sum_xlogx(counts: Indices) -> float:
    return float((counts * np.log(counts)).sum())
