"""Bilinear sampling of a feature map, on every device and also under `run.deterministic`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_at(features: Tensor, places: Tensor) -> Tensor:
    """Return `features` [B, C, H, W] at `places` [B, h, w, 2], which are x and y from -1 to 1, as [B, C, h, w]."""
    # grid_sample has no deterministic gradient on CUDA, and on MPS it depends on torch's version what it can do.
    if features.is_cpu or not (features.is_mps or torch.are_deterministic_algorithms_enabled()):
        return F.grid_sample(features, places, padding_mode="border", align_corners=False)
    return _gather_corners(features.float(), places.float())


def _gather_corners(features: Tensor, places: Tensor) -> Tensor:
    channels, height, width = features.shape[1:]

    def neighbours(place: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        """Return the index and the weight of the pixels on both sides, each [B, 1, h·w]."""
        position = (((place.flatten(1)[:, None] + 1) * size - 1) / 2).clamp(0, size - 1)
        low = position.long()
        return [(low, 1 - (position - low)), ((low + 1).clamp(max=size - 1), position - low)]

    corners = [
        features.flatten(2).gather(2, (row * width + column).expand(-1, channels, -1)) * (row_weight * column_weight)
        for row, row_weight in neighbours(places[..., 1], height)
        for column, column_weight in neighbours(places[..., 0], width)
    ]
    return torch.stack(corners).sum(0).view(-1, channels, *places.shape[1:3])
