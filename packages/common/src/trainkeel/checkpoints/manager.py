"""Saves, finds and prunes a run's checkpoints."""

import logging
import math
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.atomic_folder import sharing
from trainkeel.checkpoints.checkpoint import Checkpoint, Ranking, first_intact
from trainkeel.checkpoints.read_locks import withdraw
from trainkeel.checkpoints.serialization import State
from trainkeel.checkpoints.writing import Buffers, begin_write
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, clear_temporaries, unused_name
from trainkeel.io.ownership import CHECKPOINT, foreign_files, has_checkpoint_manifest
from trainkeel.ranks import Ranks

log = logging.getLogger(__name__)


class Checkpoints:
    """A folder of checkpoints that keeps the newest ones and the best one. Every rank calls `save` and `restore`.

    Only `save` changes the folder. It never prunes a checkpoint that an earlier `keep` or `ranking` has kept, that is
    being read, that is a link, or that holds someone else's file.

    Args:
        folder: The folder that holds the `step_...` folders.
        keep: How many of the newest checkpoints to keep, besides the best one.
        ranking: The metric that picks the best checkpoint, and "min" or "max".
        ranks: The processes that save together. The default is this process alone.

    Example:
        >>> checkpoints = Checkpoints("checkpoints")
        >>> checkpoints.save(10, {"progress": {"seen": 320}})
        >>> state = {"progress": {"seen": 0}}
        >>> checkpoints.restore(state), state
        (10, {'progress': {'seen': 320}})
    """

    def __init__(
        self, folder: PathLike, keep: int = 2, ranking: Ranking | None = None, ranks: Ranks | None = None
    ) -> None:
        self.folder, self.keep, self.ranking, self.ranks = Path(folder), max(keep, 1), ranking, ranks or Ranks()
        self._buffers: Buffers = {}
        self._writing: Future[None] | None = None
        self._step: int | None = None  # The step that was last restored or saved.
        self._protected: list[int] | None = None  # The steps that earlier rules kept. The first save finds them.
        self._verified: dict[Path, tuple[object, str | None]] = {}  # The files' stamp and their verification error.
        self._reported: set[Path] = set()

    def all(self) -> list[Checkpoint]:
        """List the checkpoints without verifying them. Another tool's `step_100` folder does not count.

        Returns:
            The checkpoints, oldest first.
        """
        found = [Checkpoint(path) for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        # One with our exact form of name counts even without a manifest, so that its damage is reported.
        ours = (c for c in found if c.path == self._path(c.step) or has_checkpoint_manifest(c.path))
        return sorted(ours, key=lambda checkpoint: checkpoint.step)

    def best(self) -> Checkpoint | None:
        """Find the intact checkpoint with the best value of the ranking metric. Ties go to the newest.

        Returns:
            That checkpoint, or None if none has the metric.
        """
        return self._best(self.ranking)

    def latest(self) -> Checkpoint | None:
        """Find the newest checkpoint that verifies.

        Returns:
            That checkpoint, or None if the folder has no checkpoints.

        Raises:
            UserError: If there are checkpoints and none of them verifies.
        """
        self.wait()
        self._verified.clear()  # What is about to be loaded is always read anew.
        return self.ranks.on_main(lambda: first_intact(self.all()[::-1], self.folder, self._damage))

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def _best(self, ranking: Ranking | None) -> Checkpoint | None:
        ranked = sorted(self.all(), key=lambda checkpoint: (checkpoint.score(ranking), checkpoint.step), reverse=True)
        return next((c for c in ranked if c.score(ranking) > -math.inf and not self._damage(c)), None)

    def _damage(self, checkpoint: Checkpoint) -> str | None:
        """Verify a checkpoint. The result is cached until its files change, so that a save does not reread them all."""
        stamp = _stamp(checkpoint.path)
        if checkpoint.path not in self._verified or self._verified[checkpoint.path][0] != stamp:
            self._verified[checkpoint.path] = stamp, checkpoint.damage()
        return self._verified[checkpoint.path][1]

    def save(
        self,
        step: int,
        state: State,
        metrics: Mapping[str, float] | None = None,
        *,
        background: bool = False,
        **about: Any,
    ) -> None:
        """Write a checkpoint, and only then prune older ones.

        Checkpoints of later steps no longer belong to the run's history, so they are renamed to `superseded-step_...`.

        Args:
            step: The step that has just been completed.
            state: The objects to save, by the names of their parts.
            metrics: The metrics of this step, by which checkpoints are ranked.
            background: Whether to return once the tensors are copied, while a thread writes them. Call `wait` after
                the last save.
            about: Further plain values for the checkpoint's metadata.

        Raises:
            RunError: If the files cannot be written. Earlier checkpoints stay intact.
        """
        self.wait()
        retention = self.ranks.on_main(lambda: self._prepare(step))
        about = {"step": step, "metrics": metrics or {}, "ranking": self.ranking, "processes": self.ranks.size, **about}
        about["retention"] = retention
        target, buffers = self._path(step), self._buffers if background else None
        earlier = [checkpoint.path for checkpoint in self.all() if checkpoint.step < step]
        newest = earlier[-1] if earlier else None
        older = earlier[-2] if len(earlier) > 1 else None
        # The two newest checkpoints share no file, so that one can stand in for the other.
        with sharing(older, newest) if self.keep > 1 else sharing(newest):
            seal = begin_write(target, CHECKPOINT, state, about, self.ranks, buffers)

        def finish() -> None:
            seal()
            self._step, self._verified[target] = step, (_stamp(target), None)
            self._prune()

        if not background:
            self.ranks.on_main(finish)
        elif self.ranks.is_main:
            pool = ThreadPoolExecutor(1, "checkpoint")
            self._writing = pool.submit(finish)
            pool.shutdown(wait=False)

    @property
    def failed(self) -> bool:
        """Whether a background save has failed, so that `wait` would raise. Only rank 0 knows this."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self, alone: bool = False) -> None:
        """Block until the last save is on the disk.

        Args:
            alone: Whether this rank waits without the others. Otherwise every rank must call this.

        Raises:
            RunError: If that save has failed.
        """
        (Ranks() if alone else self.ranks).on_main(self._join)

    def _join(self) -> None:
        if self._writing is not None:
            self._writing.exception()  # If Ctrl-C ends this wait, the next one takes it up.
            writing, self._writing = self._writing, None
            writing.result()

    def restore(self, state: State, checkpoint: Checkpoint | None = None) -> int:
        """Load a checkpoint into live objects. No file changes.

        Args:
            state: The objects to restore, by the names of their parts.
            checkpoint: The checkpoint to load. The default is the newest one that verifies.

        Returns:
            The checkpoint's step, or 0 if there is no checkpoint.
        """
        checkpoint = checkpoint or self.latest()
        if checkpoint is None:
            return 0
        self.ranks.on_all(lambda: checkpoint.load_into(state, self.ranks.sharded))
        self._step = checkpoint.step
        return checkpoint.step

    def _prepare(self, step: int) -> dict[str, Any]:
        """Make room for the checkpoint of `step`, and return the rule of retention that it will record."""
        target = self._path(step)
        if self._protected is None:
            clear_temporaries(self.folder)
            self._protected = self._kept_by_earlier_rules()
        repeated = step == self._step and not target.is_symlink()
        self._set_aside_after(step if repeated else step - 1)
        return {"keep": self.keep, "protected": self._protected}

    def _set_aside_after(self, step: int) -> None:
        """Rename the later checkpoints. None is deleted: even in a damaged one the weights may be whole."""
        later = [checkpoint for checkpoint in self.all() if checkpoint.step > step]
        for checkpoint in later:
            if "parts" not in checkpoint.about and not has_checkpoint_manifest(checkpoint.path) and self._step is None:
                raise UserError(f"{checkpoint.path} is no checkpoint of trainkeel's; move it, or choose another folder")
        for checkpoint in later:
            reason = "damaged" if self._damage(checkpoint) else "superseded"
            moved = checkpoint.path.rename(unused_name(checkpoint.path, reason))
            log.warning("%s is kept as %s", checkpoint.path, moved.name)

    def _kept_by_earlier_rules(self) -> list[int]:
        """Return the steps that must not be pruned, because an earlier setting of the retention keys kept them."""
        found = self.all()
        newest = next((checkpoint for checkpoint in found[::-1] if not self._damage(checkpoint)), None)
        if newest is None:
            return []
        ranking = tuple(newest.about["ranking"]) if newest.about.get("ranking") else None
        protected = set(newest.about.get("retention", {}).get("protected", []))
        if _recorded_keep(newest, default=len(found) - bool(ranking)) > self.keep:
            protected |= {checkpoint.step for checkpoint in found}
        if ranking != (self.ranking and tuple(self.ranking)) and (best := self._best(ranking)):
            protected.add(best.step)
        steps = sorted(protected & {checkpoint.step for checkpoint in found})
        if steps:
            log.info("%d checkpoints that an earlier rule kept are not pruned; delete them by hand", len(steps))
        return steps

    def _prune(self) -> None:
        found = self.all()
        if len(found) <= self.keep:
            return
        # A damaged checkpoint does not count towards `keep`. It is pruned when it would have been if it were intact.
        whole = list(islice((checkpoint for checkpoint in found[::-1] if not self._damage(checkpoint)), self.keep))
        if len(whole) < self.keep:
            return
        best = self.best()
        to_beat = (best.score(self.ranking), best.step) if best else (-math.inf, math.inf)
        for checkpoint in found:
            outranked = (checkpoint.score(self.ranking), checkpoint.step) < to_beat
            if checkpoint.step < whole[-1].step and outranked and checkpoint.step not in (self._protected or ()):
                self._delete(checkpoint.path)

    def _delete(self, path: Path) -> None:
        if path.is_symlink():  # The user has moved it elsewhere, to keep it.
            return
        if not has_checkpoint_manifest(path) or foreign_files(path):
            if path not in self._reported:
                log.warning("%s is not pruned: it holds files that no manifest of trainkeel's lists", path)
            self._reported.add(path)
        elif (withdrawn := withdraw(path)) is not None:
            self._verified.pop(path, None)
            shutil.rmtree(withdrawn)


def _recorded_keep(checkpoint: Checkpoint, default: int) -> int:
    """Return the `keep` under which a checkpoint was saved. Those without `retention` may have it in their config."""
    about = checkpoint.about
    try:
        return int(about["retention"]["keep"] if "retention" in about else about["config"]["run"]["keep"])
    except (KeyError, TypeError):
        return default


def _stamp(folder: Path) -> object:
    """Return a value that changes when a file below the folder is written, added or removed."""
    try:
        files = {path: path.stat() for path in folder.rglob("*")}
    except OSError:
        return object()
    return {path: (about.st_size, about.st_mtime_ns) for path, about in files.items()}


def run_checkpoints(run: Path) -> Checkpoints:
    """Return the checkpoints of a run folder, with the ranking that the newest one recorded."""
    store = Checkpoints(run / "checkpoints")
    store.ranking = next((c.about["ranking"] for c in store.all()[::-1] if "ranking" in c.about), None)
    return store
