"""`fit`, for arrays in memory, and `train`, for a run folder."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn

from mdn_jax.config import DataConfig, TrainConfig
from mdn_jax.configure import train_config
from mdn_jax.data import edits
from mdn_jax.data.builtin_tasks import get_task
from mdn_jax.data.simulating import draw_as_configured
from mdn_jax.data.simulations import Simulations, checked
from mdn_jax.data.sources import read_source, refuse_unread_keys
from mdn_jax.data.supports import Supports
from mdn_jax.data.tasks import Task
from mdn_jax.models.posterior import PACKAGE, Posterior
from mdn_jax.training.problem import build_problem
from mdn_jax.training.trainer import PosteriorTrainer
from trainkeel.checkpoints import run_checkpoints
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, named_keys, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, refuse_url
from trainkeel.training import loop

log = logging.getLogger(__name__)
DATA_KEYS = {field.name for field in dataclasses.fields(DataConfig)} - {"support", "eval_fraction"}
NEED_FILES = ("eval", "run.wandb", "run.save_every", "run.keep", *(f"data.{key}" for key in DATA_KEYS))


def fit(
    theta: Any,
    x: Any,
    *,
    support: Supports = None,
    model: Literal["auto", "joint", "copula"] | None = None,
    summary: Literal["set", "sequence", "flat"] | nn.Module | None = None,
    names: Sequence[str] = (),
    columns: Sequence[str] = (),
    seed: int | None = None,
    preset: str | None = None,
    overrides: Overrides = (),
) -> Posterior:
    """Learn q(θ | x) from simulations θ [N, d] and x [N, p]. Nothing is written.

    Args:
        x: Or [N, n, p] or `Rows`, which needs `summary`. Rows with NaN or inf are dropped and counted.
        support: Per parameter, in order or by name: (low, high) with ±inf allowed, or real, positive, unit or count.
        model: By default `joint`, and `copula` if there is a count.
        summary: How to read x with rows, or a Flax module from a batch of scaled observations to [B, features].
        names: Of the parameters. With `columns`, those of x, they default to a data frame's.
        seed: By default 0.
        overrides: Keys of `train` that need no files, such as `{"run.steps": 300}`.
    """
    module = summary if isinstance(summary, nn.Module) else None
    chosen = {"model.kind": model, "model.summary": None if module else summary, "run.seed": seed}
    config = train_config(preset, {key: value for key, value in chosen.items() if value is not None}, overrides)
    refuse_idle(named_keys(overrides), NEED_FILES, "on fit, which reads and writes no files; use train")
    (names, theta), (columns, x) = _named(names, theta), _named(columns, x)
    data = checked(theta, x, names=names, support=config.data.support if support is None else support, columns=columns)
    trainer = PosteriorTrainer(build_problem(data, config.model, config.data.eval_fraction, module), config)
    if loop.fit(trainer, trainer.config)["status"] == "interrupted":
        raise KeyboardInterrupt  # Without a folder there is nothing to continue, and half a fit must not pass for one.
    return trainer.posterior


def _named(names: Sequence[str], table: Any) -> tuple[Sequence[str], Any]:
    """A data frame gives the names or, if they are its own in another order, takes that order."""
    own = {str(column): column for column in getattr(table, "columns", ())}
    if own and set(map(str, names)) == set(own):
        return names, table[[own[str(name)] for name in names]]
    return names if len(names) else list(getattr(table, "columns", ())), table


def train(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    task: Task | None = None,
    summary: nn.Module | None = None,
) -> dict[str, Any]:
    """Train in the folder `out`, or continue the run there. Returns its results, with the diagnostics' `verdict`.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["run.steps=100"]` or `{"run.steps": 100}`.
        task: Replaces `data.task`.
        summary: Replaces `model.summary`.
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, task=task, summary=summary)
    return loop.fit(trainer, trainer.config, check_output(out, folder=True))


def build_trainer(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    task: Task | None = None,
    summary: nn.Module | None = None,
) -> PosteriorTrainer:
    """Run the checks of `train`, which takes the same arguments, and return its trainer untrained."""
    from mdn_jax.commands.evaluate import Monitor, refuse_foreign_diagnostics

    settings = _settle_data(train_config(preset, config, overrides), task)
    out = check_output(out, folder=True, inputs=[settings.data.source, settings.data.eval_source])
    refuse_other_run(out, PACKAGE)
    refuse_foreign_diagnostics(out)
    if task is None and settings.data.task:
        task = get_task(settings.data.task, **settings.data.task_kwargs)
    data = _simulations(settings, task)
    problem = build_problem(data, settings.model, settings.data.eval_fraction, summary)
    trainer = PosteriorTrainer(problem, settings, Monitor(settings, problem.spec, problem.validation, task))
    fingerprint = data.rough_fingerprint() if task else data.fingerprint()
    trainer.identity = {"data": fingerprint, "data.eval_fraction": str(len(problem.validation))}
    trainer.identity |= {"data.support": str(trainer.info["supports"])}
    if task:
        trainer.info = {**trainer.info, "simulations": edits.sketch(data)}
        if last := next((found for found in reversed(run_checkpoints(out).all()) if not found.damage()), None):
            edits.check_run(out, last.about.get("info", {}).get("simulations"), trainer.info["simulations"])
    return trainer


def _settle_data(config: TrainConfig, task: Task | None) -> TrainConfig:
    """With one origin of simulations, and with paths that later commands find from any folder."""
    data = dataclasses.replace(config.data, task=None) if task else config.data
    if sum(origin is not None for origin in (task, data.task, data.source)) != 1:
        raise UserError("set one of data.task (two_moons, module:factory, ...) and data.source (a table or a folder)")
    paths: dict[str, Any] = {key: getattr(data, key) for key in ("source", "eval_source") if getattr(data, key)}
    paths = {key: str(Path(refuse_url(path)).expanduser().absolute()) for key, path in paths.items()}
    return dataclasses.replace(config, data=dataclasses.replace(data, **paths))


def _simulations(config: TrainConfig, task: Task | None) -> Simulations:
    data = config.data
    if not data.eval_source or Path(data.eval_source).is_dir():  # Else the keys may describe that file.
        refuse_unread_keys(data, data.source)
    elif task and data.support:
        refuse_unread_keys(DataConfig(support=data.support), None)
    if task is None:
        return read_source(str(data.source), data)
    return draw_as_configured(task, data.simulations, config.run.seed, data)
