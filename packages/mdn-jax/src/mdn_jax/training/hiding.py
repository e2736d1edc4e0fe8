"""Hides rows or cells of training observations at random, so that one model serves data with less in it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mdn_jax.data.rows import Rows, values_of

COMPLETE = 0.1  # This share of the observations loses no cell, since complete ones remain a likely use.


def shorten(x: Rows, key: Array, least: int, ordered: bool) -> Rows:
    """Keep a random number of each observation's rows: the earliest if they are ordered, else any."""
    size_key, order_key = jax.random.split(key)
    most = x.mask.sum(-1)
    low = jnp.minimum(least, most)
    choice, u = jax.random.uniform(size_key, (2, len(most)))
    # Half of the sizes are log-uniform, since the posterior changes fastest at few rows.
    n = jnp.where(choice < 0.5, low * ((most + 1) / low) ** u, low + (most + 1 - low) * u)
    n = jnp.where(choice > 0.85, most, jnp.floor(n))  # Some keep all rows, which is the likeliest use.
    priority = jnp.where(x.mask, x.times if ordered else jax.random.uniform(order_key, x.mask.shape), jnp.inf)
    mask = x.mask & (priority.argsort(-1).argsort(-1) < n[:, None])
    return Rows(jnp.where(mask[..., None], x.values, 0), mask, jnp.where(mask, x.times, 0))


def hide_cells(x: Any, key: Array, share: float) -> Any:
    """Set cells of x [B, ...] to NaN. Each observation loses a share of its own, which is uniform around `share`."""
    values, (rate_key, cell_key) = values_of(x), jax.random.split(key)
    u, kind = jax.random.uniform(rate_key, (2, len(values), *[1] * (values.ndim - 1)))
    rate = jnp.where(kind < COMPLETE, 0, share + min(share, 1 - share) * (2 * u - 1))
    values = jnp.where(jax.random.uniform(cell_key, values.shape) < rate, jnp.nan, values)
    return x._replace(values=values) if isinstance(x, Rows) else values
