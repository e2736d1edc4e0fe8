"""Batches that depend only on the seed and the step, whatever the number of workers."""

import atexit
import itertools
import signal
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert

from trainkeel.errors import UserError
from trainkeel.logs.phases import phase
from trainkeel.ranks import Ranks
from trainkeel.seeding import batch_at, seed_cpu, seeded
from trainkeel.signals import WorkerLost, stop_after_this_step
from trainkeel.torch.runtime import to_device

STEPS_PLANNED_AT_ONCE = 16
Request = tuple[NDArray[np.int64], NDArray[np.uint64] | None]  # The indices of a batch, and a seed for each.


class Batches:
    """Shuffled batches of a map-style dataset, addressed by step.

    While an example loads, the global random generators are seeded from the seed, the epoch and the example's index.
    Random augmentations therefore repeat when a run is resumed.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. If it has `load_batch(indices, seeds)`, that method is
            asked for whole batches instead.
        batch_size: The number of examples in a step, over all ranks.
        seed: The seed of the order and of the augmentations.
        workers: The number of processes that load ahead. With 0, this process loads.
        device: The device to which the tensors of a batch are moved.
        ranks: The ranks that share each batch. By default, there is only this process.

    Raises:
        UserError: If the dataset is empty.

    Example:
        >>> batches = Batches(torch.arange(10), batch_size=4)
        >>> torch.equal(batches.at(3), batches.at(3))
        True
        >>> [batch.tolist() for batch in batches.in_order()]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int = 0,
        workers: int = 0,
        device: torch.device | str = "cpu",
        ranks: Ranks | None = None,
    ) -> None:
        if len(dataset) == 0:
            raise UserError("the dataset is empty")
        self.dataset, self.batch_size, self.seed, self.workers = dataset, batch_size, seed, workers
        self.device, self.ranks = torch.device(device), ranks or Ranks()
        self._next_step: int | None = None
        self._stream: Any = None

    def at(self, step: int) -> Any:
        """Load the batch of a step. Workers load ahead as long as the steps are consecutive.

        If a worker dies inside a `Run`, new workers load this batch, and the run is asked to save and stop.

        Args:
            step: The step, from 1.

        Returns:
            This rank's share of the batch, collated and on the device.

        Raises:
            UserError: If the batch size does not divide over the ranks.
            RunError: If a worker dies outside a `Run`.
        """
        with phase("data wait"):
            try:
                return self._at(step)
            except WorkerLost as error:
                if not stop_after_this_step(error):
                    raise
            return self._at(step)

    def _at(self, step: int) -> Any:
        if step != self._next_step:
            self.close()
            share = self.ranks.share(self.batch_size)
            mine = slice(self.ranks.rank * share, (self.ranks.rank + 1) * share)
            requests = _requests(step, self.batch_size, len(self.dataset), self.seed, mine)
            self._stream = _stream(self.dataset, requests, self.workers, self.device)
        self._next_step = None  # If the next line raises, the stream is spent and must be opened again.
        batch = next(self._stream)
        self._next_step = step + 1
        return batch

    def in_order(self) -> Iterator[Any]:
        """Pass over the dataset once, without shuffling.

        Returns:
            An iterator over this rank's batches. The ranks take batches in turn, so each example is seen once.
        """
        count, ranks = len(self.dataset), self.ranks
        size = max(1, self.batch_size // ranks.size)
        starts = range(ranks.rank * size, count, ranks.size * size)
        requests = [(np.arange(start, min(start + size, count)), None) for start in starts]
        workers = min(self.workers, max(len(requests) - 1, 0))
        return _stream(self.dataset, requests, workers, self.device)

    def close(self) -> None:
        """End the workers. A later call of `at` starts new ones."""
        if self._stream is not None:
            self._stream.close()
        self._stream = self._next_step = None


def _requests(first_step: int, batch_size: int, examples: int, seed: int, mine: slice) -> Iterator[Request]:
    """Yield the slice `mine` of each step's batch, without end."""
    # The CPU's caches are cold right after a training step, so planning one batch at a time takes far longer.
    for start in itertools.count(first_step, STEPS_PLANNED_AT_ONCE):
        planned = [batch_at(start + offset, batch_size, examples, seed) for offset in range(STEPS_PLANNED_AT_ONCE)]
        yield from ((indices[mine], seeds[mine]) for indices, seeds in planned)


def _stream(dataset: Any, requests: Iterable[Request], workers: int, device: torch.device) -> Iterator[Any]:
    """Yield the batch for each request, on `device`. Closing the generator ends its workers."""
    reader = _Reader(dataset)
    batches: Iterable[Any] = map(reader.__getitem__, requests)
    if workers:
        batches = DataLoader(
            reader,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_signals_to_parent,
            generator=torch.Generator(),  # Otherwise, the loader would draw from the global generator.
        )
    iterator: Any = iter(batches)
    if workers and iterator._worker_pids_set:
        # Otherwise, torch reports a worker's death from a signal handler, in the middle of a weight update.
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False

    def end_workers() -> None:
        if workers:
            iterator._shutdown_workers()
            for worker in iterator._workers:  # A worker that is stuck reading a file ignores torch's SIGTERM.
                worker.kill()

    # A traceback can keep a stream alive until Python exits, and multiprocessing would then wait for its workers.
    atexit.register(end_workers)
    try:
        for batch in iterator:
            if isinstance(batch, UserError):
                raise batch
            # A flat dict of tensors is the usual batch, and walking it as a tree would take longer.
            if type(batch) is dict and all(type(x) is torch.Tensor for x in batch.values()):
                yield {name: to_device(x, device) for name, x in batch.items()}
            else:
                yield tree_map_only(torch.Tensor, lambda x: to_device(x, device), batch)
    except RuntimeError as error:
        codes = [worker.exitcode for worker in iterator._workers if worker.exitcode] if workers else []
        if not codes:
            raise
        how = f"was killed by {signal.Signals(-codes[0]).name}" if codes[0] < 0 else f"ended with exit code {codes[0]}"
        raise WorkerLost(f"a worker that loads data {how} (if memory ran out, use fewer workers)") from error
    finally:
        atexit.unregister(end_workers)
        end_workers()


def _as_tensors(batch: Any) -> Any:
    """Turn the arrays of a batch into tensors, with a shortcut for a flat dict of numeric arrays."""
    if type(batch) is dict and all(type(x) is np.ndarray and x.dtype.kind in "biuf" for x in batch.values()):
        return {name: torch.from_numpy(x) for name, x in batch.items()}
    return default_convert(batch)


class _Reader(Dataset[Any]):
    """A dataset whose keys are requests and whose items are whole batches."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: Request) -> Any:
        indices, seeds = request
        try:
            if hasattr(self.dataset, "load_batch"):
                return _as_tensors(self.dataset.load_batch(indices, seeds))
            pairs = zip(indices.tolist(), (indices if seeds is None else seeds).tolist(), strict=True)
            with seeded(0):  # The generators are restored once a batch, since that costs far more than seeding them.
                return default_collate([self._example(index, seed) for index, seed in pairs])
        except UserError as error:
            return error  # If a worker raised it, torch would add a traceback to its message.

    def _example(self, index: int, seed: int) -> Any:
        seed_cpu(seed)
        return self.dataset[index]


def _leave_signals_to_parent(worker: int) -> None:
    """Ignore Ctrl-C and a scheduler's SIGTERM in a worker, which the parent needs in order to finish its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
