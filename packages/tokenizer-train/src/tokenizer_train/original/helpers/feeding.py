"""Inputs for a training loop: an endless stream of batches, and balanced labels to sample from."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor

T = TypeVar("T")


class InfiniteIterator(Iterator[T]):
    """Repeats an iterable for ever. Nothing is cached, so a data loader reshuffles for each pass.

    Args:
        iterable: What to repeat. A pass that gives no item raises ValueError.
        dl_generator: The generator with which the data loader shuffles.

    Attributes:
        total_yielded: The number of items so far.
        _pre_epoch_gen_state: The state that `dl_generator` had before the current pass, from which a resumed run can
            draw the same order. It is None without a generator.

    Example:
        >>> items = InfiniteIterator("ab")
        >>> [next(items) for _ in range(3)]
        ['a', 'b', 'a']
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
    *, num_samples: int, num_classes: int, accelerator: Accelerator, exclude_uncond: bool = True
) -> Tensor:
    """Make this rank's part of a class-balanced list of labels, which counts 0, 1, 2, ... and wraps around.

    Args:
        num_samples: The number of labels over all ranks. The last rank takes the remainder.
        num_classes: The number of classes, including any null class.
        accelerator: It gives the rank, the number of ranks and the device.
        exclude_uncond: Whether to leave out the last class, which is the null class.

    Returns:
        This rank's labels, int64.

    Raises:
        ValueError: If no class is left, or `num_samples` is negative.
    """
    classes = num_classes - bool(exclude_uncond)
    if classes < 1 or num_samples < 0:
        raise ValueError(f"cannot spread {num_samples} samples over {classes} classes")
    rank, size = accelerator.process_index, accelerator.num_processes
    share = num_samples // size
    end = num_samples if rank == size - 1 else (rank + 1) * share
    return torch.arange(rank * share, end, device=accelerator.device) % classes
