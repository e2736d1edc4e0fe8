"""Rotary position embeddings over three axes."""

import torch
from torch import Tensor


def split_head(head_dim: int, shares: tuple[int, int, int]) -> tuple[int, int, int]:
    """Three even run lengths in about the given proportions; the largest share takes the remainder."""
    runs = [head_dim * share // sum(shares) // 2 * 2 for share in shares]
    runs[shares.index(max(shares))] += head_dim - sum(runs)
    return runs[0], runs[1], runs[2]


def grid_positions(rows: int, columns: int) -> Tensor:
    """(row, column, 0) in raster order, [rows·columns, 3]."""
    index = torch.arange(rows * columns)
    return torch.stack([index // columns, index % columns, torch.zeros_like(index)], -1)


def line_positions(length: int, axis: int) -> Tensor:
    """The index on one axis and 0 on the others, [length, 3]."""
    positions = torch.zeros(length, 3, dtype=torch.long)
    positions[:, axis] = torch.arange(length)
    return positions


def rotations(positions: Tensor, axes: tuple[int, int, int], theta: float) -> Tensor:
    """Cosine and sine for each pair of a head, [L, head_dim/2, 2], from positions [L, 3]."""
    angles = torch.cat([positions[:, i, None] * theta ** (-torch.arange(0, n, 2) / n) for i, n in enumerate(axes)], -1)
    return torch.stack([angles.cos(), angles.sin()], -1)
