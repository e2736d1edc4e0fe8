"""`infer`: draws from the posterior for real observations."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from mdn_jax.data.rows import Rows, plain_rows, take, values_of
from mdn_jax.inference.draws import SUFFIXES, Draws, require_netcdf
from mdn_jax.inference.observed import read_observations
from mdn_jax.models.observations import Layout
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import Stored, read_posterior, reading_config
from trainkeel.commands import Weights
from trainkeel.config import Overrides, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_output, refuse_url
from trainkeel.logs import Image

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
    """Draw from the posterior of each observation.

    Args:
        path: A run folder, a checkpoint or an export.
        observations: A CSV file whose columns are matched by name, an NPZ file with `x`, an array or `Rows`.
        out: A .csv, .npz or .nc file for the draws.
        draws: The number of draws for each observation.
        seed: The seed of the draws.
        summary_out: A .csv file for the summary table.
        plot: A .png file for the corner plot of the first observation.
        overrides: Any of `data.decimal`, `data.group`, `data.time` and `run.device`.
        checkpoint: Which of a run's checkpoints to read: `best`, `last` or a step.
        weights: `raw` for the weights that the optimizer held, in place of the EMA weights.
        allow_code: Import the `module:factory` that the model names as its summary network.
        summary: That network itself, in place of importing it.

    Returns:
        The draws. Printing them gives the summary table.

    Raises:
        UserError: If the observations do not fit the model, or an output would replace an input.
    """
    stored = Stored(path, checkpoint, weights, allow_code)
    _check_outputs([(out, SUFFIXES), (summary_out, (".csv",)), (plot, (".png",))], [observations, *stored.inputs])
    saved = stored.config_values()
    saved = {"data": {key: saved["data"][key] for key in ("group", "time")}} if saved else {}
    config = reading_config(saved, overrides, ("data.decimal", "data.group", "data.time", "run.device"))
    with jax.default_device(find_devices(config.run.device)[0]):
        posterior = read_posterior(stored, summary)
        layout, x = posterior.spec.layout, observations
        labels: list[str] = []
        if isinstance(x, str | os.PathLike):
            grouped = "data.group" in named_keys(overrides)
            x, labels = read_observations(Path(refuse_url(x)), layout, config.data, grouped)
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
        from mdn_jax.diagnostics import plot_corner  # Matplotlib is slow to import.

        with atomic_file(plot) as file:
            file.write(Image(plot_corner(values[0], result.names, title=f"Observation {result.labels[0]}")).data)
    return result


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
            require_netcdf()


def _as_batch(x: Any, layout: Layout) -> Any:
    """Return the observations in the model's shape, with exactly one leading axis."""
    rows = plain_rows(x, "the observations")
    values, keeps_rows = rows.values, isinstance(x, Rows) or rows.mask is not None
    if layout.rows is None:
        values = values.reshape(-1, 1) if layout.shape == (1,) and values.ndim < 2 else values
        if values.ndim == 2 and values.shape[1] == math.prod(layout.shape):  # A table has flattened them.
            values = values.reshape(-1, *layout.shape)
        # A model of a fixed shape takes the values of `Rows` that hide nothing and have no times.
        keeps_rows = isinstance(x, Rows) and not (np.all(x.mask) and x.times is None)
    x = rows._replace(values=values) if keeps_rows else values
    layout.check_shape(x)
    if values.ndim == len(layout.shape):
        return take(x, None)
    if values.ndim > len(layout.shape) + 1:
        raise UserError(f"the observations have shape {values.shape}; expected one leading axis at most")
    return x
