"""Asks Optuna which settings to try and which trials to prune.

No study is stored. Each question goes to a new study that holds a fixed set of earlier trials: for trial n, those up
to n - parallel. So an answer follows from the seed and from logged metrics, and not from which trial ended first.
"""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkeel.config.yaml_text import infer_types, read_yaml
from trainkeel.errors import import_extra
from trainkeel.logs.metrics import METRICS
from trainkeel.seeding import derive_seed
from trainkeel.sweeps.outcomes import Curve, Outcome, read_curve
from trainkeel.sweeps.plan import Plan
from trainkeel.sweeps.space import Range, Settings

RANDOM_TRIALS = 5  # The sampler draws at random until it knows this many outcomes.
FINISHED_BEFORE_PRUNING = 2
# A trial goes on while it would be among this share of the finished ones. The poor trials at a search's start hold
# the median down, so that it lets most later ones through.
KEPT_PERCENT = 25
GUIDED_DRAWS = 4  # If this many draws all repeat earlier trials, further draws are random.


def import_optuna() -> Any:
    """Return Optuna, or refuse with advice on how to install it."""
    return import_extra("optuna", "common", "search")


def suggest(plan: Plan, history: Sequence[Outcome]) -> Settings:
    """Return the settings of the plan's next trial, from the outcomes of the first trials.

    They differ from those of every earlier trial, since the same settings would give the same run.
    """
    assert plan.search is not None
    optuna, study = import_optuna(), _study(plan, history)
    distributions, tried = _distributions(plan), set(map(plan.identity, plan.trials))
    for settings in plan.trials[len(history) :]:  # The sampler keeps away from the trials that may still be running.
        study.enqueue_trial(_parameters(plan, settings))
        study.ask(distributions)
    for draw in itertools.count():
        seed = derive_seed(plan.search.seed, "search", len(plan.trials), draw) % 2**32
        if draw < GUIDED_DRAWS:
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                options = {"n_startup_trials": RANDOM_TRIALS, "multivariate": True, "constant_liar": True}
                study.sampler = optuna.samplers.TPESampler(seed=seed, **options)
        else:
            study.sampler = optuna.samplers.RandomSampler(seed)
        drawn = study.ask(distributions).params
        settings = {key: str(drawn[key]) for key in plan.space}
        if plan.identity(settings) not in tried:
            break
    return settings


class Pruner:
    """Follows one trial's log, and finds the first step at which Optuna's percentile rule would stop it."""

    def __init__(self, plan: Plan, history: Sequence[Outcome], run: Path) -> None:
        self._run, self._trial = run, _study(plan, history).ask()
        self._example = next((outcome for outcome in history if outcome.status == "finished"), None)
        self._curve: Curve = []
        self._stamp: tuple[int, int] | None = None

    def verdict(self) -> Outcome | None:
        """Read the new rows of the log. Return the outcome if the trial is pruned, however far it has gone since."""
        if self._example is None or self._example.metric is None or not self._log_has_changed():
            return None
        metric, mode = self._example.metric, self._example.mode
        judged = self._curve[-1][0] if self._curve else 0
        for step, value in read_curve(self._run, metric):
            if step > judged:
                self._curve.append((step, value))
                self._trial.report(value, step)
                if self._trial.should_prune() and step < self._planned_steps():
                    return Outcome("pruned", step, metric, mode, self._curve)
        return None

    def _log_has_changed(self) -> bool:
        if not (self._run / METRICS).exists():
            return False
        about, before = (self._run / METRICS).stat(), self._stamp
        self._stamp = about.st_size, about.st_mtime_ns
        return self._stamp != before

    def _planned_steps(self) -> int:
        return int(infer_types(read_yaml(self._run / "config.yaml"))["run"]["steps"])


def _study(plan: Plan, history: Sequence[Outcome]) -> Any:
    """Return a study in memory that holds these outcomes of the plan's first trials."""
    assert plan.search is not None
    optuna, distributions = import_optuna(), _distributions(plan)
    maximise = any(outcome.mode == "max" for outcome in history)
    pruner = optuna.pruners.PercentilePruner(KEPT_PERCENT, FINISHED_BEFORE_PRUNING, plan.search.prune_after)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna announces every new study.
    try:
        study = optuna.create_study(direction="maximize" if maximise else "minimize", pruner=pruner)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for settings, outcome in zip(plan.trials, history, strict=False):
        # The sampler would ignore a failed trial, and try its like again. As a pruned one it ranks last.
        complete = outcome.status == "finished"
        trial = optuna.trial.create_trial(
            state=optuna.trial.TrialState.COMPLETE if complete else optuna.trial.TrialState.PRUNED,
            value=outcome.value if complete else None,
            params=_parameters(plan, settings),
            distributions=distributions,
            intermediate_values=dict(outcome.curve),
        )
        study.add_trial(trial)
    return study


def _distributions(plan: Plan) -> dict[str, Any]:
    kinds, found = import_optuna().distributions, {}
    for key, values in plan.space.items():
        if not isinstance(values, Range):
            found[key] = kinds.CategoricalDistribution(values)
        elif plan.is_whole(key):
            found[key] = kinds.IntDistribution(int(values.low), int(values.high), log=values.log)
        else:
            found[key] = kinds.FloatDistribution(values.low, values.high, log=values.log)
    return found


def _parameters(plan: Plan, settings: Settings) -> dict[str, Any]:
    """Return settings as Optuna's parameters, which are numbers for a range and the text itself for a list."""
    parameters: dict[str, Any] = dict(settings)
    for key, values in plan.space.items():
        if isinstance(values, Range):
            parameters[key] = int(settings[key]) if plan.is_whole(key) else float(settings[key])
    return parameters
