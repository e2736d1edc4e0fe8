"""Inverses of increasing functions, for whole arrays at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TOLERANCE = 2e-4  # It is in normal scores. One more Newton step follows, which squares the error.
MAX_STEPS = 64
Curve = Callable[[Array], tuple[Array, Array]]  # A function that returns its value and its slope.


def newton(curve: Curve, target: Array, start: Array, low: Array, high: Array) -> Array:
    """Solve curve(v) = target in [low, high]. A step that leaves the bracket or fails to shrink becomes a bisection."""

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, v, low, high, last, before_last, active = state
        value, slope = curve(v)
        error = value - target
        low, high = jnp.where(error < 0, v, low), jnp.where(error < 0, high, v)
        proposal = v - error / slope
        unsolved = (jnp.abs(error) > TOLERANCE) & (high - low > 2 * np.finfo(v.dtype).eps * jnp.abs(v))
        trusted = (low <= proposal) & (proposal <= high) & (jnp.abs(proposal - v) < 0.5 * before_last)
        moved = jnp.where(active, jnp.where(trusted, proposal, jnp.where(unsolved, (low + high) / 2, v)), v)
        return count + 1, moved, low, high, jnp.abs(moved - v), last, active & unsolved

    start, low, high = jnp.broadcast_arrays(jnp.clip(start, low, high), low, high)
    free = jnp.full_like(start, jnp.inf)
    state: tuple[Array, ...] = jnp.zeros((), int), start, low, high, free, free, jnp.ones(start.shape, bool)
    return jax.lax.while_loop(lambda state: state[-1].any() & (state[0] < MAX_STEPS), refine, state)[1]


def least_integer(reaches: Callable[[Array], Array], high: Array) -> Array:
    """Return the least of 0, 1, ..., high at which `reaches` holds. It must hold from there on."""

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + jnp.floor((high - low) / 2)
        found = reaches(middle) | (low == high)
        return jnp.where(found, low, middle + 1), jnp.where(found, middle, high)

    return jax.lax.while_loop(lambda bracket: (bracket[0] < bracket[1]).any(), halve, (jnp.zeros_like(high), high))[1]
