"""Opens the checkpoint or export that a path names."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainkeel.checkpoints.atomic_folder import MANIFEST
from trainkeel.checkpoints.checkpoint import Checkpoint, first_intact
from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.checkpoints.read_locks import hold
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike
from trainkeel.io.hub import local_folder


def open_checkpoint(path: PathLike, which: str | int = "best", unread: Collection[str] = ()) -> Checkpoint:
    """Verify and open an export, a checkpoint, or one of a run's checkpoints.

    A run that is still training does not prune the checkpoint while the returned object lives.

    Args:
        path: A folder, or `OWNER/NAME` for an export on the Hugging Face Hub.
        which: For a run: "best", "last" or a step. If the run ranks no checkpoints, the best one is the last.
        unread: Parts with folders of their own that the caller will not read. They may be damaged or missing.

    Returns:
        The verified checkpoint.

    Raises:
        UserError: If there is no such checkpoint, or if it is damaged.
    """
    path = local_folder(path)
    while True:
        with suppress(_Pruned):  # A newer one has then taken its place.
            return _open(path, which, unread)


class _Pruned(Exception):
    """A checkpoint was pruned after it was listed and before it was locked."""


def _open(path: Path, which: str | int, unread: Collection[str]) -> Checkpoint:
    def verify(checkpoint: Checkpoint) -> str | None:
        if not hold(checkpoint, checkpoint.path):
            raise _Pruned
        return checkpoint.damage(unread)

    if not path.is_dir():
        raise UserError(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    if (path / "checkpoints").is_dir():
        store = run_checkpoints(path)
        found = store.all()[::-1]
        if which == "best":
            found.sort(key=lambda checkpoint: -checkpoint.score(store.ranking))
        if which in ("best", "last") and (checkpoint := first_intact(found, store.folder, verify)):
            return checkpoint
        steps = {str(checkpoint.step): checkpoint.path for checkpoint in found}
        if str(which) not in steps:
            there = f"choose best, last or a step: {', '.join(steps)}" if steps else "it has saved none yet"
            raise UserError(f"{path} has no checkpoint {which!r}; {there}")
        path = steps[str(which)]
    elif not (path / MANIFEST).exists():
        raise UserError(f"{path} is not a run folder, a checkpoint or an export")
    checkpoint = Checkpoint(path)
    if damage := verify(checkpoint):
        raise UserError(f"{path} is damaged: {damage}")
    if which not in ("best", "last") and str(which) != str(checkpoint.step):
        raise UserError(f"{path} holds only step {checkpoint.step}, not {which}")
    return checkpoint
