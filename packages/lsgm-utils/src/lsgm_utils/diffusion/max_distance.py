"""The largest distance between latents, which sets the final variance of the VE SDE (Song and Ermon, 2020)."""

import torch
from torch import Tensor

BLOCK = 1024


def largest_squared_distance(latents: Tensor) -> float:
    """Return the largest squared distance among latents [N, ...]. Blocks keep the memory from growing with N²."""
    rows = latents.flatten(1).float()
    blocks = (rows - rows.mean(0)).split(BLOCK)  # Distances come from dot products, which lose digits far from 0.
    largest = [torch.cdist(a, b).max() for index, a in enumerate(blocks) for b in blocks[index:]]
    return float(torch.stack(largest).max()) ** 2
