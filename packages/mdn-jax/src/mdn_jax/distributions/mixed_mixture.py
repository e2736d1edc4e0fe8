"""A joint mixture over continuous and discrete coordinates.

A discrete coordinate is ⌊exp(v)⌋ of a latent Gaussian v. Within a component the latents depend on the continuous
coordinates but not on each other, so the joint mass is a product of intervals however many of them there are.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from mdn_jax.data.supports import MAX_COUNT
from mdn_jax.distributions.families import FAMILIES
from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.special import HALF_LOG_2PI


def continuous_first(families: tuple[str, ...]) -> NDArray[np.int64]:
    """Return the order of the coordinates in the latent mixture."""
    return np.argsort([family != "gaussian" for family in families], kind="stable")


def allowed_couplings(families: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return which entries of the latent mixture's whitener may be other than zero, [d, d]."""
    d = len(families)
    return np.eye(d, dtype=bool) | (np.tri(d, dtype=bool) & (np.arange(d) < families.count("gaussian")))


class MixedMixture(struct.PyTreeNode):
    """The mixture of the parameters, whose `latent` mixture has the continuous coordinates first."""

    families: tuple[str, ...] = struct.field(pytree_node=False)
    latent: GaussianMixture

    @property
    def marginals(self) -> Marginals:
        found, back = self.latent.marginals, np.argsort(continuous_first(self.families))
        return Marginals(self.families, *(field[..., back, :] for field in (found.log_weights, found.a, found.b)))

    def log_prob(self, t: Array) -> Array:
        g, c = self.latent, self.families.count("gaussian")
        t = t[..., continuous_first(self.families), None]
        z = (g.whitener[..., :c, :] * (t[..., :c, :] - g.means[..., :c, :])[..., None, :, :]).sum(-2)  # [..., d, K]
        precisions = jnp.diagonal(g.whitener, axis1=-3, axis2=-2).swapaxes(-1, -2)
        continuous = jnp.log(precisions[..., :c, :]) - 0.5 * jnp.square(z[..., :c, :]) - HALF_LOG_2PI
        # These are the deviation and the mean of each latent, given the continuous coordinates.
        scales = 1 / precisions[..., c:, :]
        means = g.means[..., c:, :] - scales * z[..., c:, :]
        discrete = FAMILIES["floored_lognormal"].log_prob(means, scales, t[..., c:, :])
        return jax.nn.logsumexp(g.log_weights + continuous.sum(-2) + discrete.sum(-2), -1)

    def sample(self, key: Array, n: int) -> Array:
        y, c = self.latent.sample(key, n), self.families.count("gaussian")
        counts = jnp.minimum(jnp.floor(jnp.exp(jax.lax.stop_gradient(y[:, c:]))), MAX_COUNT)
        return jnp.concatenate([y[:, :c], counts], -1)[:, np.argsort(continuous_first(self.families))]
