"""How a trial has ended, as read from its run folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainkeel.checkpoints.manager import run_checkpoints
from trainkeel.logs.metrics import read_metrics

Curve = list[tuple[int, float]]  # The steps at which a metric was logged, and its values.


@dataclass(frozen=True)
class Outcome:
    """The end of a trial. It holds all that a search needs, so the trial's run folder may then be deleted."""

    status: Literal["finished", "pruned", "failed"]
    step: int
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    curve: Curve = field(default_factory=list)
    error: str | None = None

    @property
    def value(self) -> float | None:
        """The best value that the trial has logged, or None if it has none."""
        return (max if self.mode == "max" else min)((value for _, value in self.curve), default=None)


def read_curve(run: Path, metric: str) -> Curve:
    """Return a metric's finite values.

    Only the log counts. A checkpoint may hold the scores of a step at which the clock stopped the run.
    """
    return [(row["step"], row[metric]) for row in read_metrics(run) if row.get(metric) is not None]


def finished(run: Path) -> Outcome:
    """Describe a run that has reached its end, by the metric that ranks its checkpoints."""
    ranking = run_checkpoints(run).ranking
    if ranking is None:
        return Outcome("finished", _last_step(run))
    metric, mode = ranking
    return Outcome("finished", _last_step(run), metric, mode, read_curve(run, metric))


def failed(run: Path, error: str) -> Outcome:
    """Describe a run that has stopped with an error."""
    return Outcome("failed", _last_step(run), error=error)


def _last_step(run: Path) -> int:
    return max((row["step"] for row in read_metrics(run)), default=0)
