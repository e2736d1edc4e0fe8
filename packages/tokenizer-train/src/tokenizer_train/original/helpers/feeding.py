"""What a loop is fed: batches without end, and balanced labels to sample from."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")


class InfiniteIterator(Iterator[T]):
    """Pass over `iterable` again and again. Nothing is cached, so a loader shuffles anew each time.

    Attributes:
        total_yielded: The items given so far.
        _pre_epoch_gen_state: The state that `dl_generator` had before the current pass, from which a resumed run
            can draw the same order. None without a generator.
    """

    def __init__(self, iterable: Iterable[T], dl_generator: torch.Generator | None = None) -> None:
        self.iterable, self.dl_generator = iterable, dl_generator
        self.total_yielded = 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._pre_epoch_gen_state = None if self.dl_generator is None else self.dl_generator.get_state()
        self._it = iter(self.iterable)

    def __next__(self) -> T:
        try:
            item = next(self._it)
        except StopIteration:
            item = self._first_of_next_pass()
        self.total_yielded += 1
        return item

    def _first_of_next_pass(self) -> T:
        self._begin_pass()
        try:
            return next(self._it)
        except StopIteration:
            raise ValueError("a whole pass gave no item: the iterable is empty, or can be read only once") from None


def generate_uniform_labels(
    *, num_samples: int, num_classes: int, accelerator: "Accelerator", exclude_uncond: bool = True
) -> Tensor:
    """This rank's run of the labels 0, 1, 2, ..., which wrap around; the last rank takes the remainder.

    Args:
        exclude_uncond: Leave out the last class, the null class.
    """
    classes = num_classes - bool(exclude_uncond)
    if classes < 1 or num_samples < 0:
        raise ValueError(f"cannot spread {num_samples} samples over {classes} classes")
    rank, size = accelerator.process_index, accelerator.num_processes
    share = num_samples // size
    end = num_samples if rank == size - 1 else (rank + 1) * share
    return torch.arange(rank * share, end, device=accelerator.device) % classes
