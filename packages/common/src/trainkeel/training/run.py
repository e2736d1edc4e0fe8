"""The run folder, whose config, logs and checkpoints always agree with each other."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from trainkeel.checkpoints.checkpoint import Ranking, score
from trainkeel.checkpoints.manager import Checkpoints
from trainkeel.checkpoints.read_locks import release_all
from trainkeel.checkpoints.serialization import State
from trainkeel.config.run_keys import HasRun, RunConfig
from trainkeel.config.schema import flatten, to_dict, to_yaml
from trainkeel.errors import RunError, UserError, suggestion
from trainkeel.io.atomic import PathLike, atomic_file, check_output, clear_temporaries
from trainkeel.io.ownership import LOCK, MANIFEST, METRICS, RUN_CONTENTS, has_checkpoint_manifest, is_run_folder
from trainkeel.logs.metrics import MetricLogger, read_metrics, scalars
from trainkeel.logs.profiles import PROFILES
from trainkeel.logs.wandb import WandbLogger, import_wandb
from trainkeel.notebook.kernel import notebook_shell
from trainkeel.ranks import Ranks
from trainkeel.seeding import seed_globals
from trainkeel.signals import Interrupted, Signals, WorkerLost
from trainkeel.training.patience import Patience
from trainkeel.training.process import lock_folder
from trainkeel.training.resume import Settings, apply_new_settings, check_changes, optimizer_settings

log = logging.getLogger(__name__)
CONTENTS = [name for name in (*RUN_CONTENTS, "report.html", MANIFEST) if name != LOCK]  # A new run finds none of these.


class Run:
    """A context for your own training loop. It locks the run folder and turns Ctrl-C and SIGTERM into `should_stop`.

    Call `restore` first. Every rank makes every call, and only rank 0 writes. In a notebook, leaving the context after
    Stop raises KeyboardInterrupt, so that the rest of the cell does not run.

    Args:
        out: The run folder. With None, nothing is written.
        config: A dataclass whose field `run` is a `RunConfig`.
        ranks: The processes that train together. The default is this process alone. A `Runtime` is activated inside
            the context.
        info: Plain values that checkpoints carry besides the config, such as class names.
        identity: Fingerprints of the data, by config key. A run refuses to continue with different ones.
        metric_modes: The metrics that can rank checkpoints, each with "min" or "max" for the better direction.

    Raises:
        UserError: If the folder is in use by another run, or holds another tool's files.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass
        ... class Config:
        ...     run: RunConfig = RunConfig(steps=3)
        >>> state = {"counter": {"total": 0}}
        >>> with Run("run", Config()) as run:
        ...     for step in range(run.restore(state) + 1, 4):
        ...         state["counter"]["total"] += step
        ...         run.log(step, state["counter"])
        ...         run.save(step, state)
        >>> read_metrics("run")[-1]
        {'step': 3, 'total': 6}
    """

    def __init__(
        self,
        out: PathLike | None,
        config: HasRun,
        *,
        ranks: Ranks | None = None,
        info: Mapping[str, Any] | None = None,
        identity: Mapping[str, str] | None = None,
        metric_modes: Mapping[str, Literal["min", "max"]] | None = None,
    ) -> None:
        self.folder = None if out is None else check_output(out, folder=True)
        if self.folder is not None and not is_run_folder(self.folder):
            check_output(self.folder, folder=True, inputs=_data_paths(config, identity or {}))
        self.config, self.ranks = config, ranks or Ranks()
        self.ranking = _ranking(config.run, metric_modes or {})
        self._patience = Patience(config.run, self.ranking)
        if self.folder is not None and config.run.profile:
            check_output(self.folder / PROFILES, folder=True)
        self.checkpoints = None
        if self.folder is not None:
            self.checkpoints = Checkpoints(self.folder / "checkpoints", config.run.keep, self.ranking, self.ranks)
        self.metrics: dict[str, float] = {}  # The metrics of the step that was logged last.
        self.signal: int | None = None  # The signal that stopped the run, on any rank.
        self._info, self._identity = info or {}, identity or {}
        self._logger: MetricLogger | None = None
        self._wandb: WandbLogger | None = None
        if config.run.wandb:
            import_wandb()  # A missing library is reported before anything is written.
        self._settings: Settings | None = None
        self._step = 0
        self._fault: str | None = None  # What stopped the run on any rank, and is raised once it has saved.
        self._unevaluated = False  # Whether a stop has put off the evaluation and the row of `_step`.

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.ranks.on_main(lambda: self._claim(stack))
            stack.enter_context(self.ranks.activated())
            self._signals = stack.enter_context(Signals())
            self._stack, self._began = stack.pop_all(), time.monotonic()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            if error[0] is None:
                self.wait()  # The lock must outlive the writer.
                self._raise_fault()
                if signal.SIGINT in self._signals.received and notebook_shell() is not None:
                    raise KeyboardInterrupt
            elif self.checkpoints is not None:
                try:
                    self.checkpoints.wait(alone=True)  # The other ranks may be gone.
                except RunError as second:
                    log.error("%s", second)

    def _claim(self, stack: ExitStack) -> None:
        """Create and lock the folder, unless it holds another tool's files."""
        if self.folder is None:
            return
        taken = [name for name in CONTENTS if (self.folder / name).exists()]
        if taken and not is_run_folder(self.folder):
            raise UserError(f"{self.folder} holds {taken[0]} but is not a run folder; choose another --out")
        self.folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_folder(self.folder))
        release_all(self.folder / "checkpoints")
        self._undo_half_a_replacement()

    def _undo_half_a_replacement(self) -> None:
        """Bring back the newest checkpoint if a kill came between the two renames that save its step again."""
        assert self.checkpoints is not None
        newest = max((checkpoint.step for checkpoint in self.checkpoints.all()), default=-1)
        for path in self.checkpoints.folder.glob("replaced*-step_*"):
            step = path.name.rpartition("_")[2]
            if step.isdecimal() and int(step) > newest and has_checkpoint_manifest(path):
                path.rename(path.with_name(f"step_{step}"))
                newest = int(step)

    def restore(self, state: State) -> int:
        """Load the newest checkpoint that verifies, and cut the logs back to its step.

        Args:
            state: The objects to restore, by the names of their parts.

        Returns:
            The checkpoint's step, or 0 for a new run.

        Raises:
            UserError: If a fixed key or the data has changed, or if all checkpoints are damaged.
        """
        self._settings = optimizer_settings(state)
        if self.checkpoints is None:
            return 0
        if checkpoint := self.checkpoints.latest():
            check_changes(checkpoint, self.config, self._identity, state, self.ranks.size)
        self._step = self.checkpoints.restore(state, checkpoint)
        if checkpoint:
            apply_new_settings(state, checkpoint.about.get("optimizers", {}), self._settings)
            self.metrics = checkpoint.about["metrics"]
            self._unevaluated = checkpoint.about.get("unevaluated", False)
            self._patience.restore(checkpoint.about, self.checkpoints.folder.parent)
            log.info("%s is at step %d", self.folder, self._step)
        self.ranks.on_main(self._open_logs)
        return self._step

    def _open_logs(self) -> None:
        assert self.folder is not None and self.checkpoints is not None
        results = self.folder / "results.json"
        if not self.checkpoints.all() and results.exists() and read_metrics(self.folder):
            problem = f"holds the {METRICS} and the results of a run whose checkpoints are gone"
            raise UserError(f"{self.folder} {problem}; to start a new run, choose another --out")
        # The event file comes first, since it marks the folder as a run's.
        logged = self._step - 1 if self._unevaluated else self._step
        self._logger = self._stack.enter_context(MetricLogger(self.folder, logged))
        self.checkpoints.folder.mkdir(exist_ok=True)
        clear_temporaries(self.folder)
        clear_temporaries(self.checkpoints.folder)
        self.checkpoints._set_aside_after(self._step)
        trains = self._step < self.config.run.steps
        if trains:
            results.unlink(missing_ok=True)
        if trains or not (self.folder / "config.yaml").exists():
            with atomic_file(self.folder / "config.yaml") as file:
                file.write(to_yaml(self.config).encode())
        if self.config.run.wandb and (trains or self._unevaluated):
            self._wandb = wandb = WandbLogger(self.folder, self.config.run.wandb, to_dict(self.config))
            self._stack.push(lambda error, *_: wandb.close(failed=error is not None))

    def seed(self, step: int) -> None:
        """Seed the global generators from the run's seed, the step and the rank.

        Args:
            step: The step that is about to begin.
        """
        seed_globals(self.config.run.seed, "step", step, self.ranks.rank)

    def log(self, step: int, values: Mapping[str, Any], history: bool = True) -> None:
        """Log numbers and media.

        Args:
            step: The step that they belong to.
            values: Numbers, `Image`s, `Video`s or `Histogram`s, by name.
            history: If False, the numbers go only into this step's checkpoint, and not into the logs.
        """
        self._require_restored()
        self.metrics = (self.metrics if step == self._step else {}) | scalars(values)
        self._unevaluated = self._unevaluated and step == self._step
        self._step = step
        if self._logger and history:
            self._logger.log(step, values)
        if self._wandb and history:
            self._wandb.log(step, values)

    def flush(self, sync: bool = False) -> None:
        """End the current step's row, so that readers of the logs see it.

        Args:
            sync: Whether to wait until the logs are on the disk.
        """
        if self._logger:
            self._logger.flush(sync)

    def is_best(self) -> bool:
        """Compare the last logged step with the saved checkpoints.

        Returns:
            Whether its `run.best_metric` beats that of every checkpoint that verifies.
        """
        if (store := self.checkpoints) is None or self.ranking is None:
            return False
        store.wait()

        def compare() -> bool:
            best = store.best()
            return score(self.metrics, self.ranking) > (best.score(self.ranking) if best else -math.inf)

        return self.ranks.on_main(compare)

    def should_stop(self) -> bool:
        """Ask whether the loop should save and stop. If a data worker has died, leaving the context then raises.

        Returns:
            True after a signal, a data worker's death or `run.max_minutes`. The answer is the same on every rank.

        Raises:
            RunError: If a background save has failed.
        """
        minutes = self.config.run.max_minutes
        late = minutes is not None and time.monotonic() - self._began >= 60 * minutes
        failed = bool(self.checkpoints and self.checkpoints.failed)
        own_signal = next(iter(self._signals.received), 0)
        reports = self.ranks.gather((own_signal, late, failed, str(self._signals.fault or "")))
        any_signal, any_late, any_failed, fault = map(max, zip(*reports, strict=True))
        if any_failed:
            self.wait()
        self.signal = any_signal or None
        self._fault = fault or None
        return bool(any_signal or any_late or fault)

    def _raise_fault(self) -> None:
        if self._fault:
            raise RunError(f"{self._fault}; the same command continues the run") from self._signals.fault

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Mark long work that leaves nothing to save, such as filling a cache.

        Yields:
            Nothing. Inside the block, a signal raises KeyboardInterrupt at once.
        """
        self._signals.mode = "abort"
        try:
            yield
        finally:
            self._signals.mode = "wait"

    def _unless_stopped(self, evaluate: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """Return the values of an evaluation, or None if a signal or a dead worker has come before its end."""
        if self.signal or self._fault:
            return None
        alone = self.ranks.size == 1
        try:
            try:
                self._signals.mode = "interrupt" if alone else "agree"
                if alone and self._signals.received:
                    raise Interrupted
                return evaluate()
            finally:
                self._signals.mode = "wait"
        except Interrupted:
            pass
        except WorkerLost as error:
            if not alone:  # The other ranks are elsewhere in the evaluation, and cannot join in a save.
                raise
            self._signals.fault = error
        self.should_stop()
        return None

    def wait(self) -> None:
        """Block until the last checkpoint is on the disk."""
        if self.checkpoints is not None:
            self.checkpoints.wait()

    def save(self, step: int, state: State, background: bool = False) -> None:
        """Write a checkpoint. Call this last in a step, so that the checkpoint covers the step's logs.

        Args:
            step: The step that has just been completed.
            state: The objects to save, by the names of their parts.
            background: Whether a thread writes the files while training goes on. Leaving the context waits for it.

        Raises:
            RunError: If the files cannot be written.
        """
        self._require_restored()
        if self.checkpoints is None:
            return
        self.ranks.on_main(lambda: self.flush(sync=True))
        about: dict[str, Any] = {"info": self._info, "identity": self._identity, "optimizers": self._settings}
        about |= self._patience.metadata()
        if self._unevaluated and step == self._step:
            about["unevaluated"] = True
        metrics = self.metrics if step == self._step else {}
        self.checkpoints.save(step, state, metrics, background=background, config=to_dict(self.config), **about)

    def _require_restored(self) -> None:
        if self._settings is None:
            raise RuntimeError("call Run.restore(state) before logging or saving")


def refuse_busy(out: Path) -> None:
    """Raise now what `Run` would raise later, if another run is writing to the folder."""
    if (out / LOCK).exists():
        with lock_folder(out):
            pass


def _data_paths(config: HasRun, identity: Mapping[str, str]) -> list[str]:
    """Return the paths at the fingerprinted keys. A bare word may be the name of a data set, and does not count."""
    values = flatten(to_dict(config))
    return [value for key in identity if isinstance(value := values.get(key), str) and "/" in value]


def _ranking(config: RunConfig, modes: Mapping[str, Literal["min", "max"]]) -> Ranking | None:
    """Return the metric that ranks checkpoints and its better direction, or None if the run ranks none."""
    if (name := config.best_metric) is None:
        return None
    name = f"eval/{name}" if f"eval/{name}" in modes else name
    if config.best_mode != "auto":
        return name, config.best_mode
    if name not in modes:
        known = f"; {suggestion(name, modes)}" if modes else ""
        raise UserError(f"run.best_metric={name} is not a known metric, and run.best_mode is not min or max{known}")
    return name, modes[name]
