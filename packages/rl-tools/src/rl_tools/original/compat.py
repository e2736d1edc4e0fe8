"""The original's names for things that torch does in a line or two."""

import os
import random
import time
from typing import Self

import numpy as np
import torch
from torch import Tensor


def to_f32(x: Tensor) -> Tensor:
    """Cast a tensor to float32.

    Args:
        x: Any tensor.

    Returns:
        The tensor as float32.
    """
    return x.float()


def to_i32(x: Tensor) -> Tensor:
    """Cast a tensor to int32.

    Args:
        x: Any tensor.

    Returns:
        The tensor as int32, rounded towards zero.
    """
    return x.int()


def set_seed_everywhere(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, on every device.

    Args:
        seed: A number from 0 to 2**32 − 1.

    Raises:
        ValueError: If the seed is out of range. No generator is seeded then.
    """
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be from 0 to 2**32 - 1, got {seed}")
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)


def enable_deterministic_run() -> None:
    """Make torch choose repeatable kernels. cuBLAS reads its setting once, so call this before using a GPU."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)


class CudaBenchmark:
    """Times a `with` block on any device, and prints the result.

    Args:
        comment: The text to print before the seconds.

    Attributes:
        seconds: The time that the last block took.
    """

    def __init__(self, comment: str) -> None:
        self._comment = comment
        self._start = self.seconds = 0.0

    def __enter__(self) -> Self:
        self._start = _time_when_idle()
        return self

    def __exit__(self, *error: object) -> None:
        self.seconds = _time_when_idle() - self._start
        print(self._comment, self.seconds)


def _time_when_idle() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
