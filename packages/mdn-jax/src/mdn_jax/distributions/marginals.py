"""One mixture per coordinate. Levels are passed as normal scores Φ⁻¹(F), which resolve both tails."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.distributions.families import FAMILIES, LARGEST_COUNT, Continuous, Discrete, Family
from mdn_jax.distributions.roots import least_integer, newton
from mdn_jax.distributions.special import HALF_LOG_2PI, Tails, normal_score

MAX_SCORE = 11.0  # Tails are kept down to 1e-30.


class _Mixtures(NamedTuple):
    """The coordinates that share a family."""

    family: Family
    log_weights: Array
    a: Array
    b: Array

    def log_prob(self, t: Array) -> Array:
        return jax.nn.logsumexp(self.log_weights + self.family.log_prob(self.a, self.b, t[..., None]), -1)

    def tails(self, t: Array) -> Tails:
        lower, upper = self.family.tails(self.a, self.b, t[..., None])
        weights = jnp.exp(self.log_weights)
        return (weights * lower).sum(-1), (weights * upper).sum(-1)

    def score(self, t: Array) -> Array:
        return normal_score(*self.tails(t))

    def score_and_slope(self, v: Array) -> tuple[Array, Array]:
        assert isinstance(self.family, Continuous)
        t, stretch = self.family.link(v)
        score = self.score(t)
        density = jnp.exp(self.log_weights + self.family.log_prob(self.a, self.b, t[..., None])).sum(-1)
        return score, density * stretch * jnp.exp(0.5 * score**2 + HALF_LOG_2PI)

    def invert(self, score: Array) -> Array:
        family, score = self.family, jnp.clip(score, -MAX_SCORE, MAX_SCORE)
        log_weights, a, b, target = jax.lax.stop_gradient((self.log_weights, self.a, self.b, score))
        frozen = _Mixtures(family, log_weights, a, b)
        if isinstance(family, Discrete):
            high = jnp.minimum(jnp.ceil(family.ceiling(a, b, target[..., None]).max(-1)), LARGEST_COUNT)
            return least_integer(lambda t: frozen.score(t) >= target, high)
        assert isinstance(family, Continuous)
        # A mixture's quantile lies between the least and the greatest of its components'.
        guesses = family.guess(a, b, target[..., None])
        low, high = (guesses.min(-1), guesses.max(-1)) if family.limits is None else map(jnp.asarray, family.limits)
        start = (jnp.exp(log_weights) * guesses).sum(-1)
        v = newton(frozen.score_and_slope, target, start, low.astype(start.dtype), high.astype(start.dtype))
        # The implicit function theorem: a Newton step carries the derivative, and only that is kept of it.
        value, slope = self.score_and_slope(v)
        step = (score - value) / jax.lax.stop_gradient(jnp.maximum(slope, 1e-6))
        return family.link(_with_derivative_of(v, step))[0]


@jax.custom_jvp
def _with_derivative_of(value: Array, other: Array) -> Array:
    """`value`; `other` costs nothing unless it is differentiated."""
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[1]))


class Marginals(struct.PyTreeNode):
    """d mixtures of K components. Points and scores are [..., d], and their leading axes broadcast."""

    families: tuple[str, ...] = struct.field(pytree_node=False)
    log_weights: Array  # [..., d, K], normalised.
    a: Array  # [..., d, K]
    b: Array  # [..., d, K]

    @property
    def counts(self) -> list[int]:
        """The discrete coordinates."""
        return [j for j, name in enumerate(self.families) if isinstance(FAMILIES[name], Discrete)]

    def log_prob(self, t: Array) -> Array:
        return self._by_family(_Mixtures.log_prob, t)

    def cdf(self, t: Array) -> Array:
        return jnp.minimum(self._by_family(lambda mixtures, t: mixtures.tails(t)[0], t), 1)

    def score(self, t: Array) -> Array:
        return self._by_family(_Mixtures.score, t)

    def score_below(self, t: Array) -> Array:
        """That of P(T < t), which differs from `score` for counts."""
        step = np.isin(np.arange(len(self.families)), self.counts)
        return jnp.where(step & (t < 1), -MAX_SCORE, self.score(jnp.where(step, jnp.maximum(t - 1, 0), t)))

    def invert(self, score: Array) -> Array:
        """The least point whose normal score is at least `score`."""
        return self._by_family(_Mixtures.invert, score)

    def _by_family(self, method: Callable[[_Mixtures, Array], Array], values: Array) -> Array:
        arrays = self.log_weights, self.a, self.b
        if len(set(self.families)) == 1:
            return method(_Mixtures(FAMILIES[self.families[0]], *arrays), values)
        groups = {name: np.flatnonzero(np.array(self.families) == name) for name in dict.fromkeys(self.families)}
        parts = [
            method(_Mixtures(FAMILIES[name], *(array[..., columns, :] for array in arrays)), values[..., columns])
            for name, columns in groups.items()
        ]
        return jnp.concatenate(parts, -1)[..., np.argsort(np.concatenate(list(groups.values())))]
