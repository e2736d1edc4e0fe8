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
from mdn_jax.distributions.density import Density, Stack
from mdn_jax.distributions.families import FAMILIES
from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.special import HALF_LOG_2PI

IMPOSSIBLE = -1e9  # It stands for the log of 0, and keeps gradients finite.


def continuous_first(families: tuple[str, ...]) -> NDArray[np.int64]:
    """Return the order of the coordinates in the latent mixture."""
    return np.argsort([family != "gaussian" for family in families], kind="stable")


def allowed_couplings(families: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return which entries of the latent mixture's whitener may be other than zero, [d, d]."""
    d = len(families)
    on_continuous = np.tri(d, dtype=bool) & (np.arange(d) < families.count("gaussian"))
    return np.asarray(on_continuous | np.eye(d, dtype=bool))


class MixedMixture(struct.PyTreeNode):
    """The mixture of the parameters, whose `latent` mixture has the continuous coordinates first."""

    families: tuple[str, ...] = struct.field(pytree_node=False)
    classes: tuple[int, ...] = struct.field(pytree_node=False)  # As for `Networks`: 0 stands for a count.
    latent: GaussianMixture

    @property
    def marginals(self) -> Marginals:
        found, back = self.latent.marginals, np.argsort(continuous_first(self.families))
        return Marginals(self.families, *(field[..., back, :] for field in (found.log_weights, found.a, found.b)))

    def log_prob(self, t: Array) -> Array:
        g, c = self.latent, self.families.count("gaussian")
        t = t[..., continuous_first(self.families), None]
        z = (g.whitener[..., :c, :] * (t[..., :c, :] - g.means[..., :c, :])[..., None, :, :]).sum(-2)  # [..., d, K]
        precisions = (g.whitener * np.eye(len(self.families), dtype=np.float32)[..., None]).sum(-2)
        continuous = jnp.log(precisions[..., :c, :]) - 0.5 * jnp.square(z[..., :c, :]) - HALF_LOG_2PI
        total = g.log_weights + continuous.sum(-2)
        for j, size in enumerate(self.classes, c):
            if size:  # The component is pinned to one category.
                total += jnp.where(jnp.floor(jnp.exp(g.means[..., j, :])) == t[..., j, :], 0, IMPOSSIBLE)
                continue
            scale = 1 / precisions[..., j, :]  # These are the latent's deviation and mean, given the continuous ones.
            mean = g.means[..., j, :] - scale * z[..., j, :]
            total += FAMILIES["floored_lognormal"].log_prob(mean, scale, t[..., j, :])
        return jax.nn.logsumexp(total, -1)

    def sample(self, key: Array, n: int) -> Array:
        y, c = self.latent.sample(key, n), self.families.count("gaussian")
        counts = jnp.minimum(jnp.floor(jnp.exp(jax.lax.stop_gradient(y[:, c:]))), MAX_COUNT)
        return jnp.concatenate([y[:, :c], counts], -1)[:, np.argsort(continuous_first(self.families))]


def restrict(density: Density, kept: Array) -> tuple[Density, Array]:
    """Condition a mixture, or a stack of them, on the components that are `kept`, [K]. Also return their log mass."""
    if isinstance(density, Stack):
        members, log_masses = zip(*(restrict(member, kept) for member in density.members), strict=True)
        log_weights = density.log_weights + jnp.stack(log_masses, -1)
        return Stack(jax.nn.log_softmax(log_weights), members), jax.nn.logsumexp(log_weights, -1)
    assert isinstance(density, MixedMixture)
    log_weights = jnp.where(kept, density.latent.log_weights, IMPOSSIBLE)
    latent = density.latent.replace(log_weights=jax.nn.log_softmax(log_weights))
    return density.replace(latent=latent), jax.nn.logsumexp(log_weights, -1)
