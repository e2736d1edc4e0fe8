"""Environments in this process or in workers, with errors that say which one failed."""

import contextlib
import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from rl_tools.config import EnvConfig
from rl_tools.envs.making import EnvSource
from rl_tools.envs.task import About, Task
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from trainkeel.errors import RunError, UserError

log = logging.getLogger(__name__)
Calls = Mapping[int, tuple[Any, ...]]  # For an environment's number: the name of a method of Task, and arguments.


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
            failure = RunError(f"{name} raised {type(error).__name__}: {error}{hint}")
            failure.add_note(traceback.format_exc().rstrip())  # Unlike a cause, a note survives the pipe.
            raise failure from None

    def close(self) -> None:
        while self.tasks:
            number, task = self.tasks.popitem()
            try:
                task.close()
            except Exception as error:  # The others must still be closed, and the first failure stay visible.
                log.warning("environment %d did not close: %s", number, error)


def _serve(pipe: Connection, payload: bytes) -> None:
    # On a signal the trainer finishes its step and saves, so the worker and its simulators go on until the pipe closes.
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *arguments: None)  # SIG_IGN would be inherited.
    os.dup2(2, 1)  # Standard output is for a command's result.
    with contextlib.closing(cloudpickle.loads(payload)) as group, contextlib.suppress(EOFError, ConnectionError):
        while True:
            calls = pipe.recv()
            try:
                result = group.call(calls)
            except (UserError, RunError) as error:
                result = error
            pipe.send_bytes(cloudpickle.dumps(result))


class _Worker:
    def __init__(self, group: _Group) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would inherit the trainer's threads and its GPU.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, cloudpickle.dumps(group)))
        self.process.start()
        theirs.close()

    def receive(self, name: str) -> dict[int, Any]:
        try:
            # A simulator that the worker started may keep the pipe open after its death.
            while not self.pipe.poll(1):
                if not self.process.is_alive():
                    raise EOFError
            result = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            code = self.process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            raise RunError(f"the process of {name} {how}") from None
        if isinstance(result, Exception):
            raise result
        return dict(result)


class Pool:
    """`count` environments, each made when it is first called."""

    def __init__(
        self, config: EnvConfig, count: int, source: EnvSource = None, render: bool = False, role: str = ""
    ) -> None:
        self.config, self.count, self._local = config, count, _Group(config, source, render, role)
        self._workers: list[_Worker] = []
        try:
            for _ in range(min(config.workers, count) if source is None or callable(source) else 0):
                self._workers.append(_Worker(self._local))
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
            with contextlib.suppress(ConnectionError):  # Receiving says how it died.
                worker.pipe.send_bytes(cloudpickle.dumps(share))
        for worker, share in busy:
            results |= worker.receive(self._local.name(share))
        return results

    def close(self) -> None:
        self._local.close()
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.process.join(10)
            if worker.process.is_alive():
                log.warning("the environments of a worker did not close within 10 seconds, so it was killed")
                worker.process.kill()
