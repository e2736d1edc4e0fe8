"""The trainable models, which map a scaled observation to a density.

In shapes, B is the batch size, d the number of parameters and K the number of components.
"""

import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from mdn_jax.config import ModelConfig
from mdn_jax.data.rows import Rows, values_of
from mdn_jax.distributions.copula import Copula
from mdn_jax.distributions.density import Density
from mdn_jax.distributions.families import FAMILIES, Discrete
from mdn_jax.distributions.gaussian_mixture import GaussianMixture, invert_lower
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.mixed_mixture import MixedMixture, allowed_couplings
from mdn_jax.models.observations import Layout
from mdn_jax.models.summaries import SequenceSummary, SetSummary, dense, masked_mean

Weights = dict[str, Any]
MAX_LOG_SCALE = 12.0
PINNED_LOG_PRECISION = 7.0  # The latent of a category is so narrow that it never leaves its bin.


class Trunk(nn.Module):
    """A summary network and SiLU layers, which subclasses follow with their heads."""

    hidden: tuple[int, ...]
    summary: nn.Module | None

    def embed(self, x: Any) -> Array:
        h = x if self.summary is None else self.summary(x)
        h = h.reshape(len(h), -1)
        for width in self.hidden:
            h = nn.silu(dense(width)(h))
        return jnp.asarray(h)


class Network(Trunk):
    """A trunk, and a head [B, rows, K] for each entry of `heads`. The heads start at zero."""

    heads: tuple[tuple[str, int], ...]
    components: int
    constant: tuple[str, ...] = ()  # These heads do not depend on x.
    linear: int = 0  # The rows of a further head [B, rows, 1], which is linear in x and bypasses the trunk.

    @nn.compact
    def __call__(self, x: Any) -> dict[str, Array]:
        h, found = self.embed(x), {}
        for name, rows in self.heads:
            head = nn.Dense(rows * self.components, kernel_init=nn.initializers.zeros, precision="highest", name=name)
            found[name] = head(0 * h if name in self.constant else h).reshape(len(h), rows, self.components)
        if self.linear:  # It is stored as a vector, which exempts it from weight decay.
            slope = self.param("linear", nn.initializers.zeros, (x.shape[-1] * self.linear,))
            found["linear"] = jnp.matmul(x, slope.reshape(-1, self.linear), precision="highest")[..., None]
        return found


def features(x: Any) -> Array:
    """Return the regressors of the linear fit, [B, features]. A missing cell counts as its column's centre."""
    values = jnp.where(jnp.isnan(values_of(x)), 0, values_of(x))
    return masked_mean(values, x.mask) if isinstance(x, Rows) else values.reshape(len(x), -1)


def linear_prediction(base: Weights, x: Any) -> Array:
    """Return the linear fit's prediction, [B, d]."""
    return jnp.asarray(jnp.matmul(features(x), base["slope"], precision="highest") + base["intercept"])


def _mixture_heads(d: int) -> tuple[tuple[str, int], ...]:
    """Return the name and the number of rows of each head of a full-covariance mixture."""
    return ("logits", 1), ("means", d), ("log_precisions", d), *([("couplings", d * (d - 1) // 2)] if d > 1 else [])


def _mixture(heads: dict[str, Array], logit_offsets: Any = 0.0, coupled: Any = True) -> GaussianMixture:
    """Build a mixture whose heads give L⁻¹ = diag(exp(log_precisions)) · (I + couplings), so it needs no solve.

    `coupled` [d, d] says which couplings are used.
    """
    d = heads["means"].shape[-2]
    unit = jnp.eye(d)[..., None]
    if d > 1:
        places = np.zeros((d, d), int)
        places[np.tril_indices(d, -1)] = np.arange(d * (d - 1) // 2)
        unit = unit + heads["couplings"][:, places] * (np.tri(d, k=-1, dtype=np.float32) * coupled)[..., None]
    log_precisions = jnp.clip(heads["log_precisions"], -MAX_LOG_SCALE, MAX_LOG_SCALE)
    whitener = jnp.exp(log_precisions)[:, :, None] * unit
    log_weights = jax.nn.log_softmax(heads["logits"][:, 0] + logit_offsets)
    return GaussianMixture(log_weights, heads["means"], invert_lower(whitener), whitener, log_precisions.sum(-2))


@dataclass(frozen=True)
class Networks:
    """The `joint` or the `copula` model.

    Its weights have three parts. `first` is the joint mixture or the marginals, and `copula` is the second stage.
    `base` is a linear-Gaussian fit in whose residual units `first` works. Its `logit_offsets` turn components off,
    and its `gate`, if it has one, turns columns of x off.
    """

    config: ModelConfig  # None of its keys is left at auto.
    families: tuple[str, ...]
    layout: Layout
    module: nn.Module | None = None  # The user's summary network.
    classes: tuple[int, ...] = ()  # For each discrete parameter its number of categories, which is 0 for a count.

    def __hash__(self) -> int:
        return hash((self.families, self.layout))  # The other fields may hold lists and dicts.

    @property
    def has_copula(self) -> bool:
        return self.config.kind == "copula" and self.config.copula.components > 0 and len(self.families) > 1

    @property
    def has_log_prob(self) -> bool:
        """Whether there is a joint density. A copula over two or more counts has none in closed form."""
        return not self.has_copula or sum(isinstance(FAMILIES[name], Discrete) for name in self.families) < 2

    @property
    def categorical(self) -> NDArray[np.bool_]:
        """Which coordinates of the joint mixture are categorical, [d]. The continuous ones come first in it."""
        return np.array([0] * self.families.count("gaussian") + list(self.classes)) > 0

    @property
    def component_classes(self) -> NDArray[np.int64]:
        """The class that each component stands for, [categorical parameters, K]. They take the combinations in turn."""
        sizes = [size for size in self.classes if size]
        return np.array(np.unravel_index(np.arange(self.config.components or 1) % math.prod(sizes), sizes))

    def summary_network(self) -> nn.Module | None:
        if self.config.summary == "set":
            return SetSummary(self.config.summary_width)
        if self.config.summary == "sequence":
            return SequenceSummary(self.config.summary_width, self.layout.shape[0])
        return self.module

    def network(self, part: str) -> Trunk:
        """Return the Flax module of the part `first` or `copula`."""
        config, d, summary = self.config, len(self.families), self.summary_network()
        if part == "copula":
            return Network(config.copula.hidden, summary, _mixture_heads(d), config.copula.components)
        heads = _mixture_heads(d) if config.kind == "joint" else (("logits", d), ("means", d), ("log_precisions", d))
        constant = ("log_precisions", "couplings") if config.constant_scales else ()
        return Network(config.hidden, summary, heads, config.components or 1, constant)

    def density(self, weights: Weights, x: Any) -> Density:
        if self.config.kind == "copula":
            return Copula(self.marginals(weights, x), self.copula(weights, x) if "copula" in weights else None)
        base = weights["base"]
        g = self._residual_mixture(weights, x).affine(linear_prediction(base, x), base["factor"], base["whitener"])
        return MixedMixture(self.families, self.classes, g) if self.classes else g

    def first_log_prob(self, weights: Weights, x: Any, t: Any) -> Array:
        """Return the log density that the first stage maximises, [B]."""
        if self.config.kind == "copula":
            return self.marginals(weights, x).log_prob(t).sum(-1)
        if self.classes:
            return self.density(weights, x).log_prob(t)
        whitener = weights["base"]["whitener"]  # It is cheaper to move the point than every component.
        residual = jnp.matmul(t - linear_prediction(weights["base"], x), whitener.T, precision="highest")
        return self._residual_mixture(weights, x).log_prob(residual) + jnp.log(jnp.diagonal(whitener)).sum()

    def marginals(self, weights: Weights, x: Any) -> Marginals:
        heads, base = self._heads("first", weights, x), weights["base"]
        scale = jnp.linalg.norm(base["factor"], axis=1)[:, None]
        location = linear_prediction(base, x)[..., None] + scale * heads["means"]
        log_scale = jnp.log(scale) - jnp.clip(heads["log_precisions"], -MAX_LOG_SCALE, MAX_LOG_SCALE)
        a = b = jnp.zeros_like(location)
        for name in dict.fromkeys(self.families):
            chosen = (np.array(self.families) == name)[:, None]
            found = FAMILIES[name].from_head(location, log_scale)
            a, b = jnp.where(chosen, found[0], a), jnp.where(chosen, found[1], b)
        return Marginals(self.families, jax.nn.log_softmax(heads["logits"] + base["logit_offsets"]), a, b)

    def copula(self, weights: Weights, x: Any) -> GaussianMixture:
        return _mixture(self._heads("copula", weights, x))

    def _residual_mixture(self, weights: Weights, x: Any) -> GaussianMixture:
        heads, pinned = self._heads("first", weights, x), np.flatnonzero(self.categorical)
        if len(pinned):  # Each component sits on one class, so only the components' weights decide between classes.
            heads["means"] = heads["means"].at[:, pinned].set(np.log(self.component_classes + 0.5))
            heads["log_precisions"] = heads["log_precisions"].at[:, pinned].set(PINNED_LOG_PRECISION)
        coupled = allowed_couplings(self.families) & ~self.categorical[:, None]
        return _mixture(heads, weights["base"]["logit_offsets"], coupled)

    def _heads(self, part: str, weights: Weights, x: Any) -> Any:
        return self.network(part).apply({"params": weights[part]}, self.inputs(x, weights["base"].get("gate")))

    def inputs(self, x: Any, gate: Array | None = None) -> Any:
        """Return x as the network reads it: without the columns that `gate` closes, and with flags of missing cells."""
        values = values_of(x)
        if gate is not None:
            values = jnp.where(gate > 0, values, 0)
        if self.layout.missing:
            absent = jnp.isnan(values)
            values = jnp.concatenate([jnp.where(absent, 0, values), absent], -1)
        return x._replace(values=values) if isinstance(x, Rows) else values
