"""The trainable models, which map a scaled observation to a density.

In shapes, B is the batch size, d the number of parameters and K the number of components.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdn_jax.config import ModelConfig
from mdn_jax.data.rows import Rows
from mdn_jax.distributions.copula import Copula, Density
from mdn_jax.distributions.families import FAMILIES, Discrete
from mdn_jax.distributions.gaussian_mixture import GaussianMixture, invert_lower
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.models.observations import Layout
from mdn_jax.models.summaries import SequenceSummary, SetSummary, dense, masked_mean

Weights = dict[str, Any]
MAX_LOG_SCALE = 12.0


class Network(nn.Module):
    """A summary network, a SiLU trunk, and a head [B, rows, K] for each entry of `heads`. The heads start at zero."""

    hidden: tuple[int, ...]
    heads: tuple[tuple[str, int], ...]
    components: int
    summary: nn.Module | None
    constant: tuple[str, ...] = ()  # These heads do not depend on x.

    @nn.compact
    def __call__(self, x: Any) -> dict[str, Array]:
        h = x if self.summary is None else self.summary(x)
        h = h.reshape(len(h), -1)
        for width in self.hidden:
            h = nn.silu(dense(width)(h))
        found = {}
        for name, rows in self.heads:
            head = nn.Dense(rows * self.components, kernel_init=nn.initializers.zeros, precision="highest", name=name)
            found[name] = head(0 * h if name in self.constant else h).reshape(len(h), rows, self.components)
        return found


def features(x: Any) -> Array:
    """Return the regressors of the linear fit, [B, features]."""
    return masked_mean(x.values, x.mask) if isinstance(x, Rows) else x.reshape(len(x), -1)


def _mixture_heads(d: int) -> tuple[tuple[str, int], ...]:
    """Return the name and the number of rows of each head of a full-covariance mixture."""
    return ("logits", 1), ("means", d), ("log_precisions", d), *([("couplings", d * (d - 1) // 2)] if d > 1 else [])


def _mixture(heads: dict[str, Array], logit_offsets: Array | float = 0.0) -> GaussianMixture:
    """Build a mixture whose heads give L⁻¹ = diag(exp(log_precisions)) · (I + couplings), so it needs no solve."""
    d = heads["means"].shape[-2]
    unit = jnp.eye(d)[..., None]
    if d > 1:
        places = np.zeros((d, d), int)
        places[np.tril_indices(d, -1)] = np.arange(d * (d - 1) // 2)
        unit = unit + heads["couplings"][:, places] * np.tri(d, k=-1, dtype=np.float32)[..., None]
    log_precisions = jnp.clip(heads["log_precisions"], -MAX_LOG_SCALE, MAX_LOG_SCALE)
    whitener = jnp.exp(log_precisions)[:, :, None] * unit
    log_weights = jax.nn.log_softmax(heads["logits"][:, 0] + logit_offsets)
    return GaussianMixture(log_weights, heads["means"], invert_lower(whitener), whitener, log_precisions.sum(-2))


@dataclass(frozen=True)
class Networks:
    """The `joint` or the `copula` model.

    Its weights have three parts. `first` is the joint mixture or the marginals, and `copula` is the second stage.
    `base` is a linear-Gaussian fit in whose residual units `first` works. Its `logit_offsets` turn components off.
    """

    config: ModelConfig  # None of its keys is left at auto.
    families: tuple[str, ...]
    layout: Layout
    module: nn.Module | None = None  # The user's summary network.

    def __hash__(self) -> int:
        return hash((self.families, self.layout))  # The other fields may hold lists and dicts.

    @property
    def has_copula(self) -> bool:
        return self.config.kind == "copula" and self.config.copula.components > 0 and len(self.families) > 1

    @property
    def has_log_prob(self) -> bool:
        """Whether there is a joint density. A copula over two or more counts has none in closed form."""
        return not self.has_copula or sum(isinstance(FAMILIES[name], Discrete) for name in self.families) < 2

    def network(self, part: str) -> Network:
        """Return the Flax module of the part `first` or `copula`."""
        config, d = self.config, len(self.families)
        summary = self.module
        if config.summary == "set":
            summary = SetSummary(config.summary_width)
        elif config.summary == "sequence":
            summary = SequenceSummary(config.summary_width, self.layout.shape[0])
        if part == "copula":
            return Network(config.copula.hidden, _mixture_heads(d), config.copula.components, summary)
        heads = _mixture_heads(d) if config.kind == "joint" else (("logits", d), ("means", d), ("log_precisions", d))
        constant = ("log_precisions", "couplings") if config.constant_scales else ()
        return Network(config.hidden, heads, config.components or 1, summary, constant)

    def density(self, weights: Weights, x: Any) -> Density:
        if self.config.kind == "joint":
            base = weights["base"]
            return self._residual_mixture(weights, x).affine(_location(base, x), base["factor"], base["whitener"])
        return Copula(self.marginals(weights, x), self.copula(weights, x) if "copula" in weights else None)

    def first_log_prob(self, weights: Weights, x: Any, t: Array) -> Array:
        """Return the log density that the first stage maximises, [B]."""
        if self.config.kind != "joint":
            return self.marginals(weights, x).log_prob(t).sum(-1)
        whitener = weights["base"]["whitener"]  # It is cheaper to move the point than every component.
        residual = jnp.matmul(t - _location(weights["base"], x), whitener.T, precision="highest")
        return self._residual_mixture(weights, x).log_prob(residual) + jnp.log(jnp.diagonal(whitener)).sum()

    def marginals(self, weights: Weights, x: Any) -> Marginals:
        heads, base = self._heads("first", weights, x), weights["base"]
        scale = jnp.linalg.norm(base["factor"], axis=1)[:, None]
        location = _location(base, x)[..., None] + scale * heads["means"]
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
        return _mixture(self._heads("first", weights, x), weights["base"]["logit_offsets"])

    def _heads(self, part: str, weights: Weights, x: Any) -> Any:
        return self.network(part).apply({"params": weights[part]}, x)


def _location(base: Weights, x: Any) -> Array:
    """Return the linear fit's prediction, [B, d]."""
    return jnp.asarray(jnp.matmul(features(x), base["slope"], precision="highest") + base["intercept"])
