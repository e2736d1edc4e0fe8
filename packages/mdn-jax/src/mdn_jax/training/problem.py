"""Turns simulations and a config into what training needs: the model's spec, its scaling, and scaled arrays."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import BUILT_IN_SUMMARIES, ModelConfig
from mdn_jax.data.rows import Rows, values_of
from mdn_jax.data.simulations import Simulations
from mdn_jax.models.networks import Networks, Weights, features
from mdn_jax.models.observations import Layout
from mdn_jax.models.posterior import Spec
from mdn_jax.models.scaling import Scaling, fit_scaling
from mdn_jax.runtime.compiling import compiled
from mdn_jax.stored import build_summary
from trainkeel.commands import PYTHON_OBJECT
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
MAX_PARAMETERS = 200
# The joint mixture's default number of components, for up to so many parameters.
COMPONENTS = ((3, 20), (8, 10), (MAX_PARAMETERS, 5))
MAX_LINEAR_ROWS, MAX_LINEAR_FEATURES = 50_000, 2000


class Batch(NamedTuple):
    """B scaled simulations."""

    x: Any  # The observations, as the networks take them.
    t: Any  # [B, d]: θ after its link and scaling, in the space of the mixtures.
    log_jacobian: Any  # [B]: the log determinant of that map, which puts the losses in the user's units.


@dataclass(frozen=True)
class Problem:
    """A model and the simulations to train it on."""

    spec: Spec
    networks: Networks
    train: Simulations
    validation: Simulations
    shorten: bool  # Whether training also sees observations with fewer rows.

    @property
    def weight_decay(self) -> float:
        """The default weight decay. Sharp posteriors in few dimensions need little, and many dimensions need much."""
        d, size = len(self.spec.names), math.prod(self.spec.layout.shape)
        return round(min(0.5, 0.012 * d * max(d, size / 2) * (9000 / len(self.train)) ** 0.5), 4)

    def fit_scalings(self) -> Weights:
        """Fit the scalings of x and θ on the training rows. Only θ of Gaussian components is scaled."""
        linked = np.asarray(compiled(self.spec.links.forward)(self._theta(self.train))[0], np.float64)
        gaussian = np.array(self.networks.families) == "gaussian"
        fields = zip(Scaling._fields, fit_scaling(linked), (0, 1, 0), strict=True)
        theta = {name: np.where(gaussian, field, neutral).astype(np.float32) for name, field, neutral in fields}
        return {"x": self.spec.layout.fit_statistics(self.train.x), "theta": theta}

    def scaled(self, weights: Weights) -> tuple[Batch, Batch]:
        """Return the training rows and the validation rows, scaled."""
        layout = self.spec.layout

        def scale(weights: Weights, x: Any, theta: Any) -> Batch:
            linked, link_slope = self.spec.links.forward(theta)
            t, scaling_slope = Scaling(**weights["theta"]).forward(linked)
            return Batch(layout.scale(x, weights["x"]), t, (link_slope + scaling_slope).sum(-1))

        # Both splits are scaled in one call, so that it is compiled once.
        parts = [layout.accept(data.x, weights["x"], check=False) for data in (self.train, self.validation)]
        x = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        theta = np.concatenate([self._theta(self.train), self._theta(self.validation)])
        both = jax.device_get(compiled(scale)(weights, x, theta))
        n = len(self.train)
        return jax.tree.map(lambda a: a[:n], both), jax.tree.map(lambda a: a[n:], both)

    def base(self, train: Batch, residual: bool) -> Weights:
        """Fit a Gaussian around the least-squares regression of θ on x, or without `residual` around θ's mean."""
        part = jax.tree.map(lambda a: a[:MAX_LINEAR_ROWS], train)
        y = np.stack([_latent(t, family) for t, family in zip(part.t.T, self.networks.families, strict=True)], -1)
        x = np.asarray(compiled(features)(part.x) if isinstance(part.x, Rows) else features(part.x), np.float64)
        n, p = x.shape
        slope, freedom = np.zeros((p, y.shape[1])), n - 1
        if residual and p <= min(MAX_LINEAR_FEATURES, n // 2):
            centred = x - x.mean(0)
            slope = np.linalg.solve(centred.T @ centred + 1e-6 * n * np.eye(p), centred.T @ (y - y.mean(0)))
            freedom -= p
        intercept = (y - x @ slope).mean(0)
        errors = y - x @ slope - intercept
        factor = np.linalg.cholesky(errors.T @ errors / freedom + 1e-8 * np.diag(y.var(0) + 1e-12))
        base = {"slope": slope, "intercept": intercept, "factor": factor, "whitener": np.tril(np.linalg.inv(factor))}
        base["logit_offsets"] = np.zeros(self.networks.config.components or 1)
        return {name: array.astype(np.float32) for name, array in base.items()}

    def _theta(self, data: Simulations) -> NDArray[Any]:
        """Return θ with each value on a bound moved half-way to its neighbour, so the link makes no outlier of it."""
        theta = data.theta.astype(np.float32)
        for column, (low, high, count) in zip(theta.T, self.spec.supports, strict=True):
            inside = column[(np.float32(low) < column) & (column < np.float32(high))]
            if not count and len(inside):
                column[column <= np.float32(low)] = (low + inside.min()) / 2
                column[column >= np.float32(high)] = (high + inside.max()) / 2
        return theta


def _latent(t: NDArray[Any], family: str) -> Any:
    """Map t to the real line on which the family's heads place their components; see `Family.from_head`."""
    t = t.astype(np.float64)
    if family == "gaussian":
        return t
    if family == "beta":
        return np.log(t / (1 - t))
    return np.log(t if family == "gamma" else t + 0.5)


def build_problem(data: Simulations, model: ModelConfig, fraction: float, module: nn.Module | None = None) -> Problem:
    """Check the data, settle the model's automatic keys, and hold out a `fraction` of the rows."""
    _check_parameters(data)
    summary = PYTHON_OBJECT if module is not None and model.summary is None else model.summary or data.summary
    model = _resolve(dataclasses.replace(model, summary=summary), data)
    if module is None and summary == PYTHON_OBJECT:
        raise UserError(f"model.summary={summary} stands for one passed as summary=; name it as module:factory")
    if module is None and summary not in (None, *BUILT_IN_SUMMARIES):
        module = build_summary(model)
    data = dataclasses.replace(data, x=_arrange(data.x, summary))
    train, validation = data.split(fraction)
    layout, shorten = Layout(values_of(data.x).shape[1:], data.columns), False
    if isinstance(data.x, Rows):
        counts = data.x.mask.sum(1)
        # A varying number of rows may carry information about θ, so dropping rows would bias the posterior.
        least = model.min_rows or (1 if summary == "set" and np.ptp(counts) == 0 else counts.max())
        shorten = bool(least < counts.max())
        rows = int(min(least, counts.min())), int(counts.max())
        layout = dataclasses.replace(layout, rows=rows, timed=data.x.times is not None)
        model = dataclasses.replace(model, min_rows=int(least))
    families = tuple(support.family(model.family == "native") for support in data.supports)
    networks = Networks(model, families, layout, module)
    return Problem(Spec(data.names, data.supports, layout, networks), networks, train, validation, shorten)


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
    counts = [name for name, support in zip(data.names, data.supports, strict=True) if support.discrete]
    if model.kind == "joint" and counts:
        raise UserError(f"the joint model takes continuous parameters only, and {counts[0]} is a count; use copula")
    if model.kind == "auto":
        model = dataclasses.replace(model, kind="copula" if counts or model.family == "native" else "joint")
    by_size = next(components for limit, components in COMPONENTS if len(data.names) <= limit)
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
