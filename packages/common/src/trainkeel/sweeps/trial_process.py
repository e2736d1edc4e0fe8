"""The process of one trial, which does not outlive the sweep."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

# The shell leads the trial's process group, and kills it when the pipe from the sweep closes, as after `kill -9`.
WATCHDOG = "trap '' INT TERM HUP; read _; kill -s KILL 0"
LOG_TAIL_BYTES = 4096


class TrialProcess:
    """Starts a command in a process group of its own, with its output appended to `log`.

    The command inherits `lock`, which therefore lasts until it has really ended.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path, lock: IO[bytes]) -> None:
        log.parent.mkdir(exist_ok=True)
        self._log = log
        nowhere = subprocess.DEVNULL
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._watchdog = subprocess.Popen(
                WATCHDOG, shell=True, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, process_group=0
            )
            try:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=nowhere,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock.fileno()],
                    process_group=self._watchdog.pid,
                )
            except BaseException:
                self._watchdog.communicate()
                raise
        self._stopping = False

    def poll(self) -> int | None:
        """Return the exit status, or None while the command runs."""
        return self._process.poll()

    def stop(self) -> None:
        """Ask the run, once, to end its step and save."""
        if not self._stopping:
            self._stopping = True
            self._process.terminate()

    def close(self) -> None:
        """Kill the command if it still runs, and whatever it has left running."""
        with suppress(ProcessLookupError, PermissionError):  # The group is empty.
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._watchdog.communicate()

    def error(self) -> str:
        """Say in one line why the command has failed."""
        status = self._process.returncode
        if status < 0:
            return f"ended by signal {-status} ({signal.strsignal(-status)})"
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
        ours = [line.partition(": error: ")[2] for line in lines if ": error: " in line]
        return (ours or lines or [f"exit status {status}"])[-1]
