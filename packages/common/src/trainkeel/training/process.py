"""The lock that keeps a second run out of a run folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeel.errors import UserError
from trainkeel.io.ownership import LOCK
from trainkeel.signals import WorkerLost as WorkerLost
from trainkeel.signals import wants_interruption as wants_interruption

_held: set[Path] = set()  # The system's lock is per process, so it cannot refuse a second run in this one.


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold a POSIX record lock on the folder. It ends when the process dies, and forked workers do not inherit it."""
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
