"""Names that are kept only for code written against the original's helper file."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lsgm_utils.original.helpers.processes import average_gradients
from lsgm_utils.probability.tensors import soft_clamp


class AvgrageMeter:
    """A weighted mean of numbers or tensors."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.avg: Any = 0
        self.sum: Any = 0
        self.cnt: Any = 0

    def update(self, val: Any, n: Any = 1) -> None:
        self.sum, self.cnt = self.sum + val * n, self.cnt + n
        self.avg = self.sum / self.cnt if self.cnt else 0


class ExpMovingAvgrageMeter:
    """A moving average from 0, where `momentum` is the weight of the newest value."""

    def __init__(self, momentum: float = 0.9) -> None:
        self.momentum = momentum
        self.reset()

    def reset(self) -> None:
        self.avg: Any = 0

    def update(self, val: Any) -> None:
        self.avg = (1 - self.momentum) * self.avg + self.momentum * val


class DummyDDP(nn.Module):
    """Holds a model as `.module`, as DistributedDataParallel does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def soft_clamp5(x: Tensor) -> Tensor:
    return soft_clamp(x, 5)


class SoftClamp5(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return soft_clamp5(x)


def sample_gaussian_like(y: Tensor) -> Tensor:
    return torch.randn_like(y)


def view4D(t: Tensor, size: Sequence[int], inplace: bool = True) -> Tensor:
    """[B] expanded to `size`. `t` keeps its shape, whatever `inplace` says."""
    if t.ndim != 1 or not size or len(t) not in (1, size[0]):
        raise ValueError(f"cannot expand {list(t.shape)} to {list(size)}")
    return t.reshape(-1, *[1] * (len(size) - 1)).expand(*size)


def count_parameters_in_M(model: nn.Module) -> float:
    """In millions, without those that have "auxiliary" in their name."""
    return sum(p.numel() for name, p in model.named_parameters() if "auxiliary" not in name) / 1e6


def get_cout(cin: int, stride: int) -> int:
    """The width after a cell: doubled where it halves the image (stride 2), halved where it doubles it (−1)."""
    if stride not in (1, 2, -1):
        raise ValueError(f"stride must be 1, 2 or -1, got {stride}")
    return cin // 2 if stride == -1 else cin * stride


def average_gradients_naive(params: Iterable[Tensor], is_distributed: bool) -> None:
    average_gradients(params, is_distributed)
