"""Special functions that stay accurate in float32 at large shapes, where differences of `lgamma` cancel.

The densities use the saddle-point form of Loader (2000), "Fast and accurate computation of binomial probabilities".
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

TINY = 1e-37
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
Tails = tuple[Array, Array]  # P(T ≤ t) and P(T > t). Each is accurate where it is the smaller.


def normal_tails(z: Array) -> Tails:
    """Return Φ(z) and 1 − Φ(z)."""
    below = z < 0
    tail = 0.5 * special.erfc(jnp.where(below, -z, z) * math.sqrt(0.5))
    return jnp.where(below, tail, 1 - tail), jnp.where(below, 1 - tail, tail)


def normal_score(lower: Array, upper: Array) -> Array:
    """Return Φ⁻¹(lower), computed from the smaller tail. In float32 a CDF rounds to 1 beyond 5.4 deviations."""
    below = lower < upper
    return jnp.where(below, 1, -1) * special.ndtri(jnp.clip(jnp.where(below, lower, upper), 1e-30, 0.6))


def log_normal_mass(low: Array, high: Array) -> Array:
    """Return log(Φ(high) − Φ(low)), which stays finite far into either tail."""
    mirror = low + high > 0
    low, high = jnp.where(mirror, -high, low), jnp.where(mirror, -low, high)
    log_high = special.log_ndtr(high)
    return log_high + jnp.log(-jnp.expm1(jnp.minimum(special.log_ndtr(low) - log_high, -1e-7)))


def _stirling_error(a: Array) -> Array:
    """Return log Γ(a) minus Stirling's approximation of it."""
    small, large = jnp.minimum(a, 8), jnp.maximum(a, 8)
    direct = special.gammaln(small) - (small - 0.5) * jnp.log(small) + small - HALF_LOG_2PI
    return jnp.where(a < 8, direct, (1 / 12 - (1 / large) ** 2 / 360) / large)


def _deviance(ratio: Array) -> Array:
    return ratio - 1 - jnp.log(jnp.maximum(ratio, TINY))


def log_gamma_kernel(a: Array, t: Array) -> Array:
    """Return log(t^a e^−t / Γ(a))."""
    return 0.5 * jnp.log(a) - HALF_LOG_2PI - a * _deviance(t / a) - _stirling_error(a)


def log_beta_kernel(a: Array, b: Array, t: Array, rest: Array) -> Array:
    """Return log(t^a rest^b / B(a, b)), where rest = 1 − t."""
    n = a + b
    correction = _stirling_error(n) - _stirling_error(a) - _stirling_error(b)
    return 0.5 * jnp.log(a / n * b) - HALF_LOG_2PI - a * _deviance(t * n / a) - b * _deviance(rest * n / b) + correction


def gamma_tails(a: Array, t: Array) -> Tails:
    """Return both tails of the Gamma distribution with shape a and rate 1."""
    # From this shape on, Wilson and Hilferty's cube root is nearer the truth than the float32 series.
    large, small = a > 300, jnp.minimum(a, 300)
    lower, upper = normal_tails((jnp.cbrt(t / a) - 1 + 1 / (9 * a)) * 3 * jnp.sqrt(a))
    t = jnp.where(large, 1, jnp.minimum(t, 1e4))
    return jnp.where(large, lower, special.gammainc(small, t)), jnp.where(large, upper, special.gammaincc(small, t))


def _continued_fraction(a: Array, b: Array, t: Array) -> Array:
    """Evaluate the continued fraction of the incomplete beta function (DLMF 8.17.22) by Lentz's method."""

    def away(value: Array) -> Array:
        return jnp.where(jnp.abs(value) < 1e-20, 1e-20, value)

    def two_terms(state: tuple[Array, ...]) -> tuple[Array, ...]:
        m, c, d, value, active = state
        even = m * (b - m) * t / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * t / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            c, d = away(1 + term / c), 1 / away(1 + term * d)
            value = jnp.where(active, value * c * d, value)
        return m + 1, c, d, value, active & (jnp.abs(c * d - 1) > 4 * np.finfo(t.dtype).eps)

    d = 1 / away(1 - (a + b) * t / (a + 1))
    start: tuple[Array, ...] = jnp.ones((), t.dtype), jnp.ones_like(d), d, d, jnp.ones(d.shape, bool)
    return jax.lax.while_loop(lambda state: state[4].any() & (state[0] < 1000), two_terms, start)[3]


@jax.custom_jvp
def beta_tails(a: Array, b: Array, t: Array, rest: Array) -> Tails:
    """Return I_t(a, b) and its complement, where rest = 1 − t.

    JAX's `betainc` has no derivative in the shapes, and JAX cannot differentiate the loop, so this has its own.
    """
    direct = t * (b + 1) < rest * (a + 1)
    first, second = jnp.where(direct, a, b), jnp.where(direct, b, a)
    fraction = _continued_fraction(first, second, jnp.where(direct, t, rest))
    tail = jnp.clip(jnp.exp(log_beta_kernel(a, b, t, rest)) * fraction / first, 0, 1)
    return jnp.where(direct, tail, 1 - tail), jnp.where(direct, 1 - tail, tail)


@beta_tails.defjvp
def _beta_tails_jvp(primals: Any, tangents: Any) -> tuple[Tails, Tails]:
    a, b, t, rest = primals
    lower, upper = beta_tails(a, b, t, rest)
    # The shapes have no closed-form derivative. Central differences of the smaller tail are good to about 0.1%.
    step_a, step_b = (0.02 * jnp.minimum(shape, jnp.sqrt(shape)) for shape in (a, b))
    shifted = [(a + step_a, b), (a - step_a, b), (a, b + step_b), (a, b - step_b)]
    shapes = (jnp.stack([jnp.broadcast_to(pair[i], lower.shape) for pair in shifted]) for i in (0, 1))
    lowers, uppers = beta_tails(*shapes, t, rest)
    near = jnp.where(lower < upper, lowers, -uppers)
    by_a, by_b = (near[0] - near[1]) / (2 * step_a), (near[2] - near[3]) / (2 * step_b)
    by_t = jnp.exp(log_beta_kernel(a, b, t, rest)) / jnp.maximum(t * rest, TINY)
    change = by_a * tangents[0] + by_b * tangents[1] + by_t * tangents[2]
    return (lower, upper), (change, -change)
