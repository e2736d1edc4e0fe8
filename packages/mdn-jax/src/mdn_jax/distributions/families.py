"""The components of one-dimensional mixtures. Each has two parameters, `a` and `b`; all arguments broadcast."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jax import Array

from mdn_jax.distributions.special import (
    HALF_LOG_2PI,
    TINY,
    Tails,
    beta_tails,
    gamma_tails,
    log_beta_kernel,
    log_gamma_kernel,
    log_normal_mass,
    normal_tails,
)


class Family(ABC):
    """A family of distributions. Its methods assume that `t` lies in the support, which the links ensure."""

    def from_head(self, location: Array, log_scale: Array) -> tuple[Array, Array]:
        """Return a and b of the component around `link(location)` whose width before the link is exp(log_scale)."""
        return location, jnp.exp(log_scale)

    @abstractmethod
    def log_prob(self, a: Array, b: Array, t: Array) -> Array: ...

    @abstractmethod
    def tails(self, a: Array, b: Array, t: Array) -> Tails: ...


class Continuous(Family):
    """A family whose quantiles are solved for in a variable v on the real line, with t = link(v)."""

    limits: tuple[float, float] | None = None  # The range of v to search, or None if `guess` is exact.

    @abstractmethod
    def link(self, v: Array) -> tuple[Array, Array]:
        """Return t and dt/dv."""

    @abstractmethod
    def guess(self, a: Array, b: Array, score: Array) -> Array:
        """Return roughly the v that has this normal score."""


class Discrete(Family):
    """A family of counts, whose quantiles are found by bisection."""

    @abstractmethod
    def ceiling(self, a: Array, b: Array, score: Array) -> Array:
        """Return a count that the quantile at this normal score does not exceed."""


class Gaussian(Continuous):
    """The normal distribution with mean a and standard deviation b."""

    def log_prob(self, a: Array, b: Array, t: Array) -> Array:
        return -0.5 * jnp.square((t - a) / b) - jnp.log(b) - HALF_LOG_2PI

    def tails(self, a: Array, b: Array, t: Array) -> Tails:
        return normal_tails((t - a) / b)

    def link(self, v: Array) -> tuple[Array, Array]:
        return v, jnp.ones_like(v)

    def guess(self, a: Array, b: Array, score: Array) -> Array:
        return a + b * score


class Gamma(Continuous):
    """The Gamma distribution with shape a and rate b."""

    limits = (-85.0, 85.0)

    def from_head(self, location: Array, log_scale: Array) -> tuple[Array, Array]:
        log_shape = jnp.clip(-2 * log_scale, -9, 16)
        return jnp.exp(log_shape), jnp.exp(jnp.clip(log_shape - location, -60, 60))

    def log_prob(self, a: Array, b: Array, t: Array) -> Array:
        return log_gamma_kernel(a, b * t) - jnp.log(t)

    def tails(self, a: Array, b: Array, t: Array) -> Tails:
        return gamma_tails(a, jnp.clip(b * t, TINY, 1e30))

    def link(self, v: Array) -> tuple[Array, Array]:
        return jnp.exp(v), jnp.exp(v)

    def guess(self, a: Array, b: Array, score: Array) -> Array:
        return jnp.log(a / b) + score / jnp.sqrt(a)


class Beta(Continuous):
    """The Beta distribution with shapes a and b."""

    limits = (-85.0, 16.0)

    def from_head(self, location: Array, log_scale: Array) -> tuple[Array, Array]:
        a, b = (jnp.exp(jnp.clip(jax.nn.softplus(side * location) - 2 * log_scale, -9, 16)) for side in (1, -1))
        return a, b

    def log_prob(self, a: Array, b: Array, t: Array) -> Array:
        return log_beta_kernel(a, b, t, 1 - t) - jnp.log(t) - jnp.log1p(-t)

    def tails(self, a: Array, b: Array, t: Array) -> Tails:
        return beta_tails(a, b, t, 1 - t)

    def link(self, v: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(v), jax.nn.sigmoid(v) * jax.nn.sigmoid(-v)

    def guess(self, a: Array, b: Array, score: Array) -> Array:
        return jnp.log(a / b) + score * jnp.sqrt(1 / a + 1 / b)


class NegativeBinomial(Discrete):
    """The number of failures before success number a, when each trial succeeds with probability sigmoid(b)."""

    def from_head(self, location: Array, log_scale: Array) -> tuple[Array, Array]:
        log_r = jnp.clip(-2 * log_scale, -9, 10)
        return jnp.exp(log_r), jnp.clip(log_r - location, -30, 30)

    def log_prob(self, a: Array, b: Array, t: Array) -> Array:
        return log_beta_kernel(a, t + 1, jax.nn.sigmoid(b), jax.nn.sigmoid(-b)) - jnp.log(t + a) + jax.nn.softplus(b)

    def tails(self, a: Array, b: Array, t: Array) -> Tails:
        return beta_tails(a, t + 1, jax.nn.sigmoid(b), jax.nn.sigmoid(-b))

    def ceiling(self, a: Array, b: Array, score: Array) -> Array:
        mean, (lower, upper) = a * jnp.exp(-b), normal_tails(score)
        return mean + jnp.sqrt(mean / jax.nn.sigmoid(b) * lower / upper)  # Cantelli's inequality.


class FlooredLogNormal(Discrete):
    """The count ⌊exp(v)⌋ for v ~ N(a, b²). Unlike a negative binomial, it can be narrower than a Poisson count."""

    def log_prob(self, a: Array, b: Array, t: Array) -> Array:
        high = (jnp.log1p(t) - a) / b
        width = jnp.where(t > 0, jnp.log1p(1 / jnp.maximum(t, 1)) / b, 2 * jnp.abs(high) + 20)
        # The difference of two CDFs cancels in a thin bin, where the midpoint rule is exact enough.
        thin = jnp.log(width) - 0.5 * jnp.square(high - width / 2) - HALF_LOG_2PI
        return jnp.where(width < 0.01, thin, log_normal_mass(high - width, high))

    def tails(self, a: Array, b: Array, t: Array) -> Tails:
        return normal_tails((jnp.log1p(t) - a) / b)

    def ceiling(self, a: Array, b: Array, score: Array) -> Array:
        return jnp.exp(a + b * score)


FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "gamma": Gamma(),
    "beta": Beta(),
    "negative_binomial": NegativeBinomial(),
    "floored_lognormal": FlooredLogNormal(),
}
