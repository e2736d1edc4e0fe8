"""Rotary position embeddings (RoPE) over three axes: row, column and index in a sequence."""

import torch
from torch import Tensor


def split_head(head_dim: int, shares: tuple[int, int, int]) -> tuple[int, int, int]:
    """Split a head into three even sizes of about the given proportions. The largest takes the remainder."""
    sizes = [head_dim * share // sum(shares) // 2 * 2 for share in shares]
    sizes[shares.index(max(shares))] += head_dim - sum(sizes)
    return sizes[0], sizes[1], sizes[2]


def grid_positions(rows: int, columns: int) -> Tensor:
    """Return (row, column, 0) for each patch, in raster order, [rows·columns, 3]."""
    index = torch.arange(rows * columns)
    return torch.stack([index // columns, index % columns, torch.zeros_like(index)], -1)


def line_positions(length: int, axis: int) -> Tensor:
    """Return positions that count up along one axis and are 0 on the others, [length, 3]."""
    positions = torch.zeros(length, 3, dtype=torch.long)
    positions[:, axis] = torch.arange(length)
    return positions


def rotations(positions: Tensor, axes: tuple[int, int, int], theta: float) -> Tensor:
    """Return the cosine and sine for each pair of a head's channels, [L, head_dim/2, 2], at positions [L, 3]."""
    frequencies = [theta ** (-torch.arange(0, size, 2) / size) for size in axes]
    angles = torch.cat([positions[:, axis, None] * frequencies[axis] for axis in range(3)], -1)
    return torch.stack([angles.cos(), angles.sin()], -1)
