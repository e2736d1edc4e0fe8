"""Checks simulations against a config, settles the model's automatic keys, and builds the problem to train."""

import dataclasses
import logging
import math
from typing import Any

import flax.linen as nn
import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import BUILT_IN_SUMMARIES, CopulaConfig, ModelConfig, TrainConfig
from mdn_jax.data.rows import Rows, values_of
from mdn_jax.data.simulations import Simulations
from mdn_jax.data.supports import MAX_CATEGORIES
from mdn_jax.models.ensemble import build_networks, single_networks
from mdn_jax.models.observations import Layout
from mdn_jax.models.spec import Spec
from mdn_jax.stored import Stored, build_summary
from mdn_jax.training.problem import Problem
from trainkeel.commands import PYTHON_OBJECT
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
MAX_PARAMETERS = 200
# The joint mixture's default number of components, for up to so many parameters.
COMPONENTS = ((3, 20), (8, 10), (MAX_PARAMETERS, 5))
COMPONENTS_PER_CATEGORY = 4  # It has at least this many for each combination of categories.
MAX_MODELLED = 1000  # The most columns that a likelihood models.


def build_problem(data: Simulations, config: TrainConfig, module: nn.Module | None = None) -> Problem:
    """Return the problem of training on `data`, of which some rows are held out. `module` is a summary network."""
    _check_parameters(data)
    model, missing = config.model, config.data.missing
    if model.kind == "auto" and config.run.init_from and any(support.discrete for support in data.supports):
        model = dataclasses.replace(model, kind=Stored(config.run.init_from).info.get("model", {}).get("kind", "auto"))
    summary = PYTHON_OBJECT if module is not None and model.summary is None else model.summary or data.summary
    model = _resolve(dataclasses.replace(model, summary=summary), data)
    if module is None and summary == PYTHON_OBJECT:
        raise UserError(f"model.summary={summary} stands for one passed as summary=; name it as module:factory")
    if module is None and summary not in (None, *BUILT_IN_SUMMARIES):
        module = build_summary(model)
    data = dataclasses.replace(data, x=_arrange(data.x, summary))
    train, validation = data.split(config.data.eval_fraction)
    layout, shorten = Layout(values_of(data.x).shape[1:], data.columns, missing=missing is not None), False
    if isinstance(data.x, Rows):
        counts = data.x.mask.sum(1)
        # A varying number of rows may carry information about θ, so dropping rows would bias the posterior.
        least = model.min_rows or (1 if summary == "set" and np.ptp(counts) == 0 else counts.max())
        shorten = bool(least < counts.max())
        rows = int(min(least, counts.min())), int(counts.max())
        layout = dataclasses.replace(layout, rows=rows, timed=data.x.times is not None)
        model = dataclasses.replace(model, min_rows=int(least))
    informative = _screen(train, layout) if model.screen else None
    columns, whole = _likelihood_columns(train, layout, informative) if "likelihood" in model.ensemble else ((), ())
    model = _usable_members(model, data, layout, len(columns))
    architecture = build_networks(model, data.supports, layout, module, columns, whole)
    return Problem(
        spec=Spec(data.names, data.supports, layout, architecture),
        model=model,
        networks=single_networks(model, data.supports, layout, module),
        train=train,
        validation=validation,
        shorten=shorten,
        hidden_share=missing or 0.0,
        informative=informative,
    )


def _screen(train: Simulations, layout: Layout) -> NDArray[np.bool_] | None:
    """Return which columns show a trace of θ, or None if all are kept."""
    from mdn_jax.training.screening import informative_columns  # SciPy's statistics are slow to import.

    if layout.rows:
        log.info("model.screen keeps all columns of a set or a sequence")
        return None
    kept = informative_columns(train.theta, layout.columns(train.x))
    if kept.all():
        return None
    names = ", ".join(layout.name(int(j)) for j in np.flatnonzero(~kept)[:5]) + (", ..." if (~kept).sum() > 5 else "")
    log.info("%d of %d columns show no trace of θ and are screened out: %s", (~kept).sum(), len(kept), names)
    return kept


def _likelihood_columns(
    train: Simulations, layout: Layout, informative: NDArray[np.bool_] | None
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Return the columns that a likelihood would model, and whether each holds whole numbers only."""
    values = layout.columns(train.x)
    columns = np.flatnonzero((np.ptp(values, axis=0) > 0) & (True if informative is None else informative))
    return tuple(columns.tolist()), tuple((values == np.floor(values)).all(0)[columns].tolist())


def _usable_members(model: ModelConfig, data: Simulations, layout: Layout, columns: int) -> ModelConfig:
    """Leave the networks that cannot model these simulations out of the ensemble, and say so."""
    obstacles = {}
    if layout.rows or layout.missing or not 0 < columns <= MAX_MODELLED:
        obstacles["likelihood"] = f"an x of a fixed shape, with no missing cell and 1 to {MAX_MODELLED:,} columns"
    if any(support.discrete for support in data.supports):
        obstacles |= dict.fromkeys(("likelihood", "flow"), "continuous parameters")
    if any(support.labels for support in data.supports):
        obstacles["copula"] = "parameters that are not categorical"
    usable = tuple(kind for kind in model.ensemble if kind not in obstacles)
    for kind in (kind for kind in dict.fromkeys(model.ensemble or [model.kind]) if kind in obstacles):
        if set(usable) <= {"likelihood"}:
            raise UserError(f"the {kind} model needs {obstacles[kind]}; use joint")
        log.info("the ensemble does without its %s, which needs %s", kind, obstacles[kind])
    return dataclasses.replace(model, ensemble=usable)


def _check_parameters(data: Simulations) -> None:
    """Refuse parameters that float32 cannot resolve, and warn of one that looks like an undeclared count."""
    if len(data.names) > MAX_PARAMETERS:
        raise UserError(f"{len(data.names)} parameters are more than the limit of {MAX_PARAMETERS}")
    for name, column, support in zip(data.names, data.theta.T, data.supports, strict=True):
        if len(column) > 1 and np.ptp(column) <= 1e-5 * np.abs(column).max():
            advice = "leave it out" if np.ptp(column) == 0 else "float32 cannot resolve that, so subtract an offset"
            raise UserError(f"the parameter {name} hardly varies (it is about {column[0]:.9g}); {advice}")
        if 0 < np.ptp(column) < 1e-37:
            raise UserError(f"the parameter {name} is too small for float32; rescale it or take logarithms")
        room = min(column.min() - support.low, support.high - column.max())
        if not support.discrete and math.isfinite(room) and 0 < np.ptp(column) <= 1e-5 * room:
            raise UserError(f"the support {support} of {name} is too wide for float32 to resolve its values; narrow it")
        if not support.discrete and (column == np.floor(column)).all() and np.ptp(column) < min(1000, len(column) / 2):
            log.warning("%s holds whole numbers only; if it is a count, declare its support as count", name)


def _resolve(model: ModelConfig, data: Simulations) -> ModelConfig:
    """Choose the model's kind and its number of components, where the config leaves them open."""
    combinations = math.prod(len(support.labels) or 1 for support in data.supports)
    if model.kind == "auto":
        only_counts = combinations == 1 and any(support.discrete for support in data.supports)
        wants_copula = model.family == "native" or (only_counts and model.copula != CopulaConfig())
        model = dataclasses.replace(model, kind="copula" if wants_copula else "joint")
    if combinations > MAX_CATEGORIES:
        raise UserError(f"the categorical parameters have {combinations} combinations; the limit is {MAX_CATEGORIES}")
    if model.components is not None and model.components < combinations:
        raise UserError(f"model.components={model.components} is too few for {combinations} combinations of categories")
    by_size = next(components for limit, components in COMPONENTS if len(data.names) <= limit)
    by_size = combinations * max(math.ceil(by_size / combinations), COMPONENTS_PER_CATEGORY)
    return dataclasses.replace(model, components=model.components or (8 if model.kind == "copula" else by_size))


def _arrange(x: Any, summary: str | None) -> Any:
    """Return x as the summary network reads it: an array, or `Rows` with a mask."""
    values = values_of(x)
    if summary is None and values.ndim > 2:
        choice = "set (exchangeable rows), sequence (ordered rows) or flat (one long vector)"
        raise UserError(f"x has shape {values.shape}; say how to read it with summary= (model.summary): {choice}")
    if summary == "flat" and isinstance(x, Rows):
        if not x.mask.all() or x.times is not None:
            raise UserError("summary=flat cannot use masks, times or different lengths; use set or sequence")
        return values
    if summary in ("set", "sequence") and values.ndim != 3:
        raise UserError(f"summary={summary} needs x [N, rows, columns], got {values.shape}; one column is x[..., None]")
    if summary == "set" and isinstance(x, Rows) and x.times is not None:
        raise UserError("summary=set would ignore the times; use sequence, or make them a column")
    if values.ndim == 3 and summary != "flat" and not isinstance(x, Rows):
        return Rows(values, np.ones(values.shape[:2], bool))
    return x
