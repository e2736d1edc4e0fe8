"""Runs chunks of simulations, in this process or in workers that are allowed to die or to hang."""

import contextlib
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from mdn_jax.data.tasks import Outcome, Task
from trainkeel.errors import RunError, UserError
from trainkeel.training import end_with_parent, kill_group, sharing_gpus

Source = Task | Callable[[], Task]
Chunk = tuple[range, list[Outcome]]
_task: Task  # Each worker process sets its own.


class _Lost(Exception):
    """A worker died, or was killed for taking too long. The message becomes its row's error."""


def build_task(source: Source) -> Task:
    return source if isinstance(source, Task) else source()


def split_into_chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _start_worker(source: Source) -> None:
    global _task
    end_with_parent()
    _task = build_task(source)


def _call(method: str, *args: Any) -> Any:
    return getattr(_task, method)(*args)


def _is_vectorised() -> bool:
    return _task.batched or _task.backend == "jax"


class _Worker:
    """One process. It is replaced when it dies or overruns `max_seconds`, and the row that caused it then fails."""

    def __init__(self, source: Source, max_seconds: float | None) -> None:
        self.source, self.max_seconds = source, max_seconds
        self.closed = False
        self.pool: ProcessPoolExecutor | None = None

    def run(self, seed: int, size: int, rows: range) -> list[Outcome]:
        """Simulate the rows at once if that works, and otherwise one by one."""
        # Under a limit, rows that do not share a call are timed one by one, which finds a hang much sooner.
        if self.max_seconds is None or self._must(_is_vectorised):
            with contextlib.suppress(_Lost):
                return list(self._ask(_call, "run", seed, size, rows, rows=size))
        pending = self._must(_call, "run", seed, size, rows, False)
        return [self._run_alone(outcome.theta, seed, row) for row, outcome in zip(rows, pending, strict=True)]

    def _run_alone(self, theta: Any, seed: int, row: int) -> Outcome:
        try:
            return Outcome(*self._ask(_call, "run_alone", theta, seed, row, rows=1))
        except _Lost as cause:
            return Outcome(theta, None, str(cause))

    def _must(self, function: Callable[..., Any], *args: Any) -> Any:
        """Make a call that simulates nothing. If the worker is lost in it, the whole command fails."""
        try:
            return self._ask(function, *args)
        except _Lost:
            advice = "a script needs an `if __name__ == '__main__':` guard"
            raise RunError(f"a worker dies before it simulates; {advice}") from None

    def _ask(self, function: Callable[..., Any], *args: Any, rows: int = 0) -> Any:
        """Call the function in the worker, within the time that `rows` simulations may take. 0 sets no limit."""
        if self.closed:
            raise RunError("the simulations were stopped")
        seconds = self.max_seconds * rows if self.max_seconds and rows else None
        try:
            if (pool := self.pool) is None:
                context = multiprocessing.get_context("spawn")
                self.pool = pool = ProcessPoolExecutor(1, context, _start_worker, (self.source,))
                with sharing_gpus():
                    started = pool.submit(os.getpid)
                started.result()  # Starting up is not part of a row's time.
            future = pool.submit(function, *args)
            if wait([future], seconds).done:
                return future.result()
            cause = f"it took longer than data.max_seconds={self.max_seconds:g}"
        except BrokenProcessPool:
            cause = "the worker process died"
        self._kill()
        raise _Lost(cause)

    def _kill(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            for process in list((pool._processes or {}).values()):  # It may be hours into a chunk.
                kill_group(process)
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self.closed = True
        self._kill()


def check_sendable(source: Source, workers: int) -> None:
    """Refuse a task that cannot be pickled, if it has to go to workers."""
    try:
        if workers:
            pickle.dumps(source)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        need = "a task of top-level functions, or one named as module:factory"
        raise UserError(f"workers, and so data.max_seconds, need {need}") from error


def run_chunks(
    source: Source, seed: int, size: int, chunks: Sequence[range], workers: int = 0, max_seconds: float | None = None
) -> Generator[Chunk, None, None]:
    """Yield the rows and outcomes of each chunk as it finishes.

    Without workers, a crash ends this process too, and `max_seconds` cannot be enforced.
    """
    if not workers:
        task = build_task(source)
        yield from ((rows, task.run(seed, size, rows)) for rows in chunks)
        return
    check_sendable(source, workers)
    everyone = [_Worker(source, max_seconds) for _ in range(workers)]
    unclaimed, own = everyone.copy(), threading.local()

    def claim_worker() -> None:
        own.worker = unclaimed.pop()  # Each thread drives one worker, for as long as it lives.

    def run(rows: range) -> Chunk:
        return rows, own.worker.run(seed, size, rows)

    with ThreadPoolExecutor(workers, initializer=claim_worker) as threads:
        try:
            for future in as_completed([threads.submit(run, rows) for rows in chunks]):
                yield future.result()
        finally:
            for worker in everyone:
                worker.close()
