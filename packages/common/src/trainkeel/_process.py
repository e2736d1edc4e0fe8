"""What a run asks of the operating system: a lock on its folder, and notice of a signal."""

import fcntl
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from trainkeel.errors import UserError

LOCK = ".lock"
_held: set[Path] = set()  # The system's lock is per process, so it cannot refuse a second run in this one.


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """A record lock: it ends with the process, however that dies, and forked data workers do not inherit it."""
    path = folder.resolve() / LOCK
    busy = UserError(f"{folder} is in use by another run; stop that one, or choose another --out")
    if path in _held:
        raise busy
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise busy from None
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


class Signals:
    """A context in which SIGINT and SIGTERM are noted in `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.patient = True

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.patient or (number == signal.SIGINT and number in self.received):
            raise KeyboardInterrupt
        if not self.received:  # Not through logging, whose lock the interrupted code may hold.
            os.write(2, b"\nstopping after this step, with a checkpoint\n")
        self.received.append(number)
