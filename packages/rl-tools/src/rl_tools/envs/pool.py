"""A set of environments, in this process or in workers, whose errors say which one failed."""

import logging
import math
from typing import Any

from rl_tools.config import EnvConfig
from rl_tools.envs.making import EnvSource
from rl_tools.envs.task import Calls, EnvInfo, TaskGroup
from rl_tools.envs.worker import Worker, close_workers
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from trainkeel.errors import RunError, UserError

log = logging.getLogger(__name__)
UNTIMED = ("info", "connect")  # These start the worker and make the environments, which may take much longer.


class Pool:
    """A set of numbered environments, each of which is made when it is first called.

    Args:
        config: The `env` keys.
        count: The number of environments.
        source: The environment or its factory, if a Python call gave one instead of `env.id`.
        render: Whether the environments should be able to draw frames.
        role: A prefix for their names in error messages, such as "evaluation ".
    """

    def __init__(
        self, config: EnvConfig, count: int, source: EnvSource = None, render: bool = False, role: str = ""
    ) -> None:
        self.config, self.count = config, count
        self._local = TaskGroup(config, source, render, role)
        self._workers: list[Worker] = []
        sendable = source is None or callable(source)
        if config.max_seconds and not sendable:
            advice = "pass a function that makes it, or set env.max_seconds=null"
            raise UserError(f"env.max_seconds needs the environment in a process that can be killed; {advice}")
        workers = max(config.workers, 1) if config.max_seconds else config.workers
        try:
            for _ in range(min(workers, count) if sendable else 0):
                self._workers.append(Worker(self._local))
            self.info: EnvInfo = self.call({0: ("info",)})[0]
        except BaseException:
            self.close()
            raise

    def connect(self, observations: Observations | None, actions: Actions) -> None:
        """Make all environments, and tell them how to convert observations and actions."""
        self.call(dict.fromkeys(range(self.count), ("connect", observations, actions)))

    def call(self, calls: Calls) -> dict[int, Any]:
        """Call a method of several `Task`s, in parallel if they are in workers, and return the results by number."""
        try:
            results = self._call_workers(calls) if self._workers else self._local.call(calls)
        except RunError as error:
            for note in getattr(error, "__notes__", ()):
                log.error("%s", note)
            raise
        return {number: results[number] for number in calls}

    def _call_workers(self, calls: Calls) -> dict[int, Any]:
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
        """Return the time limit of a worker. It answers once for all its environments, so their limits add up."""
        limit = self.config.max_seconds or math.inf
        return sum(math.inf if method in UNTIMED else limit for method, *_ in share.values())

    def close(self) -> None:
        self._local.close()
        workers, self._workers = self._workers, []
        close_workers(workers)
