import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import estimate_marginals
from mdn_jax.distributions.tempering import Reweighted


def two_narrow_modes(t, centre):
    """It integrates to 5, of which a fifth is in the mode at −centre. Each is 50 times narrower than the proposal."""
    modes = [jax.scipy.stats.norm.logpdf(t, sign * centre, 0.02).sum(-1) for sign in (-1, 1)]
    return jnp.logaddexp(modes[0], modes[1] + np.log(4))


def target(centre):
    proposal = GaussianMixture.from_factor(jnp.zeros(1), jnp.zeros((2, 1)), jnp.eye(2)[..., None])
    return Reweighted(proposal, centre, jnp.ones(()), two_narrow_modes)


def test_the_sampler_finds_the_modes_with_their_shares_and_the_normalising_constant():
    draws, log_normaliser = jax.jit(lambda key: target(jnp.ones(2)).temper(key, 4000))(jax.random.key(0))
    draws = np.asarray(draws)
    assert np.mean(draws[:, 0] < 0) == pytest.approx(0.2, abs=0.04)
    assert log_normaliser == pytest.approx(np.log(5), abs=0.15)
    assert stats.kstest(np.abs(draws[:, 1]), stats.norm(1, 0.02).cdf).statistic < 0.03
    assert len(np.unique(draws[:, 0])) > 3900


def test_the_sampler_refuses_a_derivative_by_name():
    with pytest.raises(NotImplementedError, match="learned likelihood has no derivative in x"):
        jax.grad(lambda centre: target(centre).sample(jax.random.key(0), 10).sum())(jnp.ones(2))


def test_estimated_marginals_keep_narrow_modes_apart():
    rng = np.random.default_rng(0)
    draws = rng.normal(rng.choice([-1, 1], (4000, 1)), 0.02).astype("f4")
    density = np.exp(estimate_marginals(draws).log_prob(np.array([[1.0], [0.0]], "f4")))[:, 0]
    assert density == pytest.approx([0.5 * stats.norm.pdf(0, 0, 0.02), 0], abs=1.5)
