"""A conditional spline flow: coupling layers that each apply an affine map and a rational-quadratic spline.

In shapes, L is the number of layers, d the number of parameters and H the width of the trunk's output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from mdn_jax.config import FlowConfig
from mdn_jax.distributions.special import HALF_LOG_2PI
from mdn_jax.distributions.splines import inverse_spline, spline
from mdn_jax.models.networks import Networks, Trunk, Weights, linear_prediction

matmul = partial(jnp.matmul, precision="highest")


class FlowNetwork(Trunk):
    """The trunk, and the conditioners of all layers. Their weights are stacked, so that one layer is compiled."""

    flow: FlowConfig
    d: int

    @nn.compact
    def __call__(self, x: Any) -> tuple[Array, Weights]:
        context, layers, width = self.embed(x), self.flow.layers, self.flow.width
        kept = self.d // 2
        outputs = (3 * self.flow.bins + 1) * (self.d - kept)  # The spline's numbers, a shift and a log scale.
        random, zeros = nn.initializers.lecun_normal(batch_axis=0), nn.initializers.zeros
        shapes = {
            "from_context": (random, (context.shape[-1], width)),
            "from_kept": (random, (max(kept, 1), width)),
            "inner": (random, (width, width)),
            "head": (zeros, (width, outputs)),  # Each layer starts as the identity.
            "first_bias": (zeros, (width,)),
            "inner_bias": (zeros, (width,)),
            "head_bias": (zeros, (outputs,)),
        }
        return context, {name: self.param(name, start, (layers, *shape)) for name, (start, shape) in shapes.items()}


def _orders(layers: int, d: int) -> NDArray[Any]:
    """Return each layer's order of the coordinates, [L, d], whose first half conditions the second.

    Each pair of layers splits them by another bit of their index, so that any two coordinates meet.
    """
    bits = max((d - 1).bit_length(), 1)
    orders = [np.argsort(np.arange(d) >> (layer // 2 % bits) & 1, kind="stable") for layer in range(layers)]
    return np.array([order[::-1] if layer % 2 else order for layer, order in enumerate(orders)])


def _couple(layers: Weights, context: Array, y: Array, inverse: bool) -> tuple[Array, Array]:
    """Map residuals y [n, d] to noise, or back. Return the result, and on the way to noise the log determinant [n]."""
    n, d = y.shape
    kept, orders = d // 2, _orders(len(layers["inner"]), d)

    def layer(y: Array, entry: tuple[Weights, Any, Any]) -> tuple[Array, Array]:
        w, order, back = entry
        given, moved = y[order[:kept]], y[order[kept:]]  # The points are the last axis, over which XLA vectorises.
        h = matmul(context, w["from_context"]) + matmul(given.T, w["from_kept"][:kept]) + w["first_bias"]
        h = nn.silu(matmul(nn.silu(h), w["inner"]) + w["inner_bias"])
        raw = (matmul(h, w["head"]) + w["head_bias"]).T.reshape(-1, d - kept, n)
        shift, log_scale = raw[0], 3 * jnp.tanh(raw[1] / 3)
        if inverse:
            moved, log_slope = inverse_spline(raw[2:], moved) * jnp.exp(-log_scale) + shift, 0 * log_scale
        else:
            moved, log_slope = spline(raw[2:], (moved - shift) * jnp.exp(log_scale))
        return jnp.concatenate([given, moved])[back], (log_scale + log_slope).sum(0)

    y, log_dets = jax.lax.scan(layer, y.T, (layers, orders, orders.argsort(1)), reverse=inverse)
    return y.T, log_dets.sum(0)


class Flow(struct.PyTreeNode):
    """The flow's density for some observations. It works on the whitened residual of the linear fit."""

    context: Array  # [..., H]
    location: Array  # [..., d]
    # It returns the weights that all observations share, which have no batch axes and so cannot be leaves.
    shared: Callable[[], tuple[Weights, Weights]] = struct.field(pytree_node=False)

    @property
    def marginals(self) -> None:
        return None

    def log_prob(self, t: Array) -> Array:
        layers, base = self.shared()
        y, context = matmul(t - self.location, base["whitener"].T), self.context
        if context.ndim > 1:  # One observation's context is multiplied once for all points.
            context = jnp.broadcast_to(context, (*y.shape[:-1], context.shape[-1])).reshape(-1, context.shape[-1])
        z, log_det = _couple(layers, context, y.reshape(-1, y.shape[-1]), inverse=False)
        log_det += jnp.log(jnp.diagonal(base["whitener"])).sum()
        return (log_det - (0.5 * jnp.square(z) + HALF_LOG_2PI).sum(-1)).reshape(y.shape[:-1])

    def sample(self, key: Array, n: int) -> Array:
        layers, base = self.shared()
        y, _ = _couple(layers, self.context, jax.random.normal(key, (n, len(self.location))), inverse=True)
        return jnp.asarray(self.location + matmul(y, base["factor"].T))


@dataclass(frozen=True, eq=False)
class FlowNetworks(Networks):
    """The `flow` model. Its weights are `first` and `base`, as for a mixture."""

    def network(self, part: str) -> FlowNetwork:
        return FlowNetwork(self.config.hidden, self.summary_network(), self.config.flow, len(self.families))

    def density(self, weights: Weights, x: Any) -> Flow:
        context, layers = self._heads("first", weights, x)
        return Flow(context, linear_prediction(weights["base"], x), lambda: (layers, weights["base"]))

    def first_log_prob(self, weights: Weights, x: Any, t: Array) -> Array:
        return self.density(weights, x).log_prob(t)
