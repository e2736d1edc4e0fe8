"""Meters and other small utilities, which exist only for code that was written against the original's helpers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lsgm_utils.probability.tensors import soft_clamp


class AvgrageMeter:
    """A running weighted mean, in `avg`, of numbers or tensors. The spelling is the original's."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.avg: Any = 0
        self.sum: Any = 0
        self.cnt: Any = 0

    def update(self, val: Any, n: Any = 1) -> None:
        """Add a value to the mean.

        Args:
            val: The value.
            n: Its weight, such as the size of its batch.
        """
        self.sum, self.cnt = self.sum + val * n, self.cnt + n
        self.avg = self.sum / self.cnt if self.cnt else 0


class ExpMovingAvgrageMeter:
    """An exponential moving average, in `avg`, that starts from 0.

    Args:
        momentum: The weight of the newest value.
    """

    def __init__(self, momentum: float = 0.9) -> None:
        self.momentum = momentum
        self.reset()

    def reset(self) -> None:
        """Set the average back to 0."""
        self.avg: Any = 0

    def update(self, val: Any) -> None:
        """Add a value to the average.

        Args:
            val: A number or a tensor.
        """
        self.avg = (1 - self.momentum) * self.avg + self.momentum * val


class DummyDDP(nn.Module):
    """Holds a model as `.module`, as DistributedDataParallel does, but distributes nothing.

    Args:
        model: The model.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model.

        Args:
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            What the model returns.
        """
        return self.module(*args, **kwargs)


def soft_clamp5(x: Tensor) -> Tensor:
    """Limit values smoothly to the range from −5 to 5.

    Args:
        x: The values.

    Returns:
        5·tanh(x / 5).
    """
    return soft_clamp(x, 5)


class SoftClamp5(nn.Module):
    """`soft_clamp5` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        """Limit values smoothly to the range from −5 to 5.

        Args:
            x: The values.

        Returns:
            5·tanh(x / 5).
        """
        return soft_clamp5(x)


def sample_gaussian_like(y: Tensor) -> Tensor:
    """Draw noise from N(0, 1).

    Args:
        y: A tensor whose shape, dtype and device the noise takes.

    Returns:
        The noise.
    """
    return torch.randn_like(y)


def view4D(t: Tensor, size: Sequence[int], inplace: bool = True) -> Tensor:
    """Expand one value for each example to the shape of a batch.

    Args:
        t: The values, [B] or [1].
        size: The shape to expand to, [B, ...].
        inplace: Has no effect. `t` always keeps its shape.

    Returns:
        A view of `t` with the shape `size`.

    Raises:
        ValueError: If `t` does not fit `size`.
    """
    if t.ndim != 1 or not size or len(t) not in (1, size[0]):
        raise ValueError(f"cannot expand {list(t.shape)} to {list(size)}")
    return t.reshape(-1, *[1] * (len(size) - 1)).expand(*size)


def count_parameters_in_M(model: nn.Module) -> float:
    """Count a model's parameters, except those that have "auxiliary" in their name.

    Args:
        model: The model.

    Returns:
        The count in millions.
    """
    return sum(p.numel() for name, p in model.named_parameters() if "auxiliary" not in name) / 1e6


def get_cout(cin: int, stride: int) -> int:
    """Compute the number of channels after a cell.

    Args:
        cin: The number of channels before it.
        stride: 1, or 2 for a cell that halves the image's side, or −1 for one that doubles it.

    Returns:
        `cin`, doubled for the stride 2 and halved for −1.

    Raises:
        ValueError: If the stride is any other.
    """
    if stride not in (1, 2, -1):
        raise ValueError(f"stride must be 1, 2 or -1, got {stride}")
    return cin // 2 if stride == -1 else cin * stride
