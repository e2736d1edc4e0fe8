"""A mixture of full-covariance Gaussians: the `joint` model, and the g of the mixture copula."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular

from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.special import HALF_LOG_2PI, log_normal_mass
from trainkeel.config import fast_paths_enabled

UNROLLED = 5  # Up to this many parameters, drawing with a loop that is written out takes about half the time.


def invert_lower(matrices: Array) -> Array:
    """Invert lower-triangular matrices [..., d, d, K]."""
    stacked = jnp.moveaxis(matrices, -1, -3)
    identity = jnp.broadcast_to(jnp.eye(stacked.shape[-1], dtype=stacked.dtype), stacked.shape)
    return jnp.moveaxis(solve_triangular(stacked, identity, lower=True), -3, -1)


class GaussianMixture(struct.PyTreeNode):
    """A mixture of K Gaussians in d dimensions.

    The components are the last axis, so that arithmetic is vectorised over them. Under `jit`, an unused field costs
    nothing.
    """

    log_weights: Array  # [..., K], normalised.
    means: Array  # [..., d, K]
    factor: Array  # [..., d, d, K]: lower-triangular L with Σ = L Lᵀ, for sampling.
    whitener: Array  # [..., d, d, K]: L⁻¹, for densities.
    log_det: Array  # [..., K]: the log determinant of the whitener.

    @classmethod
    def from_factor(cls, logits: Array, means: Array, factor: Array) -> Self:
        log_det = -jnp.log(jnp.diagonal(factor, axis1=-3, axis2=-2)).sum(-1)
        return cls(jax.nn.log_softmax(logits), means, factor, invert_lower(factor), log_det)

    def affine(self, shift: Array, factor: Array, whitener: Array) -> Self:
        """Return the mixture of shift + factor · y, for a lower-triangular [d, d] `factor` and its inverse."""
        return self.replace(
            means=shift[..., None] + jnp.einsum("ij,...jk->...ik", factor, self.means, precision="highest"),
            factor=jnp.einsum("ij,...jlk->...ilk", factor, self.factor, precision="highest"),
            whitener=jnp.einsum("...ijk,jl->...ilk", self.whitener, whitener, precision="highest"),
            log_det=self.log_det + jnp.log(jnp.diagonal(whitener)).sum(),
        )

    @property
    def marginals(self) -> Marginals:
        scales = jnp.sqrt(jnp.square(self.factor).sum(-2))
        log_weights = jnp.broadcast_to(self.log_weights[..., None, :], scales.shape)
        return Marginals(("gaussian",) * scales.shape[-2], log_weights, self.means, scales)

    def log_prob(self, y: Array) -> Array:
        return jax.nn.logsumexp(self._log_components(self._whiten(y)), -1)

    def log_prob_between(self, y: Array, j: int, low: Array) -> Array:
        """Return the log density with coordinate j integrated from `low` [...] up to y[..., j]."""
        z, column = self._whiten(y), self.whitener[..., :, j, :]
        root_precision = jnp.sqrt(jnp.square(column).sum(-2))  # It is that of y_j given the other coordinates.
        direction = column / root_precision[..., None, :]
        high = (z * direction).sum(-2)
        others = self._log_components(z - high[..., None, :] * direction) + HALF_LOG_2PI - jnp.log(root_precision)
        mass = log_normal_mass(high - (y[..., j] - low)[..., None] * root_precision, high)
        return jax.nn.logsumexp(others + mass, -1)

    def sample(self, key: Array, n: int) -> Array:
        """Return draws [n, d] from one mixture, which must have no leading axes."""
        pick, noise = jax.random.split(key)
        edges = jnp.cumsum(jnp.exp(self.log_weights))
        u = jax.random.uniform(pick, (n,), edges.dtype) * edges[-1]
        k = jnp.searchsorted(edges[:-1], u, side="right", method="compare_all")
        d = len(self.means)
        z = jax.random.normal(noise, (n * d,), edges.dtype).reshape(n, d)  # XLA vectorises along the last axis only.

        def chosen(values: Array) -> Array:
            return jnp.moveaxis(values, -1, 0).at[k].get(mode="promise_in_bounds")

        if d > UNROLLED or not fast_paths_enabled():
            return chosen(self.means) + (chosen(self.factor) * z[:, None]).sum(-1)
        return chosen(self.means) + sum(chosen(self.factor[:, j]) * z[:, j, None] for j in range(d))

    def sample_straight_through(self, key: Array, n: int, temperature: float = 0.5) -> Array:
        """Return draws [n, ..., d] whose choice of component has the gradient of a Gumbel-softmax."""
        pick, noise = jax.random.split(key)
        logits = self.log_weights + jax.random.gumbel(pick, (n, *self.log_weights.shape))
        soft = jax.nn.softmax(logits / temperature)
        choice = soft + jax.lax.stop_gradient(jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]) - soft)
        z = jax.random.normal(noise, (n, *self.means.shape[:-1]))
        return (choice[..., None, :] * (self.means + (self.factor * z[..., None, :, None]).sum(-2))).sum(-1)

    def _whiten(self, y: Array) -> Array:
        return (self.whitener * (y[..., None] - self.means)[..., None, :, :]).sum(-2)

    def _log_components(self, z: Array) -> Array:
        return self.log_weights + self.log_det - 0.5 * jnp.square(z).sum(-2) - z.shape[-2] * HALF_LOG_2PI
