"""`run.patience`, which ends a run whose ranking metric has stopped improving."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkeel.checkpoints.checkpoint import Ranking, score
from trainkeel.config.run_keys import RunConfig
from trainkeel.errors import UserError
from trainkeel.logs.metrics import read_metrics


class Patience:
    """Counts the evaluations since the best one.

    Only those at multiples of `run.eval_every` count. A stop or the end of a shorter run adds an evaluation that an
    undisturbed run does not have.

    Raises:
        UserError: If `run.patience` is set, but the run has no metric to watch or never evaluates on its way.
    """

    def __init__(self, config: RunConfig, ranking: Ranking | None) -> None:
        if config.patience and ranking is None:
            raise UserError(f"run.patience={config.patience} needs a metric to watch; set run.best_metric")
        if config.patience and not config.eval_every:
            raise UserError(f"run.patience={config.patience} counts evaluations, so run.eval_every cannot be 0")
        self.limit, self._every, self._ranking = config.patience, config.eval_every, ranking
        self._best = -math.inf  # A score, for which higher is better.
        self._stale = 0

    @property
    def is_spent(self) -> bool:
        """Whether the run should end."""
        return 0 < self.limit <= self._stale

    def count(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Take note of a step's metrics. A tie is no improvement."""
        if not self.limit or self._ranking is None or step % self._every or self._ranking[0] not in metrics:
            return
        found = score(metrics, self._ranking)
        self._stale = 0 if found > self._best else self._stale + 1
        self._best = max(self._best, found)

    def metadata(self) -> dict[str, Any]:
        """Return what a checkpoint records. This is no part of its state, which older checkpoints would then lack."""
        return {"patience": {"best": self._best, "stale": self._stale}} if self.limit else {}

    def restore(self, about: Mapping[str, Any], folder: Path) -> None:
        """Take up a checkpoint's count. If it kept none for this metric, count the evaluations in the folder's log."""
        if not self.limit:
            return
        if "patience" in about and tuple(about["ranking"]) == self._ranking:
            best, self._stale = about["patience"]["best"], about["patience"]["stale"]
            self._best = -math.inf if best is None else best  # JSON has no infinity.
            return
        last_evaluated = about["step"] - 1 if about.get("unevaluated") else about["step"]
        for row in read_metrics(folder):
            if row["step"] <= last_evaluated:
                self.count(row["step"], row)
