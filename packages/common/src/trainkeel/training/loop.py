"""The one training loop."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from trainkeel.checkpoints.serialization import State
from trainkeel.config.run_keys import HasRun
from trainkeel.errors import RunError, UserError
from trainkeel.io.atomic import PathLike, write_json
from trainkeel.logs.metrics import scalars
from trainkeel.logs.phases import phase
from trainkeel.logs.progress import Progress
from trainkeel.notebook.results import as_table
from trainkeel.ranks import Ranks
from trainkeel.report import write_report
from trainkeel.scopes import restores_settings
from trainkeel.seeding import seed_globals
from trainkeel.training.profiler import Profiler
from trainkeel.training.run import Run

log = logging.getLogger(__name__)
SLOW_EVALUATION_SECONDS = 10.0
MAX_UNSAVED_SECONDS = 60.0


class Trainer(ABC):
    """What a package gives to `fit`: its state, a training step and, optionally, an evaluation.

    Attributes:
        state: Everything that changes during training, by the names of its parts.
        ranks: The processes that train together.
        info: Plain values that checkpoints carry besides the config, such as class names.
        identity: Fingerprints of the data, by config key. A run refuses to continue with different ones.
        metric_modes: The metrics that can rank checkpoints, each with "min" or "max" for the better direction.
        shardable: Whether the trainer supports `run.strategy=fsdp`.
        fault: An error that a step sets on all ranks while the state is intact. The loop saves and then raises it.
    """

    state: State
    ranks: Ranks = Ranks()
    info: Mapping[str, Any] = {}
    identity: Mapping[str, str] = {}
    metric_modes: Mapping[str, Literal["min", "max"]] = {}
    shardable: bool = False
    fault: Exception | None = None

    @abstractmethod
    def step(self, step: int) -> Mapping[str, Any]:
        """Do one training step.

        Args:
            step: The step's number, from 1.

        Returns:
            Numbers to log, by name. Leave tensors on their device, since the loop reads them only when it logs a row.
        """

    def counters(self) -> Mapping[str, Any]:
        """Report values to log as they are, such as running totals, instead of averaged over the logging window.

        Returns:
            Numbers by name, the same on every rank.
        """
        return {}

    def evaluate(self, step: int) -> Mapping[str, Any]:
        """Evaluate the model without changing the training state.

        A signal may end this method at any line with a KeyboardInterrupt, after which the state is saved. So undo any
        temporary change in a `finally`.

        Args:
            step: The step that has just been completed.

        Returns:
            Numbers and media by name, the same on every rank.
        """
        return {}

    def initialise(self) -> None:  # noqa: B027
        """Set up a new run, for example from `run.init_from`, before its folder is made. A continued run skips this."""

    def prepare(self, folder: Path | None) -> None:  # noqa: B027
        """Get ready to train, after the state is restored and the folder is locked.

        Args:
            folder: The run folder, whose `cache` folder the trainer may fill, or None if nothing is written.
        """

    def done(self) -> bool:
        """Decide on stopping early.

        Returns:
            Whether the state says that training is over before `run.steps`.
        """
        return False

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        """Add to the run's results. Only rank 0 calls this, as the command ends.

        Args:
            folder: The run folder, or None if nothing is written.

        Returns:
            Further entries for results.json.
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Shut down workers and environments. `fit` calls this however it ends."""


class _Window:
    """The values of the steps since the last logged row. They are saved, so that a resume does not change the row."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.values: dict[str, list[float]] = {}
        self._unread: list[tuple[int, dict[str, Any]]] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        self._unread.append((step, {k: v.detach() if hasattr(v, "detach") else v for k, v in values.items()}))

    def read(self) -> None:
        """Wait for the device, average over ranks, and stop at a loss or a gradient that is not finite."""
        with phase("device wait"):
            unread, self._unread = [(step, scalars(values)) for step, values in self._unread], []
            gathered = self.ranks.gather(unread)
        for of_ranks in zip(*gathered, strict=True):
            step, rows = of_ranks[0][0], [row for _, row in of_ranks]
            for name in dict.fromkeys(name for row in rows for name in row):
                value = _mean([row[name] for row in rows if name in row])
                if ("loss" in name or "gradient_norm" in name) and not math.isfinite(value):
                    raise _diverged(name, value, step)
                self.values.setdefault(name, []).append(value)

    def take_means(self) -> dict[str, float]:
        self.read()
        values, self.values = self.values, {}
        return {name: _mean(series) for name, series in values.items()}

    def state_dict(self) -> dict[str, list[float]]:
        return self.values

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.values = state


class _SaveBeforeEvaluation:
    """Decides whether to save the step before an evaluation.

    A checkpoint is normally written after the evaluation. If a slow evaluation fails, or the job is killed during it,
    all training since the last checkpoint is lost.
    """

    def __init__(self) -> None:
        self.saved_at = time.monotonic()
        self.evaluation = math.inf  # The last evaluation's seconds. The first one counts as slow.

    def is_due(self) -> bool:
        return self.evaluation > SLOW_EVALUATION_SECONDS and time.monotonic() - self.saved_at > MAX_UNSAVED_SECONDS


def _diverged(name: str, value: float, step: int) -> RunError:
    return RunError(f"{name} is {value} at step {step}; nothing since was saved. Try a lower learning rate")


def _mean(values: list[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else sum(values)


@restores_settings
def fit(trainer: Trainer, config: HasRun, out: PathLike | None = None) -> dict[str, Any]:
    """Train, or continue the run in `out`, until `run.steps`.

    `run.patience` and `trainer.done()` finish the run early. `run.max_minutes` and a signal stop it unfinished.

    Args:
        trainer: Supplies the state, the step and the evaluation.
        config: A dataclass whose field `run` is a `RunConfig`.
        out: The run folder. With None, nothing is written.

    Returns:
        What results.json holds: the `step`, the `status` (finished, out of time or interrupted), the last step's
        `metrics`, the `best` checkpoint's step and value, and the trainer's own `results`. If `run.patience` has
        finished the run, `stopped_early` is True. A notebook displays this dict as a table.

    Raises:
        UserError: If the run in `out` cannot continue with this config or this data.
        RunError: If a loss is not finite, a data worker dies or a checkpoint cannot be written.
        KeyboardInterrupt: After Stop in a notebook, once the run is saved.

    Example:
        >>> import dataclasses
        >>> from trainkeel import RunConfig
        >>> @dataclasses.dataclass
        ... class Config:
        ...     run: RunConfig = RunConfig(steps=3, log_every=1)
        >>> class Halving(Trainer):
        ...     state = {"model": {"x": 8.0}}
        ...     def step(self, step):
        ...         self.state["model"]["x"] /= 2
        ...         return {"loss": self.state["model"]["x"]}
        >>> results = fit(Halving(), Config())
        >>> results["status"], results["metrics"]["loss"]
        ('finished', 1.0)
    """
    ranks, window = trainer.ranks, _Window(trainer.ranks)
    state = {**trainer.state, "log_window": window}
    about: dict[str, Any] = {"info": trainer.info, "identity": trainer.identity, "metric_modes": trainer.metric_modes}
    with closing(trainer), ranks.activated():
        if config.run.strategy == "fsdp" and not trainer.shardable:
            raise UserError("run.strategy=fsdp is for large models, and this command does not shard its own; use ddp")
        run = Run(out, config, ranks=ranks, **about)
        if not ranks.on_main(lambda: bool(run.checkpoints and run.checkpoints.all())):
            trainer.initialise()
        with run:
            step = run.restore(state)
            if run._unevaluated or not _is_over(trainer, run, step):
                with run.interruptible():
                    trainer.prepare(run.folder)
            if run._unevaluated:
                _catch_up(trainer, run, state, step)
            if not _is_over(trainer, run, step) and not run._unevaluated:
                step = _train(trainer, run, state, window, step)
            run._raise_fault()
            finished = _is_over(trainer, run, step) and not run._unevaluated
            return as_table(ranks.on_main(lambda: _conclude(trainer, run, step, finished)))


def _is_over(trainer: Trainer, run: Run, step: int) -> bool:
    return step >= run.config.run.steps or trainer.done() or run._patience.is_spent


def _train(trainer: Trainer, run: Run, state: State, window: _Window, start: int) -> int:
    """Run the steps after `start`: train, log, evaluate and save. Return the last step that was completed."""
    config, early_save = run.config.run, _SaveBeforeEvaluation()
    title = run.folder.name if run.folder else "training"
    note = ""  # The value that is shown beside the progress bar.
    timed, seconds = 0, 0.0  # The steps since the last row, and the time that they took.
    steps = range(start + 1, config.steps + 1)
    profiler = Profiler(config.profile if run.ranks.is_main else 0, steps, run.folder)
    with Progress(title, config.steps, start, show=run.ranks.is_main) as progress, profiler:
        for step in steps:
            profiler.before(step)
            began = time.perf_counter()
            run.seed(step)
            with phase("step"):
                window.add(step, trainer.step(step))
            last = step == config.steps or trainer.done()
            evaluate = last or _due(step, config.eval_every)
            means = window.take_means() if evaluate or _due(step, config.log_every) else None
            timed += 1
            seconds += time.perf_counter() - began
            row = {}
            if means is not None:
                row = {**means, **trainer.counters(), "time/steps_per_second": timed / seconds}
                note = next((f"{name} {value:.4g}" for name, value in means.items()), "")
                timed, seconds = 0, 0.0
            if row and (trainer.fault or not evaluate):
                run.log(step, row)
            if trainer.fault:
                window.read()
                run.save(step, state)
                log.info("saved step %d; the same command continues from there", step)
                raise trainer.fault
            if last:
                profiler.finish()  # The final evaluation and save would outweigh the steps of a short run.
            stop = run.should_stop()
            if evaluate:
                began = time.perf_counter()
                _evaluate(trainer, run, step, row)
                early_save.evaluation = time.perf_counter() - began
                stop = stop or run._unevaluated
                last = last or run._patience.is_spent
            elif stop:
                # The last weights are scored too. The scores are not logged, so the logs equal an uninterrupted run's.
                _evaluate(trainer, run, step, None)
            save = last or stop or _due(step, config.save_every) or (evaluate and run.is_best())
            if not save and config.save_every and (step + 1 == config.steps or _due(step + 1, config.eval_every)):
                save = run.ranks.on_main(early_save.is_due)
                run.metrics = {}  # The clock decides on this save, so it must not compete for the best.
            if save:
                window.read()
                with phase("checkpoint"):
                    run.save(step, state, background=config.save_in_background and not (last or stop))
                early_save.saved_at = time.monotonic()
            elif means is not None:
                run.flush()
            progress.update(step, note)
            if last or stop:
                break
    return step


def _evaluate(trainer: Trainer, run: Run, step: int, row: Mapping[str, Any] | None) -> None:
    """Evaluate, and log the values after the step's `row`; without a row, they only describe the checkpoint.

    If a signal interrupts the evaluation, the training metrics are stored in the checkpoint instead. The resumed run
    logs them and repeats the evaluation.
    """
    # An evaluation has its own seed, so that it gives the same values if it is put off to the next start.
    seed_globals(run.config.run.seed, "evaluation", step, run.ranks.rank)
    with phase("evaluation"):
        values = run._unless_stopped(lambda: trainer.evaluate(step))
    if row is not None:
        run.log(step, row, history=values is not None)
        run._unevaluated = values is None
    if values is None:
        return
    run.log(step, values, history=row is not None)
    if run.ranking and math.isnan(value := run.metrics.get(run.ranking[0], 0)):
        raise _diverged(run.ranking[0], value, step)
    if row is not None and run._patience.limit:
        run._patience.count(step, run.ranks.on_main(lambda: run.metrics))  # All ranks must end at the same step.
    if found := scalars(values):
        log.info("step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in found.items()))


def _catch_up(trainer: Trainer, run: Run, state: State, step: int) -> None:
    """Run the evaluation that a stop has put off, if it is still due, and save its step again with the values."""
    row = {name: math.nan if value is None else value for name, value in run.metrics.items()}  # JSON has no NaN.
    config = run.config.run
    if step >= config.steps or trainer.done() or _due(step, config.eval_every):
        _evaluate(trainer, run, step, row)
    else:  # The user may have turned off an evaluation that fails, or that takes too long.
        run.log(step, row)
        run._unevaluated = False
    if not run._unevaluated:
        run.save(step, state)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _conclude(trainer: Trainer, run: Run, step: int, finished: bool) -> dict[str, Any]:
    """Write results.json and the report, and return the results."""
    stopped = "interrupted" if run.signal else "out of time"
    status = "finished" if finished else stopped
    results: dict[str, Any] = {"step": step, "status": status, "metrics": run.metrics, "best": None}
    if run.signal and not finished:
        results["signal"] = run.signal
    if finished and run.ranking and run._patience.is_spent and step < run.config.run.steps:
        results["stopped_early"] = True
        log.info("%s has stopped improving; a larger run.patience continues the run", run.ranking[0])
    if run.checkpoints and run.ranking:
        if best := run.checkpoints.best():
            name = run.ranking[0]
            results["best"] = {"step": best.step, "metric": name, "value": best.about["metrics"][name]}
        elif finished:
            log.warning("run.best_metric=%s was never logged, so the last checkpoint counts as best", run.ranking[0])
    results |= trainer.results(run.folder)
    if run.folder:
        write_json(run.folder / "results.json", results)
        if "signal" not in results:  # After a signal, the job may be killed soon.
            log.info("report: %s", write_report([run.folder]))
    log.info("%s at step %d%s", status, step, "" if finished else "; the same command continues the run")
    return results
