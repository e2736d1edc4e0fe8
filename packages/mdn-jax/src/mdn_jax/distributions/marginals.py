"""One mixture for each coordinate. CDF values are passed as normal scores Φ⁻¹(F), which resolve both tails."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.data.supports import MAX_COUNT
from mdn_jax.distributions.families import FAMILIES, Continuous, Discrete, Family
from mdn_jax.distributions.roots import least_integer, newton
from mdn_jax.distributions.special import HALF_LOG_2PI, Tails, normal_score
from trainkeel.config import fast_paths_enabled

MAX_SCORE = 11.0  # Tails are kept down to 1e-30.
LEVELS = MAX_SCORE * np.sinh(np.linspace(-3, 3, 48)) / np.sinh(3)  # These scores are dense where most draws fall.


class _Mixtures(NamedTuple):
    """The mixtures of those coordinates that share a family."""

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
        """Return the normal score at link(v), and its derivative in v."""
        assert isinstance(self.family, Continuous)
        t, stretch = self.family.link(v)
        score = self.score(t)
        density = jnp.exp(self.log_weights + self.family.log_prob(self.a, self.b, t[..., None])).sum(-1)
        return score, density * stretch * jnp.exp(0.5 * score**2 + HALF_LOG_2PI)

    def bracket(self, score: Array) -> tuple[Array, Array, Array]:
        """Return a first guess of v and two bounds. A mixture's quantile lies between those of its components."""
        assert isinstance(self.family, Continuous)
        guesses = self.family.guess(self.a, self.b, score[..., None])
        low, high = self.family.limits or (guesses.min(-1), guesses.max(-1))
        start = (jnp.exp(self.log_weights) * guesses).sum(-1)
        return start, jnp.asarray(low, start.dtype), jnp.asarray(high, start.dtype)

    def look_up(self, score: Array) -> tuple[Array, Array, Array]:
        """Do as `bracket` for many scores [n, d] of one observation. A table of its CDF saves most Newton steps."""
        assert isinstance(self.family, Continuous)
        knots = self.family.guess(self.a, self.b, jnp.asarray(LEVELS)[:, None, None]).swapaxes(1, 2)
        knots = jnp.sort(knots.reshape(-1, score.shape[1]), 0)
        if limits := self.family.limits:
            knots = jnp.clip(knots, *limits).at[0].set(limits[0]).at[-1].set(limits[1])
        table = self.score(self.family.link(knots)[0])
        above = jnp.clip(jax.vmap(jnp.searchsorted, 1, 1)(table, score), 1, len(knots) - 1)
        low, high, first, last = (jnp.take_along_axis(a, i, 0) for a in (knots, table) for i in (above - 1, above))
        return low + (high - low) * (score - first) / jnp.maximum(last - first, 1e-6), low, high

    def invert(self, score: Array) -> Array:
        """Return the quantiles at these normal scores."""
        family, score = self.family, jnp.clip(score, -MAX_SCORE, MAX_SCORE)
        log_weights, a, b, target = jax.lax.stop_gradient((self.log_weights, self.a, self.b, score))
        frozen = _Mixtures(family, log_weights, a, b)
        if isinstance(family, Discrete):
            high = jnp.minimum(jnp.ceil(family.ceiling(a, b, target[..., None]).max(-1)), MAX_COUNT)
            return least_integer(lambda t: frozen.score(t) >= target, high)
        assert isinstance(family, Continuous)
        many = a.ndim == target.ndim == 2 and len(target) >= 2 * len(LEVELS) * a.shape[-1]
        find_start = frozen.look_up if many and fast_paths_enabled() else frozen.bracket
        v = newton(frozen.score_and_slope, target, *find_start(target))
        # By the implicit function theorem, one more Newton step has the root's derivative. Only that is kept of it.
        value, slope = self.score_and_slope(v)
        step = (score - value) / jax.lax.stop_gradient(jnp.maximum(slope, 1e-6))
        v = _with_derivative_of(v, step) if fast_paths_enabled() else v + (step - jax.lax.stop_gradient(step))
        return family.link(v)[0]


@jax.custom_jvp
def _with_derivative_of(value: Array, other: Array) -> Array:
    """Return `value` with the derivative of `other`, which is then not computed unless it is differentiated."""
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[1]))


class Marginals(struct.PyTreeNode):
    """A mixture of K components for each of d coordinates. Points and scores are [..., d], and broadcast."""

    families: tuple[str, ...] = struct.field(pytree_node=False)
    log_weights: Array  # [..., d, K], normalised.
    a: Array  # [..., d, K]
    b: Array  # [..., d, K]

    @property
    def counts(self) -> list[int]:
        """The indices of the discrete coordinates."""
        return [j for j, name in enumerate(self.families) if isinstance(FAMILIES[name], Discrete)]

    def log_prob(self, t: Array) -> Array:
        return self._by_family(_Mixtures.log_prob, t)

    def cdf(self, t: Array) -> Array:
        return jnp.minimum(self._by_family(lambda mixtures, t: mixtures.tails(t)[0], t), 1)

    def score(self, t: Array) -> Array:
        """Return the normal score of P(T ≤ t)."""
        return self._by_family(_Mixtures.score, t)

    def score_below(self, t: Array) -> Array:
        """Return the normal score of P(T < t), which differs from `score` for counts."""
        step = np.isin(np.arange(len(self.families)), self.counts)
        return jnp.where(step & (t < 1), -MAX_SCORE, self.score(jnp.where(step, jnp.maximum(t - 1, 0), t)))

    def invert(self, score: Array) -> Array:
        """Return the least point whose normal score is at least `score`."""
        return self._by_family(_Mixtures.invert, score)

    def _by_family(self, method: Callable[[_Mixtures, Array], Array], values: Array) -> Array:
        """Apply a method to the coordinates of each family, and put the results back in order."""
        arrays = self.log_weights, self.a, self.b
        if len(set(self.families)) == 1:
            return method(_Mixtures(FAMILIES[self.families[0]], *arrays), values)
        groups = {name: np.flatnonzero(np.array(self.families) == name) for name in dict.fromkeys(self.families)}
        parts = [
            method(_Mixtures(FAMILIES[name], *(array[..., columns, :] for array in arrays)), values[..., columns])
            for name, columns in groups.items()
        ]
        return jnp.concatenate(parts, -1)[..., np.argsort(np.concatenate(list(groups.values())))]


def estimate_marginals(draws: Array) -> Marginals:
    """Put a Gaussian kernel on each of the draws [..., n, d]. Its width follows the draws, so modes stay apart."""
    points = jnp.sort(draws.swapaxes(-1, -2), -1)
    d, n = points.shape[-2:]
    step = int(n**0.5)  # A kernel is as wide as the span of this many draws, on the side where that is less.
    spans = points[..., step:] - points[..., :-step]
    beyond = jnp.full((*spans.shape[:-1], step), jnp.inf)
    widths = jnp.minimum(jnp.concatenate([spans, beyond], -1), jnp.concatenate([beyond, spans], -1))
    return Marginals(("gaussian",) * d, jnp.full(points.shape, -np.log(n)), points, jnp.maximum(widths, 1e-6))
