"""`infer`: posterior draws for real observations."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from mdn_jax.configure import reading_config
from mdn_jax.data.observed import read_observations
from mdn_jax.data.simulations import as_numbers
from mdn_jax.devices import find_devices
from mdn_jax.draws import SUFFIXES, Draws, import_arviz
from mdn_jax.observations import Layout
from mdn_jax.rows import Rows, take, values_of
from mdn_jax.stored import open_model, read_posterior
from trainkeel.errors import UserError
from trainkeel.files import PathLike, atomic_file, check_output
from trainkeel.keys import Overrides, named_keys
from trainkeel.media import Image
from trainkeel.stored import Weights

log = logging.getLogger(__name__)
MAX_VALUES = 5 * 10**8


def infer(
    path: PathLike,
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
) -> Draws:
    """Draw from the posterior of each observation. Printing the result gives the summary table.

    Args:
        observations: A CSV whose columns are matched by name, an NPZ with `x`, an array or `Rows`.
        out: A .csv, .npz or .nc file for the draws.
        summary_out: A .csv file for the summary table.
        plot: A .png file for the corner plot of the first observation.
    """
    is_file = isinstance(observations, str | os.PathLike)
    _check_outputs(
        {out: SUFFIXES}, {summary_out: (".csv",)}, {plot: (".png",)}, source=observations if is_file else None
    )
    found = open_model(path, checkpoint)
    saved = found.about.get("config", {})
    saved = {"data": {key: saved["data"][key] for key in ("group", "time")}} if saved else {}
    config = reading_config(saved, overrides, ("data.decimal", "data.group", "data.time", "run.device"))
    with jax.default_device(find_devices(config.run.device)[0]):
        posterior = read_posterior(found, weights, allow_code, summary)
        layout, x = posterior.spec.layout, observations
        labels: list[str] = []
        if is_file:
            x, labels = read_observations(Path(x), layout, config.data, "data.group" in named_keys(overrides))
        x = _as_batch(layout.in_order(x), layout)
        count = len(values_of(x))
        if not 0 < count * draws * len(posterior.names) <= MAX_VALUES:
            raise UserError(f"--draws {draws} for {count} observations: the limit is from 1 to {MAX_VALUES:,} values")
        values = np.asarray(posterior.sample(jax.random.key(seed % 2**31), x, draws))
    result = Draws(values, posterior.names, tuple(labels or map(str, range(count))), x)
    if out:
        log.info("wrote %s", result.save(out))
    if summary_out:
        result.save_summary(summary_out)
    if plot:
        from mdn_jax.diagnostics import plot_corner

        with atomic_file(plot) as file:
            file.write(Image(plot_corner(values[0], result.names, title=f"Observation {result.labels[0]}")).data)
    return result


def _check_outputs(*outputs: dict[Any, tuple[str, ...]], source: PathLike | None) -> None:
    taken = [Path(source).resolve()] if source else []
    for path, suffixes in (item for output in outputs for item in output.items() if item[0]):
        if check_output(path, *suffixes).resolve() in taken:
            raise UserError(f"{path} is named twice; writing it would overwrite the observations or another result")
        taken.append(Path(path).resolve())
        if Path(path).suffix.lower() == ".nc":
            import_arviz()


def _as_batch(x: Any, layout: Layout) -> Any:
    """With exactly one leading axis."""
    values = as_numbers(values_of(x), "the observations")
    if layout.rows is None:
        values = values.reshape(-1, 1) if layout.shape == (1,) and values.ndim < 2 else values
        if values.ndim == 2 and values.shape[1] == math.prod(layout.shape):  # From a table, for summary=flat.
            values = values.reshape(-1, *layout.shape)
    x = x._replace(values=values) if isinstance(x, Rows) else values
    if layout.rows is None and isinstance(x, Rows) and np.all(x.mask) and x.times is None:
        x = values
    layout.check_shape(x)
    if values.ndim == len(layout.shape):
        return take(jax.tree.map(np.asarray, x, is_leaf=lambda part: isinstance(part, list)), None)
    if values.ndim > len(layout.shape) + 1:
        raise UserError(f"the observations have shape {values.shape}; expected one leading axis at most")
    return x
