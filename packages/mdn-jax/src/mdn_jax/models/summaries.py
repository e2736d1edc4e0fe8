"""Networks that turn the rows of an observation into one vector. Padding changes none of them."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mdn_jax.data.rows import Rows


def dense(width: int) -> nn.Dense:
    # A GPU's default float32 matmul keeps ten bits, which is too few for a narrow posterior.
    return nn.Dense(width, precision="highest")


def masked_mean(h: Array, mask: Array) -> Array:
    """Average h [..., n, width] over the rows that count, to [..., width]."""
    return jnp.where(mask[..., None], h, 0).sum(-2) / jnp.maximum(mask.sum(-1, keepdims=True), 1)


def _log_count(mask: Array) -> Array:
    return jnp.log(jnp.maximum(mask.sum(-1, keepdims=True), 1))  # Without it more rows could not narrow the posterior.


class SetSummary(nn.Module):
    """A deep set (Zaheer et al., 2017): the mean of φ(x_i), and log n. The trunk that follows is ρ."""

    width: int

    @nn.compact
    def __call__(self, x: Rows) -> Array:
        h = nn.silu(dense(self.width)(nn.silu(dense(self.width)(x.values))))
        return jnp.concatenate([masked_mean(jnp.concatenate([x.values, h], -1), x.mask), _log_count(x.mask)], -1)


class SequenceSummary(nn.Module):
    """Gated, dilated causal convolutions over the rows that count, each with its time and the gap before it.

    The summary is their mean and log n. Single states would let the trunk recognise training series, and overfit.
    """

    width: int
    length: int  # The length of the longest training series. Times are scaled so that training spans 0 to 1.
    dilations: tuple[int, ...] = (1, 2, 4)

    @nn.compact
    def __call__(self, x: Rows) -> Array:
        order = jnp.argsort(jnp.where(x.mask, x.times, jnp.inf), -1)
        mask, times = (jnp.take_along_axis(part, order, -1) for part in (x.mask, x.times))
        values = jnp.take_along_axis(x.values, order[..., None], -2)
        gaps = jnp.where(mask, jnp.diff(times, axis=-1, prepend=times[..., :1]), 0)
        is_last = jnp.arange(1, mask.shape[-1] + 1) == mask.sum(-1, keepdims=True)
        h = jnp.concatenate([values, jnp.stack([times, jnp.arcsinh(gaps * self.length), is_last], -1)], -1)
        for layer, dilation in enumerate(self.dilations):
            earlier = jnp.pad(h, [*[(0, 0)] * (h.ndim - 2), (dilation, 0), (0, 0)])[..., : h.shape[-2], :]
            # The gate lets one layer multiply a value by an earlier one, as an autocovariance does.
            value, gate = jnp.split(dense(2 * self.width)(jnp.concatenate([h, earlier], -1)), 2, -1)
            update = value * jnp.tanh(gate)
            h = h + update if layer else update
        return jnp.concatenate([masked_mean(h, mask), _log_count(mask)], -1)
