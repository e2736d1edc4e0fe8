"""Embeddings of the diffusion time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PositionalEmbedding(nn.Module):
    """Sines and cosines of scale·t, at frequencies from 1 down to 1/10,000.

    Args:
        embedding_dim: The number of features. If it is odd, the last feature is zero.
        scale: A factor on the time.

    Raises:
        ValueError: If `embedding_dim` is below 2.
    """

    def __init__(self, embedding_dim: int, scale: float) -> None:
        super().__init__()
        if embedding_dim < 2:
            raise ValueError(f"embedding_dim must be at least 2, got {embedding_dim}")
        self.embedding_dim, self.scale = embedding_dim, scale

    def forward(self, t: Tensor) -> Tensor:
        """Embed diffusion times.

        Args:
            t: The times, [B].

        Returns:
            The features, [B, embedding_dim].
        """
        half = self.embedding_dim // 2
        steps = torch.arange(half, dtype=torch.promote_types(t.dtype, torch.float32), device=t.device)
        frequencies = torch.exp(-math.log(10_000) / max(half - 1, 1) * steps)
        features = _waves(self.scale * t[:, None] * frequencies)
        return F.pad(features, (0, 1)) if self.embedding_dim % 2 else features


class RandomFourierEmbedding(nn.Module):
    """Sines and cosines of 2π·t·w, for frozen random frequencies w (Tancik et al., 2020).

    Args:
        embedding_dim: The number of features. An odd number is rounded down.
        scale: The standard deviation of the frequencies.

    Raises:
        ValueError: If `embedding_dim` is below 2.
    """

    def __init__(self, embedding_dim: int, scale: float) -> None:
        super().__init__()
        if embedding_dim < 2:
            raise ValueError(f"embedding_dim must be at least 2, got {embedding_dim}")
        self.w = nn.Parameter(torch.randn(1, embedding_dim // 2) * scale, requires_grad=False)

    def forward(self, t: Tensor) -> Tensor:
        """Embed diffusion times.

        Args:
            t: The times, [B].

        Returns:
            The features, [B, embedding_dim].
        """
        return _waves(2 * math.pi * t[:, None] * self.w)


def _waves(angles: Tensor) -> Tensor:
    if angles.ndim != 2:
        raise ValueError("expected the times as [B]")
    return torch.cat([angles.sin(), angles.cos()], 1)


def init_temb_fun(embedding_type: str, embedding_scale: float, embedding_dim: int) -> nn.Module:
    """Create a time embedding by name.

    Args:
        embedding_type: "positional" or "fourier".
        embedding_scale: A factor on the frequencies.
        embedding_dim: The number of features.

    Returns:
        A module from times [B] to features [B, embedding_dim].

    Raises:
        NotImplementedError: If the name is unknown.
    """
    if embedding_type not in ("positional", "fourier"):
        raise NotImplementedError(f"unknown embedding {embedding_type!r}; known: positional, fourier")
    kind = PositionalEmbedding if embedding_type == "positional" else RandomFourierEmbedding
    return kind(embedding_dim, embedding_scale)
