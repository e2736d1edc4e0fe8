"""The calibration tests of a trained model: the `eval` verb, and the `Monitor` that runs them as training ends."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from mdn_jax.config import DataConfig, TrainConfig
from mdn_jax.data.proposals import draw_prior, with_thetas
from mdn_jax.data.rows import unwrap_full_rows
from mdn_jax.data.simulating import draw_as_configured
from mdn_jax.data.simulations import Simulations
from mdn_jax.data.sources import read_source, warn_if_trained_on
from mdn_jax.data.supports import default_names
from mdn_jax.data.tasks import Task
from mdn_jax.diagnostics.suite import run_diagnostics
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.spec import Spec
from mdn_jax.runtime.compiling import deterministic_kernels
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import DIAGNOSTICS, Stored, data_inputs, read_posterior, reading_config, stored_task
from mdn_jax.training.truncation import draw_within
from trainkeel.commands import Weights
from trainkeel.config import Overrides, named_keys, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_output, read_json, write_json
from trainkeel.notebook import as_table
from trainkeel.scopes import restores_settings, until_call_ends
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)
VERSION = 1  # The format version of diagnostics.json.
HELD_OUT = "the validation rows"


@restores_settings
def evaluate(
    path: PathLike,
    *,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    plots: PathLike | None = None,
    allow_code: bool = False,
    task: Task | None = None,
    summary: nn.Module | None = None,
) -> dict[str, Any]:
    """Test a trained model's calibration by SBC, coverage, TARP, log density and, with `eval.c2st`, C2ST.

    It uses fresh simulations of the run's task, or the validation rows of its table.

    Args:
        path: A run folder, a checkpoint or an export.
        overrides: Keys under `data` and `eval`, `run.seed`, `run.device` and `run.deterministic`.
            `data.task` or `data.source` names other simulations to test on.
        checkpoint: Which of a run's checkpoints to read: `best`, `last` or a step.
        weights: `raw` for the weights that the optimizer held, in place of the EMA weights.
        plots: A folder for the corner plot, the rank histograms and the coverage curve.
        allow_code: Import the simulator or the summary network that the model names.
        task: A task that replaces `data.task`.
        summary: The model's own summary network, in place of importing it.

    Returns:
        The entries of `Assessment.to_dict`, such as the `verdict`, with `step`, `weights` and `judged_on`.

    Raises:
        UserError: If there are no simulations to test on, or they do not fit the model.
    """
    folder = check_output(plots, folder=True) if plots else None
    stored = Stored(path, checkpoint, weights, allow_code)
    allowed = ("data.", "eval.", "run.seed", "run.device", "run.deterministic")
    config = reading_config(stored.config_values(), overrides, allowed)
    named = named_keys(overrides)
    data = dataclasses.replace(config.data, task=None) if task else config.data
    files = {name: folder / f"{name}.png" for name in ("corner", "coverage", "ranks")} if folder else {}
    for target in files.values():
        check_output(target, inputs=[*stored.inputs, *data_inputs(vars(data))])
    refuse_idle(named, ["data.simulations", "data.eval_fraction"], "after training; eval.simulations sets how many")
    until_call_ends(deterministic_kernels(config.run.deterministic))
    with jax.default_device(find_devices(config.run.device if "run.device" in named else "auto")[0]):
        posterior = read_posterior(stored, summary)
        if posterior.spec.layout.missing and data.missing is None:
            data = dataclasses.replace(data, missing=0)
        source = data.source if "data.source" in named else data.eval_source or (None if data.task else data.source)
        if data.task and ("data.task" in named or not source):
            task = stored_task(data, path, allowed=allow_code or "data.task" in named)
        if "regions" in posterior.weights:
            if task is None:
                raise UserError(f"{path} was trained in rounds, so only its simulator can test it; set data.task")
            task = _within_regions(task, posterior, config)
        if task:
            own = dataclasses.replace(data, task=None) if "regions" in posterior.weights else data
            pairs = draw_as_configured(task, config.eval.simulations, derive_seed(config.run.seed, "eval"), own)
            origin = "fresh simulations"
        elif source:
            refuse_idle(named, ["data.task_kwargs"], f"when testing on {source}; also set data.task")
            pairs, origin = _read_held_out(source, data, posterior.spec, stored)
        else:
            raise UserError(f"{path} names no simulations to test on; set data.task or data.source")
        _check_names(pairs, posterior.spec)
        results, figures = run_diagnostics(posterior, pairs, origin, config, task, plots=bool(files))
    for name, image in figures.items():
        with atomic_file(files[name]) as file:
            file.write(image.data)
    return as_table({"step": stored.checkpoint.step, "weights": stored.weights_used} | results)


def _within_regions(task: Task, posterior: Posterior, config: TrainConfig) -> Task:
    """Return the task with fresh θ that are spread over the prior and the regions as the rounds' were."""
    n, regions = config.eval.simulations, jax.device_get(posterior.weights["regions"])
    parts = []
    for number, region in enumerate(regions):
        count, seed = max(int(n * region["share"]), 1), derive_seed(config.run.seed, "eval", number)
        parts.append(draw_within(task, posterior.spec.links, region, count, config.rounds.candidates, seed)[0])
    parts.append(draw_prior(task, max(n - sum(map(len, parts)), 1), derive_seed(config.run.seed, "eval", "prior")))
    return with_thetas(task, np.concatenate(parts)[:n])


class Monitor:
    """Evaluates a run on `data.eval_source` or its validation rows. It draws no fresh ones, which may be slow."""

    def __init__(self, config: TrainConfig, spec: Spec, validation: Simulations, task: Task | None) -> None:
        self.config, self.task = config, task
        self.data, self.origin = validation, HELD_OUT
        if source := config.data.eval_source:
            self.data, self.origin = _read_for_model(spec, source, config.data), Path(source).name
            warn_if_trained_on(source, config.data, config.run.seed)
            if config.data.source and Path(source).samefile(config.data.source):
                log.warning("data.eval_source is data.source, so the verdict is on rows that were trained on")
            _check_names(self.data, spec)
            spec.layout.check_shape(self.data.x if spec.layout.rows else unwrap_full_rows(self.data.x))

    def __call__(self, posterior: Posterior, folder: Path | None) -> dict[str, Any]:
        """Write the results to the run folder, and return the numbers and figures to log."""
        results, figures = run_diagnostics(posterior, self.data, self.origin, self.config, self.task, plots=True)
        if folder:
            write_json(folder / DIAGNOSTICS, {"version": VERSION, **results})
        return {f"eval/{name}": value for name, value in results.items() if isinstance(value, float)} | figures


def refuse_foreign_diagnostics(out: Path) -> None:
    """Refuse a run folder in which evaluating would replace someone else's file of the same name."""
    if (path := out / DIAGNOSTICS).exists():
        found = read_json(path)
        if not (isinstance(found, dict) and {"version", "verdict", "judged_on"} <= found.keys()):
            raise UserError(f"{path} was not written by mdn-jax, and would be replaced; choose another --out")


def _read_for_model(spec: Spec, source: str, data: DataConfig) -> Simulations:
    """Read simulations with the model's names and supports, where the keys give none."""
    parameters, observations = data.parameters or spec.names, data.observations or spec.layout.names
    known = parameters == spec.names and not Path(source).is_dir()
    support = dict(zip(spec.names, spec.supports, strict=True)) if known else {}
    data = dataclasses.replace(data, parameters=parameters, observations=observations, support=support)
    return read_source(source, data)


def _read_held_out(source: str, data: DataConfig, spec: Spec, stored: Stored) -> tuple[Simulations, str]:
    """Return the rows to test on and their origin. Of the training data, only the validation rows are taken."""
    pairs = _read_for_model(spec, source, data)
    identity = stored.checkpoint.about.get("identity", {})
    if identity.get("data") in (pairs.fingerprint(), pairs.rough_fingerprint()):
        return pairs.split(int(identity["data.eval_fraction"]) / len(pairs))[1], HELD_OUT
    trained = reading_config(stored.config_values())
    if stored.config_values():
        warn_if_trained_on(source, trained.data, trained.run.seed)
    if trained.data.source and Path(source).resolve() == Path(trained.data.source).resolve():
        log.warning("%s has changed since training, so rows that were trained on may be judged too", source)
    return pairs, Path(source).name


def _check_names(data: Simulations, spec: Spec) -> None:
    """Refuse simulations whose parameters or columns are not the model's. Default names match any."""
    names, columns = spec.names, spec.layout.names
    unnamed = default_names(len(names)) in (data.names, names)
    if len(data.names) != len(names) or (data.names != names and not unnamed):
        raise UserError(f"the simulations have the parameters {list(data.names)}, but the model has {list(names)}")
    if columns and data.columns and data.columns != columns:
        raise UserError(f"the simulations have the columns {list(data.columns)}, but the model has {list(columns)}")
