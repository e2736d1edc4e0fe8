"""The diffusion time t, [B], as features [B, embedding_dim]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PositionalEmbedding(nn.Module):
    """Sines and cosines of scale·t at frequencies from 1 down to 1/10,000. An odd width ends in a zero."""

    def __init__(self, embedding_dim: int, scale: float) -> None:
        super().__init__()
        if embedding_dim < 2:
            raise ValueError(f"embedding_dim must be at least 2, got {embedding_dim}")
        self.embedding_dim, self.scale = embedding_dim, scale

    def forward(self, t: Tensor) -> Tensor:
        half = self.embedding_dim // 2
        steps = torch.arange(half, dtype=torch.promote_types(t.dtype, torch.float32), device=t.device)
        features = _waves(self.scale * t[:, None] * torch.exp(-math.log(10_000) / max(half - 1, 1) * steps))
        return F.pad(features, (0, 1)) if self.embedding_dim % 2 else features


class RandomFourierEmbedding(nn.Module):
    """Sines and cosines of 2π·t·w for frozen frequencies w ~ N(0, scale²) (Tancik et al., 2020)."""

    def __init__(self, embedding_dim: int, scale: float) -> None:
        super().__init__()
        if embedding_dim < 2:
            raise ValueError(f"embedding_dim must be at least 2, got {embedding_dim}")
        self.w = nn.Parameter(torch.randn(1, embedding_dim // 2) * scale, requires_grad=False)

    def forward(self, t: Tensor) -> Tensor:
        return _waves(2 * math.pi * t[:, None] * self.w)


def _waves(angles: Tensor) -> Tensor:
    if angles.ndim != 2:
        raise ValueError("expected the times as [B]")
    return torch.cat([angles.sin(), angles.cos()], 1)


def init_temb_fun(embedding_type: str, embedding_scale: float, embedding_dim: int) -> nn.Module:
    if embedding_type not in ("positional", "fourier"):
        raise NotImplementedError(f"unknown embedding {embedding_type!r}; known: positional, fourier")
    kind = PositionalEmbedding if embedding_type == "positional" else RandomFourierEmbedding
    return kind(embedding_dim, embedding_scale)
