"""Small operations on batches [B, ...] with any number of axes."""

import math

import torch
from torch import Tensor

Shape = tuple[int, ...]
LOG_2PI = math.log(2 * math.pi)


def sum_rows(x: Tensor) -> Tensor:
    """Sum over all axes but the batch axis, giving [B]."""
    if x.ndim < 2:
        raise ValueError(f"expected a batch [B, ...] with at least 2 axes, got the shape {list(x.shape)}")
    return x.flatten(1).sum(1)


def per_channel(x: Tensor) -> Tensor:
    """Sum [B, C, ...] over space and average it over the batch, giving [C]."""
    return x.reshape(*x.shape[:2], -1).sum(2).mean(0)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value for each example, [B], so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def format_shape(shape: Shape) -> str:
    """Write a shape for a message, as in 3×32×32."""
    return "×".join(map(str, shape))


def full_precision(x: Tensor) -> Tensor:
    """Cast a network's output under autocast to float32. A float64 tensor is left as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normal_log_p(x: Tensor) -> Tensor:
    """Return the log-density of each element under N(0, 1)."""
    return -0.5 * (x.square() + LOG_2PI)


def normal_noise(shape: Shape, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw N(0, 1) noise on the generator's device, so that a seed gives the same values wherever `like` is."""
    device = like.device if generator is None else generator.device
    return torch.randn(shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def soft_clamp(x: Tensor, a: Tensor | float) -> Tensor:
    """Limit values smoothly to the range from −a to a.

    Args:
        x: The values.
        a: The limit.

    Returns:
        a·tanh(x / a), which is close to x near 0.

    Example:
        >>> soft_clamp(torch.tensor([0.0, 100.0]), 5)
        tensor([0., 5.])
    """
    return a * torch.tanh(x / a)


def sample_rademacher_like(y: Tensor) -> Tensor:
    """Draw Rademacher noise, in which −1 and 1 are equally likely.

    Args:
        y: A tensor whose shape, dtype and device the noise takes.

    Returns:
        The noise.
    """
    return torch.randint_like(y, 2) * 2 - 1
