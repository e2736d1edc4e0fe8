"""A worker process that holds environments. It ends with the trainer, even if an environment hangs."""

import contextlib
import logging
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from rl_tools.envs.task import Calls, TaskGroup
from trainkeel.errors import RunError, UserError
from trainkeel.training import WorkerLost, end_with_parent, kill_group, sharing_gpus

log = logging.getLogger(__name__)
CLOSING_SECONDS = 10
GRACE_SECONDS = 3  # The time that environments get to close after the trainer has died.


def _serve(pipe: Connection, payload: bytes) -> None:
    """Answer calls from the pipe until the trainer closes it. This is the worker's main function."""
    end_with_parent(GRACE_SECONDS)
    # On a signal the trainer finishes its step and saves, so the worker and its simulators go on until the pipe closes.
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


class Worker:
    """Runs the calls of `environments` in a new process group, which also holds any programs that they start."""

    def __init__(self, environments: TaskGroup) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would inherit the trainer's threads and its GPU.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, cloudpickle.dumps(environments)))
        with sharing_gpus():
            self.process.start()
        theirs.close()
        self._killed = False

    def send(self, calls: Calls) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports how the worker died.
            self.pipe.send_bytes(cloudpickle.dumps(calls))

    def receive(self, name: str, seconds: float = math.inf) -> dict[int, Any]:
        """Return the results of the calls that were sent. A worker that takes longer than `seconds` is killed."""
        deadline = time.monotonic() + seconds
        try:
            # A simulator that the worker started may keep the pipe open after its death.
            while not self.pipe.poll(min(1, seconds)):
                if not self.process.is_alive():
                    raise EOFError
                if time.monotonic() >= deadline:
                    self.kill()
                    raise WorkerLost(f"{name} gave no answer in {seconds:g} seconds (env.max_seconds), and was killed")
            result = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            code = self.process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            raise WorkerLost(f"the process of {name} {how}") from None
        if isinstance(result, Exception):
            raise result
        return dict(result)

    def kill(self) -> None:
        """End the process, its watchdog, and whatever else it has left running."""
        if self._killed:  # The group's number may have been reused by now.
            return
        self._killed = True
        kill_group(self.process)
        self.process.join()


def close_workers(workers: Sequence[Worker]) -> None:
    """Let the workers close their environments in parallel, and then kill whatever is left of them."""
    try:
        for worker in workers:
            worker.pipe.close()
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            if worker.process.is_alive():
                log.warning("a worker's environments did not close in %d seconds, so it was killed", CLOSING_SECONDS)
    finally:  # This also runs if another Ctrl-C cuts the wait short.
        for worker in workers:
            worker.kill()
