import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from mdn_jax.distributions.copula import Copula, energy_score
from mdn_jax.distributions.families import FAMILIES
from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals
from mdn_jax.distributions.special import beta_tails, normal_score
from mdn_jax.runtime.compiling import compiled

SCIPY = {
    "gamma": lambda a, b: stats.gamma(a, scale=1 / b),
    "beta": stats.beta,
    "negative_binomial": lambda a, b: stats.nbinom(a, special.expit(b)),
}


def f32(*arrays):
    return [np.asarray(array, np.float32) for array in arrays]


@pytest.mark.parametrize("name", SCIPY)
def test_families_match_scipy_from_small_to_huge_shapes(name):
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-0.5, np.log(1e5), (2, 500)))
    a, b = f32(a, rng.uniform(-4, 2, 500) if name == "negative_binomial" else b)
    exact = SCIPY[name](a.astype(float), b.astype(float))
    (t,) = f32(exact.ppf(rng.uniform(0.01, 0.99, 500)))
    family = FAMILIES[name]
    log_prob, (lower, upper) = compiled(lambda *args: (family.log_prob(*args), family.tails(*args)))(a, b, t)
    t = t.astype(float)
    np.testing.assert_allclose(log_prob, exact.logpmf(t) if name == "negative_binomial" else exact.logpdf(t), atol=5e-3)
    np.testing.assert_allclose(lower, exact.cdf(t), atol=2e-3)
    np.testing.assert_allclose(upper, exact.sf(t), atol=2e-3)


def test_normal_scores_resolve_both_tails():
    z = np.linspace(-11, 11, 201)
    np.testing.assert_allclose(compiled(normal_score)(*f32(special.ndtr(z), special.ndtr(-z))), z, atol=1e-5)


def test_the_beta_cdf_has_a_gradient_in_its_shapes():
    point = np.array([2.5, 7.0, 0.3])
    got = compiled(jax.grad(lambda p: beta_tails(p[0], p[1], p[2], 1 - p[2])[0]))(*f32(point))
    want = [(special.betainc(*point + h) - special.betainc(*point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(got, want, rtol=5e-3)


def test_quantiles_reach_far_components():
    weights, a, b = f32([[0.95, 0.05], [0.995, 0.005]], [[100, 1e4], [0, 100]], [[100, 100], [0.1, 0.1]])
    marginals = Marginals(("gamma", "gaussian"), np.log(weights), a, b)
    got = compiled(Marginals.invert)(marginals, *f32(special.ndtri([0.99, 0.999])))
    np.testing.assert_allclose(got, [100.84, 100.08], atol=0.01)


def gaussian(correlation):
    factor = np.linalg.cholesky([[4, 2 * correlation], [2 * correlation, 1]])[..., None]
    return GaussianMixture.from_factor(jnp.zeros(1), jnp.ones((2, 1)), jnp.asarray(factor))


def test_a_gaussian_copula_of_gaussians_is_their_joint_normal_with_its_gradient():
    exact, t = stats.multivariate_normal([0, 3], [[1, 0.3], [0.3, 0.25]]), np.array([7.0, 5.5])
    copula = Copula(Marginals(("gaussian",) * 2, *f32([[0], [0]], [[0], [3]], [[1], [0.5]])), gaussian(0.6))
    value, gradient = compiled(jax.value_and_grad(copula.log_prob))(*f32(t))
    np.testing.assert_allclose(value, exact.logpdf(t), rtol=1e-4)  # Seven deviations out, where F rounds to 1.
    np.testing.assert_allclose(gradient, -np.linalg.solve(exact.cov, t - exact.mean), rtol=2e-3)


def test_the_energy_score_has_a_gradient_when_draws_coincide():
    g = gaussian(0.0)
    g = g.replace(factor=g.factor * 1e-12)  # Every draw rounds to the mean.
    gradient = compiled(jax.grad(lambda g: energy_score(g, jnp.zeros(2), jax.random.key(0), 4)))(g)
    assert np.isfinite(gradient.means).all()
