"""What a run asks of the operating system: a lock on its folder, and notice of a signal."""

import fcntl
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def catch_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list instead of dying. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received:  # Not through logging, whose lock the interrupted code may hold.
            os.write(2, b"\nstopping after this step, with a checkpoint\n")
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
