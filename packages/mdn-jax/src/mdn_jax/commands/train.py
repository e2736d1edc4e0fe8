"""`train`, which works in a run folder, and `fit`, which takes arrays and writes nothing."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn

from mdn_jax.commands.rounds import Rounds, Stopped
from mdn_jax.config import DataConfig, TrainConfig, train_config
from mdn_jax.data import edits
from mdn_jax.data.builtin_tasks import get_task
from mdn_jax.data.simulating import draw_as_configured
from mdn_jax.data.simulations import Simulations, checked, concatenate
from mdn_jax.data.sources import read_source, refuse_unread_keys
from mdn_jax.data.supports import Supports
from mdn_jax.data.tasks import Task
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.spec import PACKAGE
from mdn_jax.runtime.compiling import deterministic_kernels
from mdn_jax.training.ensemble import trainer_for
from mdn_jax.training.planning import build_problem
from mdn_jax.training.trainer import PosteriorTrainer
from trainkeel.checkpoints import run_checkpoints
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, absolute_paths, named_keys, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings, until_call_ends
from trainkeel.training import fit as run_training

DATA_KEYS = {field.name for field in dataclasses.fields(DataConfig)} - {"support", "eval_fraction", "missing"}
NEED_FILES = ("eval", "rounds", "run.wandb", "run.save_every", "run.keep", *(f"data.{key}" for key in DATA_KEYS))


@restores_settings
def fit(
    theta: Any,
    x: Any,
    *,
    support: Supports = None,
    model: Literal["auto", "joint", "copula", "flow"] | None = None,
    summary: Literal["set", "sequence", "flat"] | nn.Module | None = None,
    names: Sequence[str] = (),
    columns: Sequence[str] = (),
    missing: float | None = None,
    seed: int | None = None,
    preset: str | None = None,
    overrides: Overrides = (),
) -> Posterior:
    """Learn the posterior q(θ | x) from simulations in memory. Nothing is written.

    Args:
        theta: The parameters, [N, d].
        x: The observations, [N, p]. With `summary` they may be [N, n, p] or `Rows`. Simulations that hold NaN or inf
            are dropped and counted.
        support: For each parameter, in order or by name: (low, high) with ±inf allowed, `real`, `positive`, `unit`,
            `count` or `{"categories": labels}`. θ holds a category's number from 0, or in a data frame its label.
        model: The kind of model. The default is `joint`.
        summary: How to read x with rows, or a Flax module from a batch of scaled observations to [B, features].
        names: The names of the parameters. They default to a data frame's.
        columns: The names of the columns of x. They default to a data frame's.
        missing: Allow NaN in x, here and in observations. It is the share of cells to hide in training, such as 0.3,
            or 0 if x already has gaps like those of the observations.
        seed: The seed of training, by default 0.
        preset: The name of a preset.
        overrides: Keys of `train` that need no files, such as `{"run.steps": 300}`.

    Returns:
        The posterior that validated best.

    Raises:
        UserError: If the data or a key is invalid.
        RunError: If the loss is not finite.
    """
    module = summary if isinstance(summary, nn.Module) else None
    chosen: dict[str, Any] = {"model.kind": model, "model.summary": None if module else summary, "run.seed": seed}
    chosen["data.missing"] = missing
    config = train_config(preset, {key: value for key, value in chosen.items() if value is not None}, overrides)
    refuse_idle(named_keys(overrides), NEED_FILES, "on fit, which reads and writes no files; use train")
    until_call_ends(deterministic_kernels(config.run.deterministic))
    names, theta = _match_names(names, theta)
    columns, x = _match_names(columns, x)
    support = config.data.support if support is None else support
    data = checked(theta, x, names, support, columns, missing=config.data.missing is not None)
    trainer = trainer_for(build_problem(data, config, module), config)
    if run_training(trainer, trainer.config)["status"] == "interrupted":
        raise KeyboardInterrupt  # Without a folder there is nothing to continue, and half a fit must not pass for one.
    return trainer.posterior


def _match_names(names: Sequence[str], table: Any) -> tuple[Sequence[str], Any]:
    """Take missing names from a data frame. If the names are its own in another order, reorder the frame."""
    own = {str(column): column for column in getattr(table, "columns", ())}
    if own and set(map(str, names)) == set(own):
        return names, table[[own[str(name)] for name in names]]
    return names if len(names) else list(getattr(table, "columns", ())), table


@restores_settings
def train(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    task: Task | None = None,
    summary: nn.Module | None = None,
) -> dict[str, Any]:
    """Train in a run folder, or continue the run that is there.

    Args:
        out: The run folder.
        preset: The name of a preset.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Single keys, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        task: A task that replaces `data.task`.
        summary: A Flax module that replaces `model.summary`.

    Returns:
        The run's status and last metrics, with the `verdict` of the calibration tests, and for an ensemble what
        validation has `chosen`.

    Raises:
        UserError: If the data or a key is invalid, or differs from that of the run in `out`.
        RunError: If the loss is not finite, or a checkpoint cannot be written.
    """
    try:
        trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, task=task, summary=summary)
    except Stopped as stop:
        return stop.results
    return run_training(trainer, trainer.config, check_output(out, folder=True))


def build_trainer(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    task: Task | None = None,
    summary: nn.Module | None = None,
) -> PosteriorTrainer:
    """Run the checks of `train`, which takes the same arguments, and any earlier rounds. Return its trainer."""
    from mdn_jax.commands.evaluate import Monitor, refuse_foreign_diagnostics  # `fit` need not wait for Matplotlib.

    settings = _settle_data(train_config(preset, config, overrides), task)
    out = check_output(out, folder=True, inputs=[settings.data.source, settings.data.eval_source])
    refuse_other_run(out, PACKAGE)
    refuse_foreign_diagnostics(out)
    until_call_ends(deterministic_kernels(settings.run.deterministic))
    given_task = task is not None
    if task is None and settings.data.task:
        task = get_task(settings.data.task, **settings.data.task_kwargs)
    last = next((found for found in reversed(run_checkpoints(out).all()) if not found.damage()), None)
    before = last.about.get("info", {}) if last else {}
    if settings.model.kind == "auto" and before.get("model", {}).get("kind") == "copula":
        # In version 1, auto meant the copula for any count. Such a run continues as it began.
        settings = dataclasses.replace(settings, model=dataclasses.replace(settings.model, kind="copula"))
    if settings.rounds.observation:
        assert task is not None
        rounds = Rounds(out, settings, task, given_task, summary)
        problem, settings = rounds.run(), rounds.time_left()
        data = concatenate(rounds.parts)
    else:
        refuse_idle(named_keys(overrides) - {"rounds.observation"}, ["rounds"], "without rounds.observation")
        data = _simulations(settings, task)
        problem = build_problem(data, settings, summary)
    trainer = trainer_for(problem, settings, Monitor(settings, problem.spec, problem.validation, task))
    redrawn = task is not None and not settings.rounds.observation
    fingerprint = data.rough_fingerprint() if redrawn else data.fingerprint()
    trainer.identity = {"data": fingerprint, "data.eval_fraction": str(len(problem.validation))}
    trainer.identity["data.support"] = str(trainer.info["supports"])
    if before and before["layout"].get("missing", False) != problem.spec.layout.missing:
        raise UserError("data.missing cannot be set or unset when a run continues; choose another --out")
    if redrawn:
        trainer.info = {**trainer.info, "simulations": edits.sketch(data)}
        edits.check_run(out, before.get("simulations"), trainer.info["simulations"])
    return trainer


def _settle_data(config: TrainConfig, task: Task | None) -> TrainConfig:
    """Check that simulations have one origin, and make paths absolute so that later commands find them."""
    data = dataclasses.replace(config.data, task=None) if task else config.data
    if config.rounds.observation:
        if task is None and data.task is None:
            raise UserError("rounds.observation needs data.task, since each round runs the simulator")
        if data.eval_source:
            raise UserError("data.eval_source cannot test rounds, whose model holds only where they have simulated")
        refuse_unread_keys(data, data.source)
    elif sum(origin is not None for origin in (task, data.task, data.source)) != 1:
        raise UserError("set one of data.task (two_moons, module:factory, ...) and data.source (a table or a folder)")
    paths = {"data": ("source", "eval_source"), "rounds": ("observation",)}
    return absolute_paths(dataclasses.replace(config, data=data), paths)


def _simulations(config: TrainConfig, task: Task | None) -> Simulations:
    """Draw or read the simulations, after refusing keys that their source would ignore."""
    data = config.data
    if not data.eval_source or Path(data.eval_source).is_dir():  # Otherwise the keys may describe that file.
        refuse_unread_keys(data, data.source)
    elif task and data.support:
        refuse_unread_keys(DataConfig(support=data.support), None)
    if task is None:
        return read_source(str(data.source), data)
    return draw_as_configured(task, data.simulations, config.run.seed, data)
