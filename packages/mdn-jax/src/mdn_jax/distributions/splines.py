"""Monotonic rational-quadratic splines (Durkan et al., 2019), which are the identity outside [−BOUND, BOUND]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BOUND = 4.0
MIN_SHARE = 1e-3  # No bin is narrower or lower than this share of the interval.


class _Bin(NamedTuple):
    """The bin that each point falls in."""

    left: Array
    width: Array
    bottom: Array
    height: Array
    slope_in: Array  # The derivative at its left knot.
    slope_out: Array


def _find_bin(raw: Array, points: Array, inverse: bool) -> _Bin:
    """Select the bins of `points` [...] from the unconstrained `raw` [3 · bins − 1, ...]. Zeros are the identity."""
    bins = (len(raw) + 1) // 3
    shares = jax.nn.softmax(raw[: 2 * bins].reshape(2, bins, *raw.shape[1:]), 1)
    sizes = 2 * BOUND * (MIN_SHARE + (1 - bins * MIN_SHARE) * shares)  # The widths, and the heights.
    ends = jnp.einsum("ij,j...->i...", np.tri(bins, dtype=np.float32), sizes[int(inverse)], precision="highest")
    index = (points >= ends[:-1] - BOUND).sum(0)
    numbers = np.arange(bins).reshape(-1, *[1] * points.ndim)
    left, bottom = jnp.where(numbers < index, sizes, 0).sum(1) - BOUND
    width, height = jnp.where(numbers == index, sizes, 0).sum(1)
    # The two outer knots have no entry, so their slope is exp(0), like that of the identity beyond them.
    log_slopes = (jnp.where(numbers[:-1] == index - side, raw[2 * bins :], 0).sum(0) for side in (1, 0))
    return _Bin(left, width, bottom, height, *(jnp.exp(jnp.clip(value, -6, 6)) for value in log_slopes))


def spline(raw: Array, y: Array) -> tuple[Array, Array]:
    """Return the spline's value at y, and the log of its derivative."""
    inside = jnp.clip(y, -BOUND, BOUND)
    b = _find_bin(raw, inside, inverse=False)
    xi, s = jnp.clip((inside - b.left) / b.width, 0, 1), b.height / b.width
    denominator = s + (b.slope_in + b.slope_out - 2 * s) * xi * (1 - xi)
    value = b.bottom + b.height * (s * xi**2 + b.slope_in * xi * (1 - xi)) / denominator
    slope = (s / denominator) ** 2 * (b.slope_out * xi**2 + 2 * s * xi * (1 - xi) + b.slope_in * (1 - xi) ** 2)
    return jnp.where(y == inside, value, y), jnp.where(y == inside, jnp.log(slope), 0)


def inverse_spline(raw: Array, z: Array) -> Array:
    """Return the y at which the spline has the value z."""
    inside = jnp.clip(z, -BOUND, BOUND)
    b = _find_bin(raw, inside, inverse=True)
    eta, s = jnp.clip((inside - b.bottom) / b.height, 0, 1), b.height / b.width
    bend = eta * (b.slope_in + b.slope_out - 2 * s)
    quadratic, linear = s - b.slope_in + bend, b.slope_in - bend
    xi = 2 * s * eta / (linear + jnp.sqrt(jnp.maximum(linear**2 + 4 * quadratic * s * eta, 1e-20)))
    return jnp.where(z == inside, b.left + jnp.clip(xi, 0, 1) * b.width, z)
