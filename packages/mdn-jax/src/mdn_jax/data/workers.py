"""Chunks of simulations, in this process or in workers that are allowed to die."""

import multiprocessing
import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from mdn_jax.data.tasks import Outcome, Task
from trainkeel.errors import RunError, UserError

Source = Task | Callable[[], Task]
_task: Task  # In a worker.


def _start_worker(source: Source) -> None:
    global _task
    _task = source if isinstance(source, Task) else source()
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))

    def follow_parent() -> None:  # A worker would outlive a killed parent.
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(method: str, *args: Any) -> Any:
    return getattr(_task, method)(*args)


class _Worker:
    """One process, replaced when it dies, so that a death can be blamed on a row."""

    def __init__(self, source: Source) -> None:
        self.source, self.closed = source, False
        self.pool: ProcessPoolExecutor | None = None

    def run(self, seed: int, size: int, rows: range) -> list[Outcome]:
        if (outcomes := self._try("run", seed, rows.start, size, rows)) is not None:
            return list(outcomes)
        if (pending := self._try("run", seed, rows.start, size, rows, False)) is None:
            raise RunError("a worker dies before it simulates; a script needs an `if __name__ == '__main__':` guard")
        return [
            self._try("run_alone", theta, seed, row) or Outcome(theta, None, "the worker process died")
            for row, (theta, _, _) in zip(rows, pending, strict=True)
        ]

    def _try(self, method: str, *args: Any) -> Any:
        if self.closed:
            raise RunError("the simulations were stopped")
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (self.source,))
        try:
            return self.pool.submit(_call, method, *args).result()
        except BrokenProcessPool:
            self.pool = None
            return None

    def close(self) -> None:
        self.closed = True
        if pool := self.pool:
            for process in list((pool._processes or {}).values()):  # It may be hours into a chunk.
                process.kill()
            pool.shutdown(cancel_futures=True)


def check_sendable(source: Source, workers: int) -> None:
    try:
        if workers:
            pickle.dumps(source)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError("workers need a task of top-level functions, or one named as module:factory") from error


def run_chunks(
    source: Source, seed: int, size: int, chunks: Sequence[range], workers: int = 0
) -> Iterator[tuple[range, list[Outcome]]]:
    """Each chunk with its outcomes, as they finish. Without workers, a crash takes this process too."""
    if not workers:
        task = source if isinstance(source, Task) else source()
        yield from ((rows, task.run(seed, rows.start, size, rows)) for rows in chunks)
        return
    check_sendable(source, workers)
    everyone = [_Worker(source) for _ in range(workers)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in everyone:
        idle.put(worker)

    def run(rows: range) -> tuple[range, list[Outcome]]:
        worker = idle.get()
        try:
            return rows, worker.run(seed, size, rows)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        try:
            for future in as_completed([threads.submit(run, rows) for rows in chunks]):
                yield future.result()
        finally:
            for worker in everyone:
                worker.close()
