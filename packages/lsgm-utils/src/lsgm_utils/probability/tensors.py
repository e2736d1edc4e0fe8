"""Operations on batches [B, ...] of any rank."""

import math

import torch
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)


def sum_rows(x: Tensor) -> Tensor:
    """The sum over all but the batch axis, [B]."""
    if x.ndim < 2:
        raise ValueError(f"expected a batch [B, ...] with at least 2 axes, got the shape {list(x.shape)}")
    return x.flatten(1).sum(1)


def per_channel(x: Tensor) -> Tensor:
    """The sum over space and the mean over the batch of [B, C, ...], [C]."""
    return x.reshape(*x.shape[:2], -1).sum(2).mean(0)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each example, [B], shaped to multiply `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def full_precision(x: Tensor) -> Tensor:
    """A network's output under autocast as float32; float64 stays."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normal_log_p(x: Tensor) -> Tensor:
    """The log-density of N(0, 1), per element."""
    return -0.5 * (x.square() + LOG_2PI)


def soft_clamp(x: Tensor, a: Tensor | float) -> Tensor:
    """a·tanh(x/a): x near 0, and never beyond ±a."""
    return a * torch.tanh(x / a)


def sample_rademacher_like(y: Tensor) -> Tensor:
    """±1 with equal chance, in y's shape and dtype."""
    return torch.randint_like(y, 2) * 2 - 1
