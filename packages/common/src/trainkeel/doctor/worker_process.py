"""The doctor's side of a package's worker, whose crash or hang costs one row."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from threading import Event
from typing import IO, cast

from trainkeel.doctor.checks import START, Check, Outcome
from trainkeel.doctor.plan import Plan
from trainkeel.sweeps.trial_process import TrialProcess

POLL_SECONDS = 0.1
LOG_TAIL_BYTES = 6000


class WorkerProcess:
    """Starts a worker in a process group that does not outlive the doctor. The first check to ask for is `START`.

    Args:
        plan: The package's plan.
        device: The value of `run.device`.
        folder: The folder for the package's runs and its log.
        environment: The worker's environment variables.

    Attributes:
        device: The device that the worker has opened, or None before that.
    """

    def __init__(self, plan: Plan, device: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.device: str | None = None
        self._first_message = plan, device, folder
        self._log = folder / "worker.log"
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", "trainkeel.doctor.worker", str(theirs.fileno())]
            self._process = TrialProcess(command, environment, self._log, cast(IO[bytes], theirs))

    def ask(self, check: Check, limit: float, cancelled: Event) -> Outcome | None:
        """Run a check and return its outcome, or None if it takes over `limit` seconds or is `cancelled`."""
        began, log_start = time.monotonic(), 0 if check == START else self._log.stat().st_size
        with suppress(EOFError, OSError):  # The worker has died, which the lines below report.
            self._pipe.send(self._first_message if check == START else check)
            # A child of the worker may keep the pipe open, so the process itself is watched too.
            while not self._pipe.poll(POLL_SECONDS) and self._process.poll() is None:
                if cancelled.is_set() or time.monotonic() - began > limit:
                    return None
            if self._pipe.poll():
                outcome, self.device = cast(tuple[Outcome, str | None], self._pipe.recv())
                log = self._log_since(log_start) if outcome.status == "failed" else ""
                return outcome._replace(seconds=time.monotonic() - began, log=log)
        while self._process.poll() is None:
            if cancelled.wait(POLL_SECONDS) or time.monotonic() - began > limit:
                return None
        cause = f"the process has died: {self._process.error()}"
        return Outcome("failed", cause, time.monotonic() - began, self._log_since(log_start))

    def close(self) -> None:
        """Kill the worker and all that it has started."""
        self._process.close()
        self._pipe.close()

    def _log_since(self, start: int) -> str:
        with self._log.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return file.read().decode(errors="replace").strip()
