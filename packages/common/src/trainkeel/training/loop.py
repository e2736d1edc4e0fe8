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
from trainkeel.logs.progress import Progress
from trainkeel.ranks import Ranks
from trainkeel.report import write_report
from trainkeel.seeding import seed_globals
from trainkeel.training.run import Run

log = logging.getLogger(__name__)
SLOW_EVALUATION, WORTH_SAVING = 10.0, 60.0  # In seconds.


class Trainer(ABC):
    """What a package gives the loop. `info`, `identity` and `metric_modes` are as for `Run`."""

    state: State  # Everything that changes as it trains.
    ranks: Ranks = Ranks()
    info: Mapping[str, Any] = {}
    identity: Mapping[str, str] = {}
    metric_modes: Mapping[str, Literal["min", "max"]] = {}
    shardable: bool = False  # Whether it follows `run.strategy=fsdp`.
    fault: Exception | None = None  # A step may set it, on all ranks, if the state is whole: it is saved, then raised.

    @abstractmethod
    def step(self, step: int) -> Mapping[str, Any]:
        """Do step number `step`, from 1, and return numbers. Leave tensors on their device: they are read later."""

    def counters(self) -> Mapping[str, Any]:
        """Numbers for the row being logged that are no means over its steps, such as a total; the same on all ranks."""
        return {}

    def evaluate(self, step: int) -> Mapping[str, Any]:
        """Numbers and media, the same on every rank. It must leave the training state alone.

        A signal may end it at any line with a KeyboardInterrupt, after which the state is saved. So what it changes
        for a while, it must put back in a `finally`.
        """
        return {}

    def initialise(self) -> None:  # noqa: B027
        """Called before a new run's folder is made, and not when a run continues: the place for `run.init_from`."""

    def prepare(self, folder: Path | None) -> None:  # noqa: B027
        """Called with the state restored and the folder locked: the place to fill its `cache` folder."""

    def done(self) -> bool:
        """Whether the state says that training is over, before `run.steps`."""
        return False

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        """What it adds to the run's results. Called on the main rank, as the command ends."""
        return {}

    def close(self) -> None:  # noqa: B027
        """End workers and environments."""


class _Window:
    """The values of the steps since the last row. They are state, so that a row is the same across a resume."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.values: dict[str, list[float]] = {}
        self._unread: list[tuple[int, dict[str, Any]]] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        self._unread.append((step, {k: v.detach() if hasattr(v, "detach") else v for k, v in values.items()}))

    def read(self) -> None:
        """Wait for the device, average over ranks, and stop at a loss or a gradient that is not finite."""
        unread, self._unread = [(step, scalars(values)) for step, values in self._unread], []
        for of_ranks in zip(*self.ranks.gather(unread), strict=True):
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


class _Exposure:
    """A step is saved after its evaluation, which may fail, or outlast a scheduler's notice. So save the one before."""

    def __init__(self) -> None:
        self.saved_at, self.evaluation = time.monotonic(), math.inf  # The first evaluation is unproven.

    def calls_for_a_save(self) -> bool:
        return self.evaluation > SLOW_EVALUATION and time.monotonic() - self.saved_at > WORTH_SAVING


def _diverged(name: str, value: float, step: int) -> RunError:
    return RunError(f"{name} is {value} at step {step}; nothing since was saved. Try a lower rate")


def _mean(values: list[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else sum(values)


def fit(trainer: Trainer, config: HasRun, out: PathLike | None = None) -> dict[str, Any]:
    """Train, or continue the run in `out`, until `run.steps`, `run.max_minutes`, a signal or `trainer.done()`.

    Returns:
        What results.json holds: `step`, `status` (finished, out of time or interrupted), the last step's
        `metrics` and the `best` checkpoint's step and value; and the trainer's own `results`.
    """
    ranks, window = trainer.ranks, _Window(trainer.ranks)
    state = {**trainer.state, "log_window": window}
    about: dict[str, Any] = {"info": trainer.info, "identity": trainer.identity, "metric_modes": trainer.metric_modes}
    with closing(trainer):
        if config.run.strategy == "fsdp" and not trainer.shardable:
            raise UserError("run.strategy=fsdp is for large models, and this command does not shard its own; use ddp")
        run = Run(out, config, ranks=ranks, **about)
        if not ranks.on_main(lambda: bool(run.checkpoints and run.checkpoints.all())):
            trainer.initialise()
        with run:
            step = run.restore(state)
            if run._unevaluated or (step < config.run.steps and not trainer.done()):
                with run.interruptible():
                    trainer.prepare(run.folder)
            if run._unevaluated:
                _catch_up(trainer, run, state, step)
            if step < config.run.steps and not trainer.done() and not run._unevaluated:
                step = _train(trainer, run, state, window, step)
            run._raise_fault()
            finished = (step >= config.run.steps or trainer.done()) and not run._unevaluated
            return ranks.on_main(lambda: _conclude(trainer, run, step, finished))


def _train(trainer: Trainer, run: Run, state: State, window: _Window, start: int) -> int:
    config, note, timed, seconds = run.config.run, "", 0, 0.0
    title, exposure = run.folder.name if run.folder else "training", _Exposure()
    with Progress(title, config.steps, start, show=run.ranks.is_main) as progress:
        for step in range(start + 1, config.steps + 1):
            began = time.perf_counter()
            run.seed(step)
            window.add(step, trainer.step(step))
            last = step == config.steps or trainer.done()
            evaluate = last or _due(step, config.eval_every)
            means = window.take_means() if evaluate or _due(step, config.log_every) else None
            timed, seconds = timed + 1, seconds + time.perf_counter() - began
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
            stop = run.should_stop()
            if evaluate:
                began = time.perf_counter()
                _evaluate(trainer, run, step, row)
                exposure.evaluation = time.perf_counter() - began
                stop = stop or run._unevaluated
            elif stop:
                # When time is up the last weights are scored too, outside the history, which stays a straight run's.
                _evaluate(trainer, run, step, None)
            save = last or stop or _due(step, config.save_every) or (evaluate and run.is_best())
            if not save and config.save_every and (step + 1 == config.steps or _due(step + 1, config.eval_every)):
                save = run.ranks.on_main(exposure.calls_for_a_save)
                run.metrics = {}  # The clock decides on this save, so it must not compete for the best.
            if save:
                window.read()
                run.save(step, state, background=config.save_in_background and not (last or stop))
                exposure.saved_at = time.monotonic()
            elif means is not None:
                run.flush()
            progress.update(step, note)
            if last or stop:
                break
    return step


def _evaluate(trainer: Trainer, run: Run, step: int, row: Mapping[str, Any] | None) -> None:
    """Evaluate, and log the values after the step's `row`; without a row, they only describe the checkpoint.

    If a stop ends the evaluation, the row goes into the checkpoint instead, and the next start makes up for both.
    """
    # Seeded on its own, an evaluation gives the same values when it is made up for.
    seed_globals(run.config.run.seed, "evaluation", step, run.ranks.rank)
    values = run._unless_stopped(lambda: trainer.evaluate(step))
    if row is not None:
        run.log(step, row, history=values is not None)
        run._unevaluated = values is None
    if values is None:
        return
    run.log(step, values, history=row is not None)
    if run.ranking and math.isnan(value := run.metrics.get(run.ranking[0], 0)):
        raise _diverged(run.ranking[0], value, step)
    if found := scalars(values):
        log.info("step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in found.items()))


def _catch_up(trainer: Trainer, run: Run, state: State, step: int) -> None:
    """Make the evaluation that a stop has put off, if it is still due, and save its step again with the values."""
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
    status = "finished" if finished else "interrupted" if run.signal else "out of time"
    results: dict[str, Any] = {"step": step, "status": status, "metrics": run.metrics, "best": None}
    if run.signal and not finished:
        results["signal"] = run.signal
    if run.checkpoints and run.ranking:
        if best := run.checkpoints.best():
            name = run.ranking[0]
            results["best"] = {"step": best.step, "metric": name, "value": best.about["metrics"][name]}
        elif finished:
            log.warning("run.best_metric=%s was never logged, so the last checkpoint counts as best", run.ranking[0])
    results |= trainer.results(run.folder)
    if run.folder:
        write_json(run.folder / "results.json", results)
        if "signal" not in results:  # A scheduler that sent it will not wait long.
            log.info("report: %s", write_report([run.folder]))
    log.info("%s at step %d%s", status, step, "" if finished else "; the same command continues the run")
    return results
