"""The order of a run's stages, which depends only on the validation losses, and the schedule within each."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import TrainConfig
from trainkeel.config import as_count

Name = Literal["plain", "residual", "main", "single", "copula", "done"]
AFTER_TRIAL: dict[Name, Name] = {"plain": "residual", "residual": "main"}


@dataclass
class Course:
    """The stage that a run is in, and its best validation losses so far.

    `plain` and `residual` are short trials, whose winner goes on as `main`. If that overfits early, `single` tries one
    component in the time that is left. `copula` is the second stage of the copula model.
    """

    stage: Name
    began: int = 0  # The step at which the current learner's schedule starts.
    stale: int = 0  # The number of steps since its validation loss improved.
    stage_best: float = math.inf
    plain_best: float = math.inf  # The best loss of the first trial.
    best: float = math.inf  # The loss of the weights that are kept.

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def enter(self, stage: Name, step: int) -> None:
        self.stage, self.began = stage, step
        self.stale, self.stage_best = 0, math.inf
        if stage == "copula":  # Its loss cannot be compared with that of the marginals.
            self.best = math.inf

    def record(self, loss: float) -> bool:
        """Note a validation loss, and say whether it is the best so far."""
        is_best = loss < self.best
        self.stale = 0 if loss < self.stage_best else self.stale + 1
        self.stage_best = min(self.stage_best, loss)
        self.best = min(self.best, loss)
        return is_best


@dataclass(frozen=True)
class Timetable:
    """Decides when a stage ends, and gives the learning rates within it."""

    config: TrainConfig
    has_copula: bool
    updates: int  # The number of optimizer updates in one step.

    @property
    def first_end(self) -> int:
        """The last step of the joint mixture, or of the marginals."""
        steps = self.config.run.steps
        return max(1, min(steps - 1, round(steps * (1 - self.config.model.copula.share)))) if self.has_copula else steps

    def first_stage(self) -> Name:
        """Start with the trials if model.residual is left open and the run is long enough for them."""
        undecided = self.config.model.residual is None and self.config.run.init_from is None
        return "plain" if undecided and self.first_end >= 3 * self.config.optimizer.trial_steps else "main"

    def next_stage(self, course: Course, step: int) -> Name:
        """Return the stage that follows `step`, which is the current one if that goes on."""
        optimizer, stage = self.config.optimizer, course.stage
        if stage in AFTER_TRIAL:
            return AFTER_TRIAL[stage] if step - course.began >= optimizer.trial_steps else stage
        stalled = 0 < optimizer.patience <= course.stale
        if stage == "copula":
            return "done" if stalled else stage
        is_mixture = self.config.model.kind != "flow" and self.config.model.components != 1
        if stalled and stage == "main" and is_mixture and 2 * step <= self.first_end:
            return "single"
        if self.has_copula and (stalled or step >= self.first_end):
            return "copula"
        return "done" if stalled else stage

    def rates(self, course: Course, step: int) -> dict[str, NDArray[Any]]:
        """Return the learning rate `lr`, the weight `decay` and the EMA decay `ema` of each update in a step."""
        optimizer, copula = self.config.optimizer, course.stage == "copula"
        count = (step - 1 - course.began) * self.updates + np.arange(self.updates)
        lr = optimizer.copula_lr if copula and optimizer.copula_lr is not None else optimizer.lr
        total = max((self.config.run.steps if copula else self.first_end) - course.began, 1) * self.updates
        rate = lr * np.minimum(1, (count + 1) / (as_count(optimizer.warmup, total) + 1))
        if optimizer.schedule == "cosine":
            rate *= 0.01 + 0.99 * np.cos(np.pi / 2 * np.minimum(count / total, 1)) ** 2
        decay = 0.5 ** (1 / optimizer.ema_half_life) if optimizer.ema_half_life else 0.0
        ema = np.minimum(decay, (count + 1) / (count + 10))  # A young average forgets faster.
        rates = {"lr": rate, "decay": np.full(self.updates, optimizer.weight_decay or 0), "ema": ema}
        return {name: values.astype(np.float32) for name, values in rates.items()}
