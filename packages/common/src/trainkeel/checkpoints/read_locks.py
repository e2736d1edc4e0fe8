"""Locks that keep a running training from pruning a checkpoint while it is being read. They change no file."""

import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path

from trainkeel.io.atomic import temporary_beside
from trainkeel.io.ownership import MANIFEST

_held: weakref.WeakKeyDictionary[object, tuple[Path, int]] = weakref.WeakKeyDictionary()


def hold(reader: object, checkpoint: Path) -> bool:
    """Keep the checkpoint from being pruned while `reader` lives. Return False if it has been pruned already."""
    # Without a manifest it is never pruned. On a file system without locks it is read unprotected.
    with suppress(OSError):
        descriptor = os.open(checkpoint / MANIFEST, os.O_RDONLY)
        weakref.finalize(reader, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        _held[reader] = checkpoint.parent.resolve(), descriptor
    return os.path.lexists(checkpoint)


def release_all(folder: Path) -> None:
    """End this process's holds in a folder of checkpoints. A run that has read its own must still prune them."""
    for _reader, (parent, descriptor) in list(_held.items()):  # The list keeps each reader's descriptor open.
        if parent == folder.resolve():
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def withdraw(checkpoint: Path) -> Path | None:
    """Give a checkpoint a temporary name and return that. Return None if it is being read or is write-protected."""
    try:
        with (checkpoint / MANIFEST).open("r+b") as manifest:  # NFS locks only a file that is open for writing.
            try:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            except OSError:
                pass  # The file system has no such locks, so no reader holds one.
            return checkpoint.rename(temporary_beside(checkpoint))
    except PermissionError:
        return None
