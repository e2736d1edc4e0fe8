"""The batch of any step, whatever came before it and however many workers load it."""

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
from trainkeel.ranks import Ranks
from trainkeel.seeding import batch_at, seed_cpu, seeded
from trainkeel.training.process import WorkerLost, stop_after_this_step

AHEAD = 16
Request = tuple[NDArray[np.int64], NDArray[np.uint64] | None]  # Indices, and a seed for each.


class Batches:
    """Shuffled batches of a map-style dataset; `batches.at(step)` is this rank's share of that step's.

    While an example loads, the global generators are seeded from (seed, epoch, index), so random augmentations
    repeat on resume. A dataset with `load_batch(indices, seeds)` is asked for whole batches instead.

    Args:
        batch_size: Over all ranks.
        workers: Processes that load ahead; 0 loads in this one.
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
        """The batch of a step, from 1. Workers run ahead as long as steps follow each other.

        If a worker dies inside a `Run`, new ones load this batch, and the run is asked to save and stop.
        """
        try:
            return self._at(step)
        except WorkerLost as error:
            if not stop_after_this_step(error):
                raise
        return self._at(step)

    def _at(self, step: int) -> Any:
        if step != self._next_step:
            self.close()
            self._stream = self._load(self._requests(step), self.workers)
        self._next_step = None  # Until it has worked: a stream that raised is spent.
        batch = next(self._stream)
        self._next_step = step + 1
        return batch

    def in_order(self) -> Iterator[Any]:
        """One pass without shuffling. Ranks take batches in turn, so each example counts once."""
        count, ranks = len(self.dataset), self.ranks
        size = max(1, self.batch_size // ranks.size)
        starts = range(ranks.rank * size, count, ranks.size * size)
        requests = [(np.arange(start, min(start + size, count)), None) for start in starts]
        return self._load(requests, min(self.workers, max(len(requests) - 1, 0)))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = self._next_step = None

    def _requests(self, first: int) -> Iterator[Request]:
        share, size, count, seed = self.ranks.share(self.batch_size), self.batch_size, len(self.dataset), self.seed
        mine = slice(self.ranks.rank * share, (self.ranks.rank + 1) * share)
        # Several at a time: right after a step the caches are cold, and one alone takes far longer.
        starts = itertools.count(first, AHEAD)
        blocks = ([batch_at(start + i, size, count, seed) for i in range(AHEAD)] for start in starts)
        return ((indices[mine], seeds[mine]) for block in blocks for indices, seeds in block)

    def _load(self, requests: Iterable[Request], workers: int) -> Iterator[Any]:
        return _stream(_Reader(self.dataset), requests, workers, self.device)


def _stream(reader: "_Reader", requests: Iterable[Request], workers: int, device: torch.device) -> Iterator[Any]:
    batches: Iterable[Any] = map(reader.__getitem__, requests)
    if workers:
        batches = DataLoader(
            reader,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_signals_to_parent,
            generator=torch.Generator(),  # Else starting it would draw from the global one.
        )
    iterator: Any = iter(batches)
    if workers and iterator._worker_pids_set:
        # Else torch raises a worker's death from a signal handler, in the middle of whatever update is under way.
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False

    def end_workers() -> None:
        if workers:
            iterator._shutdown_workers()
            for worker in iterator._workers:  # One that is stuck in a file ignores torch's SIGTERM.
                worker.kill()

    # A traceback can keep a stream alive until the exit, where multiprocessing would wait for its workers for ever.
    atexit.register(end_workers)
    try:
        for batch in iterator:
            if isinstance(batch, UserError):
                raise batch
            if type(batch) is dict and all(type(x) is torch.Tensor for x in batch.values()):  # Usual, and quicker.
                yield {name: _send(x, device) for name, x in batch.items()}
            else:
                yield tree_map_only(torch.Tensor, lambda x: _send(x, device), batch)
    except RuntimeError as error:
        if not workers or not (codes := [worker.exitcode for worker in iterator._workers if worker.exitcode]):
            raise
        how = f"was killed by {signal.Signals(-codes[0]).name}" if codes[0] < 0 else f"ended with exit code {codes[0]}"
        raise WorkerLost(f"a worker that loads data {how} (if memory ran out, use fewer workers)") from error
    finally:
        atexit.unregister(end_workers)
        end_workers()


def _send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory a copy queues behind the GPU's work, so the host can load the next batch meanwhile."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _as_tensors(batch: Any) -> Any:
    if type(batch) is dict and all(type(x) is np.ndarray and x.dtype.kind in "biuf" for x in batch.values()):
        return {name: torch.from_numpy(x) for name, x in batch.items()}
    return default_convert(batch)


class _Reader(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: Request) -> Any:
        indices, seeds = request
        try:
            if hasattr(self.dataset, "load_batch"):
                return _as_tensors(self.dataset.load_batch(indices, seeds))
            pairs = zip(indices.tolist(), (indices if seeds is None else seeds).tolist(), strict=True)
            with seeded(0):  # Once for the batch: putting the generators back costs far more than seeding them.
                return default_collate([self._example(index, seed) for index, seed in pairs])
        except UserError as error:
            return error  # Raised in a worker, it would come back with a traceback in its message.

    def _example(self, index: int, seed: int) -> Any:
        seed_cpu(seed)
        return self.dataset[index]


def _leave_signals_to_parent(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, and the parent needs them to finish its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
