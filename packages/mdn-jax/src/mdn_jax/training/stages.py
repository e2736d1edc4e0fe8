"""The order of a run's stages, and the rate within each. It depends on the validation losses only."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import TrainConfig
from trainkeel.config import as_count

Name = Literal["plain", "residual", "main", "single", "copula", "done"]


@dataclass
class Course:
    """Where a run stands.

    `plain` and `residual` are short trials, whose winner goes on as `main`. If that overfits early, `single` tries one
    component in the time that is left. `copula` is the second stage of that model.
    """

    stage: Name
    began: int = 0  # The step at which the current learner's schedule starts.
    stale: int = 0  # Steps since its validation loss improved.
    stage_best: float = math.inf
    plain_best: float = math.inf  # What the first trial reached.
    best: float = math.inf  # Of the weights that are kept.

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def enter(self, stage: Name, step: int) -> None:
        self.stage, self.began, self.stale, self.stage_best = stage, step, 0, math.inf
        if stage == "copula":
            self.best = math.inf

    def record(self, loss: float) -> bool:
        """Whether these are the best weights so far."""
        self.stale = 0 if loss < self.stage_best else self.stale + 1
        self.stage_best, best = min(self.stage_best, loss), self.best
        self.best = min(best, loss)
        return loss < best


@dataclass(frozen=True)
class Timetable:
    config: TrainConfig
    has_copula: bool
    updates: int  # Per step.

    @property
    def first_end(self) -> int:
        """The last step of the joint mixture, or of the marginals."""
        steps = self.config.run.steps
        return max(1, min(steps - 1, round(steps * (1 - self.config.model.copula.share)))) if self.has_copula else steps

    def first_stage(self) -> Name:
        undecided = self.config.model.residual is None and self.config.run.init_from is None
        return "plain" if undecided and self.first_end >= 3 * self.config.optimizer.trial_steps else "main"

    def next_stage(self, course: Course, step: int) -> Name:
        """What follows `step`; the course's own stage if that goes on."""
        optimizer, stage = self.config.optimizer, course.stage
        if stage in ("plain", "residual"):
            over = step - course.began >= optimizer.trial_steps
            return stage if not over else "residual" if stage == "plain" else "main"
        stalled = 0 < optimizer.patience <= course.stale
        if stage == "copula":
            return "done" if stalled else stage
        if stalled and stage == "main" and self.config.model.components != 1 and 2 * step <= self.first_end:
            return "single"
        if self.has_copula and (stalled or step >= self.first_end):
            return "copula"
        return "done" if stalled else stage

    def rates(self, course: Course, step: int) -> dict[str, NDArray[Any]]:
        """The `lr` and `ema` of each update in a step."""
        optimizer, copula = self.config.optimizer, course.stage == "copula"
        count = (step - 1 - course.began) * self.updates + np.arange(self.updates)
        lr = optimizer.copula_lr if copula and optimizer.copula_lr is not None else optimizer.lr
        total = max((self.config.run.steps if copula else self.first_end) - course.began, 1) * self.updates
        rate = lr * np.minimum(1, (count + 1) / (as_count(optimizer.warmup, total) + 1))
        if optimizer.schedule == "cosine":
            rate *= 0.01 + 0.99 * np.cos(np.pi / 2 * np.minimum(count / total, 1)) ** 2
        decay = 0.5 ** (1 / optimizer.ema_half_life) if optimizer.ema_half_life else 0.0
        ema = np.minimum(decay, (count + 1) / (count + 10))  # A young average forgets faster.
        return {"lr": rate.astype(np.float32), "ema": ema.astype(np.float32)}
