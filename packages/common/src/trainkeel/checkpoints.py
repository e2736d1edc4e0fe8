"""Checkpoints and exports: sealed folders of named parts, with the config that made them."""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trainkeel.errors import UserError
from trainkeel.files import PathLike, check_output, clear_temporaries, remove_folder, to_json
from trainkeel.hub import local_folder
from trainkeel.ranks import Ranks
from trainkeel.sealed import MANIFEST, Draft, find_damage, read_manifest, sharing
from trainkeel.state import FolderState, Snapshot, State, load_part, read_tree

log = logging.getLogger(__name__)
ABOUT = "config.json"
CHECKPOINT, EXPORT = "trainkeel-checkpoint", "trainkeel-export"
Ranking = tuple[str, Literal["min", "max"]]  # A metric, and which way is better.
Buffers = dict[str, dict[str, Any]]  # Copies of tensors, by part and key.


class Checkpoint:
    """One checkpoint or export, to read. `open_checkpoint` finds one that verifies."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    @cached_property
    def about(self) -> dict[str, Any]:
        """Its `step`, `parts`, `metrics`, `config` and `info`; empty if they cannot be read."""
        try:
            return dict(json.loads((self.path / ABOUT).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def step(self) -> int:
        named = re.fullmatch(r"step_(\d+)", self.path.name)
        return int(named[1] if named else self.about["step"])

    def damage(self, unread: Collection[str] = ()) -> str | None:
        """What is wrong with it, or None if it verifies."""
        return find_damage(self.path, unread) or (None if "parts" in self.about else "it is not a checkpoint")

    def score(self, ranking: Ranking | None) -> float:
        """Higher is better; −inf if the metric was not measured at its step."""
        return score(self.about.get("metrics", {}), ranking)

    def __contains__(self, name: str) -> bool:
        return name in self.about["parts"]

    def read(self, name: str) -> Any:
        """The state dict of one part."""
        self._require([name])
        return read_tree(self.path, name)

    def load_into(self, state: State, sharded: bool = False) -> None:
        """With `sharded`, every rank calls it and reads only its shards."""
        self._require(state)
        for name, part in state.items():
            if isinstance(part, FolderState):
                part.load_from((self.path / name).absolute())
            elif isinstance(part, dict):
                saved = self.read(name)
                self._require((f"{name}.{key}" for key in part), [f"{name}.{key}" for key in saved])
                part.update(saved)
            else:
                load_part(self.path, name, part, sharded)

    def _require(self, names: Iterable[str], saved: Iterable[str] | None = None) -> None:
        if missing := sorted(set(names) - set(self.about["parts"] if saved is None else saved)):
            raise UserError(f"{self.path} holds no state for {', '.join(missing)}")


def score(metrics: Mapping[str, Any], ranking: Ranking | None) -> float:
    value = metrics.get(ranking[0]) if ranking else None
    if ranking is None or not isinstance(value, int | float) or not math.isfinite(value):
        return -math.inf
    return value if ranking[1] == "max" else -value


class Checkpoints:
    """A folder of checkpoints that keeps the newest `keep` and the best. Every rank calls `save` and `restore`."""

    def __init__(
        self, folder: PathLike, keep: int = 2, ranking: Ranking | None = None, ranks: Ranks | None = None
    ) -> None:
        self.folder, self.keep, self.ranking, self.ranks = Path(folder), max(keep, 1), ranking, ranks or Ranks()
        self._buffers: Buffers = {}
        self._writing: Future[None] | None = None

    def all(self) -> list[Checkpoint]:
        """Oldest first, not verified."""
        paths = (path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)

    def best(self) -> Checkpoint | None:
        """Of equals, the newest; None if none has the ranking's metric."""
        ranked = (checkpoint for checkpoint in reversed(self.all()) if checkpoint.score(self.ranking) > -math.inf)
        return max(ranked, key=lambda checkpoint: checkpoint.score(self.ranking), default=None)

    def latest(self) -> Checkpoint | None:
        """The newest that verifies. It is an error if there are some and none does."""
        self.wait()
        return self.ranks.on_main(lambda: _first_intact(self.all()[::-1], self.folder))

    def save(
        self,
        step: int,
        state: State,
        metrics: Mapping[str, float] | None = None,
        *,
        background: bool = False,
        **about: Any,
    ) -> None:
        """Write the checkpoint of `step`, and only then prune. `about` adds plain values to its description.

        Args:
            background: Return once the tensors are copied, and let a thread write them. `wait` for it at the end.
        """
        self.wait()
        about = {"step": step, "metrics": metrics or {}, "ranking": self.ranking, "processes": self.ranks.size, **about}
        target, buffers = self.folder / f"step_{step:08d}", self._buffers if background else None
        # The two newest share no file, so that one can stand in for the other.
        *_, older, newest = None, None, *(checkpoint.path for checkpoint in self.all())
        with sharing(older, newest) if self.keep > 1 else sharing(newest):
            seal = _begin(target, CHECKPOINT, state, about, self.ranks, buffers)

        def finish() -> None:
            seal()
            self._prune()

        if not background:
            self.ranks.on_main(finish)
        elif self.ranks.is_main:
            pool = ThreadPoolExecutor(1, "checkpoint")
            self._writing = pool.submit(finish)
            pool.shutdown(wait=False)

    @property
    def failed(self) -> bool:
        """On rank 0, whether `wait` would raise."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self, alone: bool = False) -> None:
        """Return when the last save is on the disk, or raise its error. Every rank calls it, unless `alone`."""
        (Ranks() if alone else self.ranks).on_main(self._join)

    def _join(self) -> None:
        if self._writing is not None:
            self._writing.exception()  # If Ctrl-C ends this wait, the next one takes it up.
            writing, self._writing = self._writing, None
            writing.result()

    def restore(self, state: State, checkpoint: Checkpoint | None = None) -> int:
        """Load `checkpoint`, by default the latest, into the state. Returns its step, or 0 if there is none."""
        checkpoint = checkpoint or self.latest()
        if checkpoint is not None:
            self.ranks.on_all(lambda: checkpoint.load_into(state, self.ranks.sharded))
        step = checkpoint.step if checkpoint else 0
        self.ranks.on_main(lambda: self._clear_after(step))
        return step

    def _clear_after(self, step: int) -> None:
        clear_temporaries(self.folder)
        for path in (checkpoint.path for checkpoint in self.all() if checkpoint.step > step):
            # Set aside, not deleted: the weights in it may still be whole.
            copies = len(list(self.folder.glob(f"damaged*-{path.name}")))
            path.rename(path.with_name(f"damaged{copies or ''}-{path.name}"))
        self._prune()

    def _prune(self) -> None:
        best = self.best()
        for checkpoint in self.all()[: -self.keep]:
            if best is None or checkpoint.step != best.step:
                remove_folder(checkpoint.path)


def _begin(
    target: Path, kind: str, state: State, about: Mapping[str, Any], ranks: Ranks, buffers: Buffers | None = None
) -> Callable[[], None]:
    """Do the share of a save that needs all ranks and the live state, and return the rest, for rank 0."""
    for name in state:
        if not re.fullmatch(r"[\w-]+", name) or f"{name}.json" in (ABOUT, MANIFEST):
            raise ValueError(f"{name!r} cannot name a part: use letters, digits, _ and -, and not config or manifest")
    description, snapshots = to_json({**about, "parts": list(state)}, indent=1), list[Snapshot]()

    def own_files(folder: Path) -> None:
        for name, part in state.items():
            if isinstance(part, FolderState):
                (folder / name).mkdir(exist_ok=True)
                part.save_to(folder / name)
            elif ranks.is_main or ranks.sharded:
                kept = buffers.setdefault(name, {}) if buffers is not None and ranks.is_main else None
                snapshots.append(Snapshot(name, part if isinstance(part, dict) else part.state_dict(), kept))

    def shards(folder: Path) -> None:
        for snapshot in snapshots:
            snapshot.write_shards(folder)

    def rest(folder: Path) -> None:
        for snapshot in snapshots:
            snapshot.write(folder)
        (folder / ABOUT).write_text(description)

    draft = Draft(target, ranks)
    draft.fill(own_files)
    if ranks.sharded:  # Apart, so that no rank waits in a collective for one that has failed.
        draft.fill(shards)
    return lambda: draft.seal(kind, rest)


def _first_intact(candidates: list[Checkpoint], folder: Path, unread: Collection[str] = ()) -> Checkpoint | None:
    skipped: list[str] = []
    for checkpoint in candidates:
        if (damage := checkpoint.damage(unread)) is None:
            for line in skipped:
                log.warning("skipped the damaged checkpoint %s", line)
            return checkpoint
        skipped.append(f"{checkpoint.path.name} ({damage})")
    if skipped:
        raise UserError(f"no checkpoint in {folder} verifies: {'; '.join(skipped)}")
    return None


def run_checkpoints(run: Path) -> Checkpoints:
    """The checkpoints of a run folder, ranked as the newest of them says."""
    store = Checkpoints(run / "checkpoints")
    store.ranking = next((c.about["ranking"] for c in store.all()[::-1] if "ranking" in c.about), None)
    return store


def open_checkpoint(path: PathLike, which: str | int = "best", unread: Collection[str] = ()) -> Checkpoint:
    """Verify and open an export, a checkpoint, or one of a run's checkpoints.

    Args:
        path: Also `OWNER/NAME`, an export on the Hugging Face Hub.
        which: For a run: `best` (the last, if the run ranks none), `last`, or a step.
        unread: Parts with folders of their own that the caller will not read. They need not verify, or be there.
    """
    path = local_folder(path)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    if (path / "checkpoints").is_dir():
        store = run_checkpoints(path)
        found = store.all()[::-1]
        if which == "best":
            found.sort(key=lambda checkpoint: -checkpoint.score(store.ranking))
        if which in ("best", "last") and (checkpoint := _first_intact(found, store.folder, unread)):
            return checkpoint
        steps = {str(checkpoint.step): checkpoint.path for checkpoint in found}
        if str(which) not in steps:
            there = f"choose best, last or a step: {', '.join(steps)}" if steps else "it has saved none yet"
            raise UserError(f"{path} has no checkpoint {which!r}; {there}")
        path = steps[str(which)]
    elif not (path / MANIFEST).exists():
        raise UserError(f"{path} is not a run folder, a checkpoint or an export")
    if damage := Checkpoint(path).damage(unread):
        raise UserError(f"{path} is damaged: {damage}")
    if which not in ("best", "last") and str(which) != str(Checkpoint(path).step):
        raise UserError(f"{path} holds only step {Checkpoint(path).step}, not {which}")
    return Checkpoint(path)


def write_export(folder: PathLike, state: State, **about: Any) -> Path:
    """Write weights and their description for sharing. It replaces an earlier export, and nothing else."""
    folder = check_output(folder, folder=True)
    if folder.exists():
        kind, files = read_manifest(folder) or ("", {})
        ours = {MANIFEST, *files} if kind == EXPORT else set()
        if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
            raise UserError(f"{folder} holds {others[0]}, which is no part of an export; choose an empty folder")
    _begin(folder, EXPORT, state, about, Ranks())()
    return folder
