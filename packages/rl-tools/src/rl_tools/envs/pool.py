"""Environments in this process or in workers, with errors that say which one failed."""

import logging
import math
import traceback
from collections.abc import Iterable
from typing import Any

from rl_tools.config import EnvConfig
from rl_tools.envs.making import EnvSource
from rl_tools.envs.task import About, Task
from rl_tools.envs.worker import Calls, Worker, close_workers
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from trainkeel.errors import RunError, UserError
from trainkeel.training import WorkerLost

log = logging.getLogger(__name__)
UNTIMED = ("about", "connect")  # These start the worker and make the environments, which may take much longer.


class _Group:
    """The environments of one process."""

    def __init__(self, config: EnvConfig, source: EnvSource, render: bool, role: str) -> None:
        self.config, self.source, self.render, self.role = config, source, render, role
        self.tasks: dict[int, Task] = {}

    def name(self, numbers: Iterable[int]) -> str:
        return f"{self.role}environment {', '.join(map(str, numbers))} ({self.config.id})"

    def call(self, calls: Calls) -> dict[int, Any]:
        return {number: self._call(number, *call) for number, call in calls.items()}

    def _call(self, number: int, method: str, *arguments: Any) -> Any:
        name = self.name([number])
        try:
            if number not in self.tasks:
                self.tasks[number] = Task(self.config, self.source, self.render)
            return getattr(self.tasks[number], method)(*arguments)
        except UserError as error:
            raise UserError(f"{name}: {error}") if number in self.tasks else error from None
        except Exception as error:
            is_copy = number not in self.tasks and (number or self.role)
            hint = "; if there can be only one, set env.single=true" if is_copy else ""
            # The agent is whole, so the loop saves it before it raises this kind, also during an evaluation.
            failure = WorkerLost(f"{name} raised {type(error).__name__}: {error}{hint}")
            failure.add_note(traceback.format_exc().rstrip())  # Unlike a cause, a note survives the pipe.
            raise failure from None

    def close(self) -> None:
        while self.tasks:
            number, task = self.tasks.popitem()
            try:
                task.close()
            except Exception as error:  # The others must still be closed, and the first failure stay visible.
                log.warning("environment %d did not close: %s", number, error)


class Pool:
    """`count` environments, each made when it is first called."""

    def __init__(
        self, config: EnvConfig, count: int, source: EnvSource = None, render: bool = False, role: str = ""
    ) -> None:
        self.config, self.count, self._local = config, count, _Group(config, source, render, role)
        self._workers: list[Worker] = []
        sendable = source is None or callable(source)
        if config.max_seconds and not sendable:
            advice = "pass a function that makes it, or set env.max_seconds=null"
            raise UserError(f"env.max_seconds needs the environment in a process that can be killed; {advice}")
        workers = max(config.workers, 1) if config.max_seconds else config.workers
        try:
            for _ in range(min(workers, count) if sendable else 0):
                self._workers.append(Worker(self._local))
            self.about: About = self.call({0: ("about",)})[0]
        except BaseException:
            self.close()
            raise

    def connect(self, observations: Observations, actions: Actions) -> None:
        self.call(dict.fromkeys(range(self.count), ("connect", observations, actions)))

    def call(self, calls: Calls) -> dict[int, Any]:
        """Call methods of several `Task`s, side by side if they are in workers."""
        try:
            results = self._spread(calls) if self._workers else self._local.call(calls)
        except RunError as error:
            for note in getattr(error, "__notes__", ()):
                log.error("%s", note)
            raise
        return {number: results[number] for number in calls}

    def _spread(self, calls: Calls) -> dict[int, Any]:
        size = len(self._workers)
        results: dict[int, Any] = {}
        shares = [{number: call for number, call in calls.items() if number % size == i} for i in range(size)]
        busy = [(worker, share) for worker, share in zip(self._workers, shares, strict=True) if share]
        for worker, share in busy:
            worker.send(share)
        for worker, share in busy:
            results |= worker.receive(self._local.name(share), self._seconds_for(share))
        return results

    def _seconds_for(self, share: Calls) -> float:
        """A worker answers once for all its environments, so their limits add up."""
        limit = self.config.max_seconds or math.inf
        return sum(math.inf if method in UNTIMED else limit for method, *_ in share.values())

    def close(self) -> None:
        self._local.close()
        workers, self._workers = self._workers, []
        close_workers(workers)
