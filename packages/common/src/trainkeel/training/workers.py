"""Starts worker processes so that they can share a GPU, and ends them and their programs with their parent."""

import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

from trainkeel.scopes import default_variable

_starting = threading.Lock()  # The threads of a process share its environment.
_watchdog: subprocess.Popen[bytes]  # A worker keeps this, since Python warns if a running process is dropped.


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def sharing_gpus() -> Iterator[None]:
    """Make JAX take GPU memory as it needs it, instead of 75% at once, in the workers that start inside this block.

    A worker could not set this itself, since importing the user's module may start JAX before any of our code runs.
    """
    with _starting, default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false"):
        yield


def end_with_parent(grace_seconds: int = 0) -> None:
    """Have this worker, and every program that it starts, killed `grace_seconds` after its parent has gone."""
    global _watchdog
    parent = multiprocessing.parent_process()
    assert parent is not None
    os.setpgid(0, 0)
    # A shell waits for the end of the parent's pipe. A thread would not run while native code holds Python's lock.
    script = f"trap '' INT TERM; read _; sleep {grace_seconds}; kill -s KILL 0"
    _watchdog = subprocess.Popen(script, shell=True, stdin=parent.sentinel, stdout=subprocess.DEVNULL)


def kill_group(worker: BaseProcess) -> None:
    """Kill a worker that has called `end_with_parent`, and whatever it has left running."""
    assert worker.pid is not None
    worker.kill()
    with suppress(ProcessLookupError, PermissionError):  # The group is empty, or was never formed.
        os.killpg(worker.pid, signal.SIGKILL)
