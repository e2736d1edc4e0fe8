"""The diagnostics of a run: as it ends, and as the `eval` command."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from mdn_jax import diagnostics
from mdn_jax.config import DataConfig, TrainConfig
from mdn_jax.configure import reading_config
from mdn_jax.data.builtin_tasks import TASKS, get_task
from mdn_jax.data.rows import Rows, take
from mdn_jax.data.simulating import draw_as_configured
from mdn_jax.data.simulations import Simulations
from mdn_jax.data.sources import read_source, warn_if_trained_on
from mdn_jax.data.tasks import Task
from mdn_jax.models.networks import features
from mdn_jax.models.posterior import Posterior, Spec
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import DIAGNOSTICS, Stored, data_inputs, read_posterior
from trainkeel.commands import Weights, untrusted_code
from trainkeel.config import Overrides, named_keys, refuse_idle
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_output, read_json, write_json
from trainkeel.logs import Image
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)
VERSION = 1  # Of the diagnostics' file.
HELD_OUT = "the validation rows"
FIGURES = ("corner", "coverage", "ranks")
C2ST_OBSERVATIONS, C2ST_DRAWS, C2ST_WIDTH = 5, 2000, 30


def refuse_foreign_diagnostics(out: Path) -> None:
    """Refuse a run folder in which evaluating would replace someone else's file of the same name."""
    if (path := out / DIAGNOSTICS).exists():
        found = read_json(path)
        if not (isinstance(found, dict) and {"version", "verdict", "judged_on"} <= found.keys()):
            raise UserError(f"{path} was not written by mdn-jax, and would be replaced; choose another --out")


class Monitor:
    """What a run logs when it is evaluated."""

    def __init__(self, config: TrainConfig, spec: Spec, validation: Simulations, task: Task | None) -> None:
        self.config, self.task = config, task
        if source := config.data.eval_source:
            self.data, self.origin = _read_for(spec, source, config.data), Path(source).name
            warn_if_trained_on(source, config.data, config.run.seed)
            if config.data.source and Path(source).samefile(config.data.source):
                log.warning("data.eval_source is data.source, so the verdict is on rows that were trained on")
            _check_names(self.data, spec.names, spec.layout.names)
            spec.layout.check_shape(_as_trained(self.data.x, spec.layout.rows))
        else:  # Not fresh ones: a simulator may be slow.
            self.data, self.origin = validation, HELD_OUT

    def __call__(self, posterior: Posterior, folder: Path | None) -> dict[str, Any]:
        results, figures = _diagnose(posterior, self.data, self.origin, self.config, self.task, plots=True)
        log.info("verdict: %s", results["verdict"])
        if folder:
            write_json(folder / DIAGNOSTICS, {"version": VERSION, **results})
        numbers = {f"eval/{name}": value for name, value in results.items() if isinstance(value, float)}
        return numbers | figures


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
    """SBC, coverage, TARP, log density and, with `eval.c2st`, C2ST of a trained model, with a `verdict`.

    It uses fresh simulations of the run's task, or the validation rows of its table. Overrides of `data.task` or
    `data.source` name others.

    Args:
        plots: A folder for the corner plot, the rank histograms and the coverage curve.
        allow_code: Import the simulator or the summary network that the model names.
    """
    folder = plots and check_output(plots, folder=True)
    stored = Stored(path, checkpoint, weights, allow_code)
    saved = stored.config_values()
    config = reading_config(saved, overrides, ("data.", "eval.", "run.seed", "run.device"))
    named, data = named_keys(overrides), config.data
    for name in FIGURES if folder else ():
        check_output(Path(folder or "", f"{name}.png"), inputs=[*stored.inputs, *data_inputs(vars(data))])
    if task:
        data = dataclasses.replace(data, task=None)
    refuse_idle(named, ["data.simulations", "data.eval_fraction"], "after training; eval.simulations sets how many")
    with jax.default_device(find_devices(config.run.device if "run.device" in named else "auto")[0]):
        posterior = read_posterior(stored, summary)
        source = data.source if "data.source" in named else data.eval_source or (None if data.task else data.source)
        if task is None and data.task and ("data.task" in named or not source):
            if data.task not in TASKS and "data.task" not in named and not allow_code:
                raise untrusted_code(path, f"data.task={data.task}")
            task = get_task(data.task, **data.task_kwargs)
        if task:
            seed, n = derive_seed(config.run.seed, "eval"), config.eval.simulations
            pairs, origin = draw_as_configured(task, n, seed, data), "fresh simulations"
        elif source:
            for key in (key for key in named if key.startswith("data.task_kwargs")):
                raise UserError(f"{key} does nothing when {source} is judged; also set data.task")
            pairs, origin = _read_held_out(source, config, posterior, stored.checkpoint.about.get("identity", {}))
            if origin != HELD_OUT and saved:
                trained = reading_config(saved, (), ())
                warn_if_trained_on(source, trained.data, trained.run.seed)
            if origin != HELD_OUT and Path(source).absolute() == Path(saved.get("data", {}).get("source") or ""):
                log.warning("%s has changed since training, so rows that were trained on may be judged too", source)
        else:
            raise UserError(f"{path} names no simulations to be judged on; set data.task or data.source")
        _check_names(pairs, posterior.names, posterior.spec.layout.names)
        results, figures = _diagnose(posterior, pairs, origin, config, task, plots=bool(folder))
    for name, image in figures.items():
        with atomic_file(Path(folder or "", f"{name}.png")) as file:
            file.write(image.data)
    log.info("verdict: %s", results["verdict"])
    return {"step": stored.checkpoint.step, "weights": stored.weights_used} | results


def _read_for(spec: Spec, source: str, data: DataConfig) -> Simulations:
    """With the model's names and supports, where the keys give none."""
    supports = {name: support.plain() for name, support in zip(spec.names, spec.supports, strict=True)}
    known: dict[str, Any] = {"parameters": data.parameters or spec.names}
    known["observations"] = data.observations or spec.layout.names
    known["support"] = {} if Path(source).is_dir() or known["parameters"] != spec.names else supports
    return read_source(source, dataclasses.replace(data, **known))


def _read_held_out(
    source: str, config: TrainConfig, posterior: Posterior, identity: dict[str, str]
) -> tuple[Simulations, str]:
    pairs = _read_for(posterior.spec, source, config.data)
    if identity.get("data") in (pairs.fingerprint(), pairs.rough_fingerprint()):  # It was trained on the others.
        return pairs.split(int(identity["data.eval_fraction"]) / len(pairs))[1], HELD_OUT
    return pairs, Path(source).name


def _check_names(data: Simulations, names: tuple[str, ...], columns: tuple[str, ...]) -> None:
    unnamed = any(found == tuple(f"theta_{j}" for j in range(len(found))) for found in (data.names, names))
    if len(data.names) != len(names) or (data.names != names and not unnamed):
        raise UserError(f"the simulations have the parameters {list(data.names)}, but the model has {list(names)}")
    if columns and data.columns and data.columns != columns:
        raise UserError(f"the simulations have the columns {list(data.columns)}, but the model has {list(columns)}")


def _as_trained(x: Any, rows: tuple[int, int] | None) -> Any:
    return x.values if rows is None and isinstance(x, Rows) and x.mask.all() else x


def _diagnose(
    posterior: Posterior, data: Simulations, origin: str, config: TrainConfig, task: Task | None, plots: bool
) -> tuple[dict[str, Any], dict[str, Image]]:
    seed, total = config.run.seed % 2**31, len(data)
    if total > config.eval.simulations:  # At random, since a table may be sorted.
        data = data.take(np.sort(np.random.default_rng(seed).permutation(total)[: config.eval.simulations]))
    data = dataclasses.replace(data, x=_as_trained(data.x, posterior.spec.layout.rows))
    assessment = diagnostics.assess(posterior, data.theta, data.x, draws=config.eval.draws, seed=seed)
    results = assessment.to_dict() | {"judged_on": origin}
    if task and task.log_prior:
        results["prior_log_density"] = float(np.mean(task.log_prior(data.theta)))
    if config.eval.c2st:
        results |= _c2st(posterior, data, task, seed)
    if not plots:
        return results, {}
    draws = posterior.sample(jax.random.key(seed), take(data.x, 0), 10 * config.eval.draws)
    title = "The posterior for one held-out simulation; orange marks its true parameters"
    figures = {"corner": diagnostics.plot_corner(draws, posterior.names, data.theta[0], title)}
    figures |= {"coverage": diagnostics.plot_coverage(assessment), "ranks": diagnostics.plot_ranks(assessment)}
    return results, {name: Image(figure) for name, figure in figures.items()}


def _c2st(posterior: Posterior, data: Simulations, task: Task | None, seed: int) -> dict[str, Any]:
    key = jax.random.key(seed)
    if task and task.reference:
        rng, x = np.random.default_rng(seed), take(data.x, slice(C2ST_OBSERVATIONS))
        draws = np.asarray(posterior.sample(key, x, C2ST_DRAWS))
        scores = [
            diagnostics.c2st(task.reference(rng, take(x, i), C2ST_DRAWS), a, seed=seed) for i, a in enumerate(draws)
        ]
        return {"c2st": float(np.mean(scores)), "c2st_against": "exact draws"}
    # Without an exact posterior: can true pairs (θ*, x) be told from pairs (draw, x) of other simulations?
    data = data.take(np.random.default_rng(seed).permutation(len(data)))  # The halves of a sorted table differ.
    x, half = posterior.accept(data.x), len(data) // 2
    inputs = np.asarray(features(posterior.spec.layout.scale(x.centred, posterior.weights["x"])))
    if inputs.shape[1] > C2ST_WIDTH:  # The classifier grows with the width, so keep the principal components.
        inputs = inputs @ np.linalg.svd(inputs - inputs.mean(0), full_matrices=False)[2][:C2ST_WIDTH].T
    true, drawn = (np.hstack([theta, inputs]) for theta in (data.theta, posterior.sample(key, x, 1)[:, 0]))
    return {"c2st": diagnostics.c2st(true[:half], drawn[half:], seed=seed), "c2st_against": "simulated pairs"}
