"""`infer`: draws from the posterior for real observations."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import DataConfig
from mdn_jax.data.rows import take, values_of
from mdn_jax.data.tasks import Task
from mdn_jax.inference import arviz_groups
from mdn_jax.inference.draws import SUFFIXES, Draws
from mdn_jax.inference.misfit_warning import check_fit
from mdn_jax.inference.observed import as_batch, read_observations
from mdn_jax.models.observations import Accepted, Layout
from mdn_jax.models.posterior import Posterior
from mdn_jax.runtime.compiling import deterministic_kernels
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import Stored, read_posterior, reading_config, stored_task
from trainkeel.commands import Weights
from trainkeel.config import Overrides, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_output, refuse_url
from trainkeel.logs import Progress
from trainkeel.scopes import restores_settings, until_call_ends

log = logging.getLogger(__name__)
MAX_VALUES = 5 * 10**8
BLOCK = 2**22  # About this many values are drawn in one call, which bounds the memory beside the result.
FIGURES = (".png", ".pdf", ".svg")
KEYS = ("data.decimal", "data.group", "data.time", "run.device", "run.deterministic")


@restores_settings
def infer(
    path: PathLike | Posterior,
    observations: Any,
    out: PathLike | None = None,
    *,
    draws: int = 4000,
    seed: int = 0,
    summary_out: PathLike | None = None,
    plot: PathLike | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    summary: nn.Module | None = None,
    given: Mapping[str, str | int] | None = None,
    predictive: PathLike | None = None,
    task: Task | None = None,
) -> Draws:
    """Draw from the posterior of each observation, and test whether the simulator could have produced it.

    Args:
        path: A run folder, a checkpoint, an export or a `Posterior`.
        observations: A CSV file whose columns are matched by name, an NPZ file with `x`, a data frame, an array or
            `Rows`.
        out: A .csv, .npz or .nc file for the draws.
        draws: The number of draws for each observation.
        seed: The seed of the draws.
        summary_out: A .csv file for the summary table.
        plot: A .png, .pdf or .svg file for the corner plot of the first observation.
        overrides: Any of `data.decimal`, `data.group`, `data.time`, `run.device` and `run.deterministic`, and for
            `predictive` `data.task`.
        checkpoint: Which of a run's checkpoints to read: `best`, `last` or a step.
        weights: `raw` for the weights that the optimizer held, in place of the EMA weights.
        allow_code: Import the `module:factory` that the model names as its summary network or its simulator.
        summary: That network itself, in place of importing it.
        given: Labels of categorical parameters to condition on, such as `{"model": "erlang"}`.
        predictive: A file for the prior and posterior predictive checks, which run the simulator: a figure of the
            first observation as .png, .pdf or .svg, or all observations as .nc for ArviZ.
        task: The simulator for those checks, in place of the run's `data.task`.

    Returns:
        The draws. Printing them gives the summary table.

    Raises:
        UserError: If the observations do not fit the model, or an output would replace an input.
    """
    stored = None if isinstance(path, Posterior) else Stored(path, checkpoint, weights, allow_code)
    outputs = [(out, SUFFIXES), (summary_out, (".csv",)), (plot, FIGURES), (predictive, (*FIGURES, ".nc"))]
    _check_outputs(outputs, [observations, *(stored.inputs if stored else ())])
    saved, named = stored.config_values().get("data", {}) if stored else {}, named_keys(overrides)
    kept = {key: saved[key] for key in ("group", "time", "task", "task_kwargs") if key in saved}
    config = reading_config({"data": kept} if kept else {}, overrides, (*KEYS, "data.task") if predictive else KEYS)
    if predictive and task is None:
        if config.data.task is None:
            raise UserError("a predictive check runs the simulator; name it as data.task, or pass task=")
        task = stored_task(config.data, str(path), allowed=allow_code or "data.task" in named)
    until_call_ends(deterministic_kernels(config.run.deterministic))
    with jax.default_device(find_devices(config.run.device)[0]):
        posterior = read_posterior(stored, summary) if stored else path
        assert isinstance(posterior, Posterior)
        posterior, layout = posterior.given(**given or {}), posterior.spec.layout
        x, labels, index = _observations(observations, layout, config.data, grouped="data.group" in named)
        if not 0 < len(labels) * draws * len(posterior.names) <= MAX_VALUES:
            limit = f"the limit is from 1 to {MAX_VALUES:,} values"
            raise UserError(f"--draws {draws} for {len(labels)} observations: {limit}")
        accepted = posterior.accept(x)
        p_values = check_fit(posterior, accepted.centred, labels)
        values = _draw(posterior, accepted, draws, seed)
        probabilities = _probabilities(posterior, accepted)
    result = Draws(values, posterior.names, labels, x, p_values, probabilities, layout.names, index)
    if out:
        log.info("wrote %s", result.save(out))
    if summary_out:
        log.info("wrote %s", result.save_summary(summary_out))
    if plot:
        from mdn_jax.diagnostics import plot_corner  # Matplotlib is slow to import.

        conditions = "".join(f", given {name} = {label}" for name, label in (given or {}).items())
        _save_figure(plot_corner(result, title=f"Observation {result.labels[0]}{conditions}"), plot)
        log.info("wrote %s", plot)
    if predictive and task:
        _write_predictions(task, result, seed, Path(predictive))
        log.info("wrote %s", predictive)
    return result


def _observations(x: Any, layout: Layout, data: DataConfig, grouped: bool) -> tuple[Any, tuple[str, ...], Any]:
    """Return the observations with one leading axis, a label for each, and a data frame's index if it labels them."""
    labels: Any = []
    index = None
    if isinstance(x, str | os.PathLike):
        x, labels = read_observations(Path(refuse_url(x)), layout, data, grouped)
    elif hasattr(x, "iloc") and x.ndim == 2:
        labels = index = _row_labels(x, layout)
    elif hasattr(x, "iloc") and x.name is not None:  # It is one row of a data frame.
        labels = [x.name]
    x = as_batch(layout.in_order(x), layout)
    if len(labels) != (count := len(values_of(x))):  # The frame's rows may be those of one set or sequence.
        labels, index = range(count), None
    return x, tuple(map(str, labels)), index


def _row_labels(frame: Any, layout: Layout) -> Any:
    """Return a data frame's index. If that only counts the rows, a column of distinct texts is taken, as in a CSV."""
    if layout.names and frame.index.name is None and list(frame.index) == list(range(len(frame))):
        for name, column in frame.items():
            if str(name) not in layout.names and column.is_unique and all(isinstance(cell, str) for cell in column):
                return frame.set_index(name).index
    return frame.index


def _draw(posterior: Posterior, x: Accepted, n: int, seed: int) -> NDArray[Any]:
    """Draw for the observations in blocks, [observations, n, d]. A sampler takes them one by one, to show progress."""
    count, d, key = len(values_of(x.centred)), len(posterior.names), jax.random.key(seed % 2**31)
    size = 1 if "likelihood" in posterior.weights else max(BLOCK // (n * d), 1)
    if count <= size:
        return np.asarray(posterior.sample(key, x, n))
    values = np.empty((count, n, d), posterior.weights["x"]["origin"].dtype)
    with Progress("drawing", count, unit="observations") as progress:
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count  # The last block is filled up, so it is not compiled anew.
            block = posterior.sample(jax.random.fold_in(key, start), x.take(rows), n)
            values[start : start + size] = np.asarray(block)[: count - start]
            progress.update(min(start + size, count))
    return values


def _probabilities(posterior: Posterior, x: Accepted) -> dict[str, dict[str, NDArray[Any]]]:
    """Return the exact probability of each label of each categorical parameter, [observations]."""
    if not (most := max(len(support.labels) for support in posterior.supports)):
        return {}
    numbers = np.arange(most)[:, None, None] * np.ones(len(posterior.names))  # [labels, 1, d]
    masses = np.exp(np.asarray(posterior.marginal_log_prob(numbers, x), np.float64))
    masses /= np.maximum(masses.sum(0), 1e-300)  # This removes the rounding of float32.
    named = enumerate(zip(posterior.names, posterior.supports, strict=True))
    return {name: dict(zip(own.labels, masses[..., j], strict=False)) for j, (name, own) in named if own.labels}


def _write_predictions(task: Task, draws: Draws, seed: int, path: Path) -> None:
    from mdn_jax.diagnostics import plot_predictions, predict

    if path.suffix.lower() == ".nc":
        data = predict(task, draws, seed=seed).to_arviz()
        with atomic_file(check_output(path)) as file:
            arviz_groups.write_netcdf(data, file)
    else:
        first = dataclasses.replace(draws, values=draws.values[:1], labels=draws.labels[:1], x=take(draws.x, slice(1)))
        _save_figure(plot_predictions(predict(task, first, seed=seed)), path)


def _save_figure(figure: Any, path: PathLike) -> None:
    with atomic_file(path := check_output(path)) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _check_outputs(outputs: list[tuple[PathLike | None, tuple[str, ...]]], inputs: list[object]) -> None:
    """Check each output that was asked for, with the suffixes that it may have."""
    taken = []
    for path, suffixes in outputs:
        if not path:
            continue
        place = check_output(path, *suffixes, inputs=inputs)
        if place.resolve() in taken:
            raise UserError(f"{path} is named twice; writing it would overwrite another result")
        taken.append(place.resolve())
        if place.suffix.lower() == ".nc":
            arviz_groups.require_netcdf()
