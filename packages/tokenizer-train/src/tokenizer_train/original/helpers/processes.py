"""This process among the others of a job."""

import os
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from trainkeel.ranks import Ranks

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_rank() -> int:
    """The global rank; before the group exists, or in a spawned worker, the launcher's word for it."""
    return dist.get_rank() if in_group() else int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)


def print0(*args: Any, **kwargs: Any) -> None:
    """`print`, on rank 0 only."""
    if current_rank() == 0:
        print(*args, **kwargs)


class AcceleratorRanks(Ranks):
    """The processes of a user's accelerator."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self.rank, self.size = accelerator.process_index, accelerator.num_processes

    def gather(self, value: T) -> list[T]:
        from accelerate.utils import gather_object

        return [value] if self.size == 1 else list(gather_object([value]))
