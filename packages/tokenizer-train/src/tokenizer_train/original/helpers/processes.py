"""This process's place among the ranks of a job."""

import os
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object

from trainkeel.ranks import Ranks

T = TypeVar("T")


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_rank() -> int:
    """Return the global rank. Without a process group, as in a spawned worker, the launcher's variables give it."""
    return dist.get_rank() if in_group() else int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)


def print0(*args: Any, **kwargs: Any) -> None:
    """Call `print` on rank 0 only.

    Args:
        *args: The values to print.
        **kwargs: The options of `print`.
    """
    if current_rank() == 0:
        print(*args, **kwargs)


class AcceleratorRanks(Ranks):
    """The ranks of a user's accelerator, behind the core's interface."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.rank, self.size = accelerator.process_index, accelerator.num_processes

    def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else list(gather_object([value]))
