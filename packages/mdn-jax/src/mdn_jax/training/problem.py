"""What training needs of a model and its simulations: the statistics to store, and scaled arrays."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.config import ModelConfig
from mdn_jax.data.rows import Rows, take
from mdn_jax.data.simulations import Simulations
from mdn_jax.distributions.mixed_mixture import allowed_couplings, continuous_first
from mdn_jax.models.links import linked_theta
from mdn_jax.models.misfit import MAX_FITTED, MAX_HELD_OUT, MAX_WIDTH, fit_misfit, misfit_p_values
from mdn_jax.models.networks import Networks, Weights, features
from mdn_jax.models.regions import Region
from mdn_jax.models.scaling import Scaling, fit_scaling
from mdn_jax.models.spec import Spec
from mdn_jax.runtime.compiling import compiled
from mdn_jax.training.hiding import hide_cells, shorten

MAX_LINEAR_ROWS, MAX_LINEAR_FEATURES = 50_000, 2000


class Batch(NamedTuple):
    """B scaled simulations."""

    x: Any  # The observations, as the networks take them.
    t: Any  # [B, d]: θ after its link and scaling, in the space of the mixtures.
    log_jacobian: Any  # [B]: the log determinant of that map, which puts the losses in the user's units.


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model and the simulations to train it on."""

    spec: Spec
    model: ModelConfig  # None of its keys is left at auto.
    networks: Networks  # The networks that are trained. An ensemble has a problem for each of its own.
    train: Simulations
    validation: Simulations
    shorten: bool  # Whether training also sees observations with fewer rows.
    hidden_share: float  # The share of cells that training hides.
    informative: NDArray[np.bool_] | None  # The columns that have passed the screening, if it has dropped any.
    # After rounds: the first round's rows, the observation, and the regions of the later rounds.
    from_prior: Simulations | None = None
    observation: Any = None
    regions: tuple[Region, ...] = ()

    @property
    def weight_decay(self) -> float:
        """The default weight decay. Sharp posteriors in few dimensions need little, and many dimensions need much."""
        d = max(sum(not support.labels for support in self.spec.supports), 1)  # A category has no mean to learn.
        size = math.prod(self.spec.layout.shape) if self.informative is None else int(self.informative.sum())
        return round(min(0.5, 0.012 * d * max(d, size / 2) * (9000 / len(self.train)) ** 0.5), 4)

    def linked(self, data: Simulations) -> NDArray[np.float64]:
        """Return the θ of these rows after its links, [N, d]."""
        return np.asarray(linked_theta(self.spec.links, self._theta(data)), np.float64)

    def fit_scalings(self) -> Weights:
        """Fit the scalings of x and θ on the training rows. Only θ of Gaussian components is scaled."""
        gaussian = np.array(self.networks.families) == "gaussian"
        fields = zip(Scaling._fields, fit_scaling(self.linked(self.train)), (0, 1, 0), strict=True)
        theta = {name: np.where(gaussian, field, neutral).astype(np.float32) for name, field, neutral in fields}
        layout = self.spec.layout
        x = layout.fit_statistics(self.train.x)
        if layout.missing:  # These are the columns in which training sees missing cells.
            x["gaps"] = (np.isnan(layout.columns(self.train.x)).any(0) | bool(self.hidden_share)).astype(np.float32)
        return {"x": x, "theta": theta}

    def fit_checks(self, weights: Weights) -> Weights:
        """Return what checks a user's observations: the misfit test, and after rounds their observation and regions."""
        layout, data, rng = self.spec.layout, self.from_prior or self.train, np.random.default_rng(0)
        rows = rng.permutation(len(data))[: MAX_FITTED + MAX_HELD_OUT]
        x = layout.accept(take(data.x, rows), weights["x"], check=False)
        if self.shorten:  # The test's reference must have as few rows as the observations may have.
            x = compiled(shorten, (2, 3))(x, jax.random.key(0), self.model.min_rows or 1, self.model.summary != "set")
        if self.hidden_share and (layout.rows or layout.width > MAX_WIDTH):  # The test cannot fill the gaps of these.
            x = compiled(hide_cells, (2,))(x, jax.random.key(0), self.hidden_share)
        checks: Weights = {"misfit": fit_misfit(jax.device_get(x), self.model.summary != "set", rng)}
        if self.observation is not None:
            centred = layout.accept(self.observation, weights["x"], check=False)
            checks["misfit"]["observation_p_value"] = misfit_p_values(checks["misfit"], centred).astype(np.float32)
            checks |= {"observation": layout.columns(centred).astype(np.float32), "regions": list(self.regions)}
        return checks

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
        return self._split(jax.device_get(compiled(scale)({key: weights[key] for key in ("x", "theta")}, x, theta)))

    def example_input(self) -> Any:
        """Return a batch of one scaled observation, from which a network takes the shapes of its weights."""
        layout, zeros = self.spec.layout, np.zeros((1, *self.spec.layout.shape), np.float32)
        return Rows(zeros, np.ones(zeros.shape[:2], bool), zeros[..., 0]) if layout.rows else zeros

    def base(self, train: Batch, residual: bool) -> Weights:
        """Fit a Gaussian around the least-squares regression of θ on x, or without `residual` around θ's mean."""
        part, networks = jax.tree.map(lambda a: a[:MAX_LINEAR_ROWS], train), self.networks
        x = compiled(hide_cells, (2,))(part.x, jax.random.key(0), self.hidden_share) if self.hidden_share else part.x
        x = np.asarray(compiled(features)(x)) if isinstance(x, Rows) else np.nan_to_num(x).reshape(len(x), -1)
        y = np.stack([_latent(t, family) for t, family in zip(part.t.T, networks.families, strict=True)], -1)
        kept = np.ones(x.shape[1], bool) if self.informative is None else self.informative
        is_mixed = networks.config.kind == "joint" and bool(networks.classes)
        base = linear_fit(x[:, kept], y[:, continuous_first(networks.families)] if is_mixed else y, residual)
        base["slope"] = np.eye(len(kept))[:, kept] @ base["slope"] if self.informative is not None else base["slope"]
        if is_mixed:  # A category's latent stays as the components pin it.
            pinned = networks.categorical
            base["slope"][:, pinned], base["intercept"][pinned] = 0, 0
            whitener = base["whitener"] * allowed_couplings(networks.families)
            base["whitener"] = np.where(pinned[:, None], np.eye(len(pinned)), whitener)
            base["factor"] = np.tril(np.linalg.inv(base["whitener"]))
        base["logit_offsets"] = np.zeros(networks.config.components or 1)
        if self.informative is not None:
            base["gate"] = kept.reshape(self.spec.layout.shape)
        return {name: array.astype(np.float32) for name, array in base.items()}

    def _split(self, both: Batch) -> tuple[Batch, Batch]:
        n = len(self.train)
        return jax.tree.map(lambda a: a[:n], both), jax.tree.map(lambda a: a[n:], both)

    def _theta(self, data: Simulations) -> NDArray[Any]:
        """Return θ with each value on a bound moved half-way to its neighbour, so the link makes no outlier of it."""
        theta = data.theta.astype(np.float32)
        for column, (low, high, count) in zip(theta.T, self.spec.supports, strict=True):
            inside = column[(np.float32(low) < column) & (column < np.float32(high))]
            if not count and len(inside):
                column[column <= np.float32(low)] = (low + inside.min()) / 2
                column[column >= np.float32(high)] = (high + inside.max()) / 2
        return theta


def linear_fit(x: NDArray[Any], y: NDArray[Any], residual: bool) -> Weights:
    """Regress y [N, d] on x [N, p], or without `residual` on nothing, and factor the covariance of the errors."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    n, p = x.shape
    slope, freedom = np.zeros((p, y.shape[1])), n - 1
    if residual and p <= min(MAX_LINEAR_FEATURES, n // 2):
        centred = x - x.mean(0)
        slope = np.linalg.solve(centred.T @ centred + 1e-6 * n * np.eye(p), centred.T @ (y - y.mean(0)))
        freedom -= p
    intercept = (y - x @ slope).mean(0)
    errors = y - x @ slope - intercept
    factor = np.linalg.cholesky(errors.T @ errors / freedom + 1e-8 * np.diag(y.var(0) + 1e-12))
    return {"slope": slope, "intercept": intercept, "factor": factor, "whitener": np.tril(np.linalg.inv(factor))}


def _latent(t: NDArray[Any], family: str) -> Any:
    """Map t to the real line on which the family's heads place their components; see `Family.from_head`."""
    t = t.astype(np.float64)
    if family == "gaussian":
        return t
    if family == "beta":
        return np.log(t / (1 - t))
    return np.log(t if family == "gamma" else t + 0.5)
