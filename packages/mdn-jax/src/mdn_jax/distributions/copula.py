"""Marginals joined by a copula (Sklar, 1959): q(t) = c(F₁(t₁), ..., F_d(t_d)) · Π q_j(t_j)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.special import normal_score, normal_tails


class Copula(struct.PyTreeNode):
    """Marginals with the dependence of the Gaussian mixture g. Without g, the coordinates are independent."""

    marginals: Marginals
    g: GaussianMixture | None

    def log_prob(self, t: Array) -> Array:
        each, counts = self.marginals.log_prob(t), self.marginals.counts
        if self.g is None:
            return each.sum(-1)
        if not counts:
            return each.sum(-1) + log_copula_density(self.g, self.marginals.score(t))
        if len(counts) > 1:
            raise NotImplementedError("with several counts the joint density has no closed form; use marginal_log_prob")
        # The density is integrated over the step that the count takes in its CDF.
        j, g_marginals = counts[0], self.g.marginals
        scores = jnp.stack([self.marginals.score(t), self.marginals.score_below(t)])
        y, y_below = g_marginals.invert(scores)
        log_ratios = each - g_marginals.log_prob(y)
        by_mass = self.g.log_prob_between(y, j, y_below[..., j]) - log_ratios[..., j]
        # In a thin bin, or one beyond the tails that are kept, the difference cancels and the midpoint rule takes over.
        thin = (scores[0] - scores[1])[..., j] < 0.01
        middle = (y + y_below) / 2
        by_midpoint = self.g.log_prob(middle) - g_marginals.log_prob(middle).sum(-1) + each.sum(-1)
        return jnp.where(thin, by_midpoint, by_mass + log_ratios.sum(-1))

    def sample(self, key: Array, n: int) -> Array:
        if self.g is None:
            return self.marginals.invert(jax.random.normal(key, (n, len(self.marginals.families))))
        return self.marginals.invert(self.g.marginals.score(self.g.sample(key, n)))


def log_copula_density(g: GaussianMixture, scores: Array) -> Array:
    """Return log c(u) for the copula of g, at the normal scores of u, [..., d]."""
    marginals = g.marginals
    y = marginals.invert(scores)
    return g.log_prob(y) - marginals.log_prob(y).sum(-1)


def uniform_scores(marginals: Marginals, t: Array, key: Array) -> Array:
    """Return the normal scores of t. A count is spread at random over its step of the CDF, to make them continuous."""
    scores = marginals.score(t)
    if not marginals.counts:
        return scores
    w = jax.random.uniform(key, scores.shape)
    pairs = zip(normal_tails(marginals.score_below(t)), normal_tails(scores), strict=True)
    return normal_score(*(below + w * (at - below) for below, at in pairs))


def energy_score(g: GaussianMixture, scores: Array, key: Array, draws: int) -> Array:
    """Return 2·mean‖u − v_i‖ − mean‖v_i − v_j‖ over draws v from the copula (Gneiting and Raftery, 2007)."""

    def norm(difference: Array) -> Array:
        return jnp.sqrt(jnp.square(difference).sum(-1) + 1e-12)  # At zero the plain norm's gradient is NaN.

    u, v = normal_tails(scores)[0], g.marginals.cdf(g.sample_straight_through(key, draws))
    first, second = np.triu_indices(draws, 1)
    return 2 * norm(u - v).mean(0) - norm(v[first] - v[second]).mean(0)
