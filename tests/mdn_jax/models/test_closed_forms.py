"""Trained models against posteriors that are known exactly."""

import jax
import numpy as np
import pytest
from scipy import stats

import mdn_jax
from mdn_jax import Rows
from tests.mdn_jax.conftest import small_fit

pytestmark = pytest.mark.slow  # Each test compiles and trains a model of its own.
N, TEST = 8000, slice(0, 1000)
TRAIN = slice(1000, None)


def test_gamma_beta_and_negative_binomial_marginals_find_their_conjugate_posteriors():
    rng = np.random.default_rng(0)
    rate, p, trials = rng.gamma(3, size=N), rng.beta(2, 3, N), rng.poisson(12, N)
    theta = np.stack([rate, 2 + 4 * p, trials], 1)
    x = np.stack([rng.poisson(2 * rate), rng.binomial(20, p), rng.binomial(trials, 0.2)], 1)
    settings = {"model.family": "native", "model.copula.components": 0}
    posterior = small_fit(theta[TRAIN], x[TRAIN], settings, support=["positive", (2, 6), "count"])
    assert posterior.spec.architecture.families == ("gamma", "beta", "negative_binomial")
    (rate, scaled, trials), (events, successes, seen) = theta[TEST].T, x[TEST].T
    exact = [
        stats.gamma(3 + events, scale=1 / 3).logpdf(rate),
        stats.beta(2 + successes, 23 - successes, loc=2, scale=4).logpdf(scaled),
        stats.poisson(9.6).logpmf(trials - seen),
    ]
    divergence = np.mean(exact, 1) - posterior.marginal_log_prob(theta[TEST], x[TEST]).mean(0)
    np.testing.assert_allclose(divergence, 0, atol=0.03)


def test_the_copula_learns_dependence_on_a_count_that_is_narrower_than_poisson():
    rng = np.random.default_rng(1)
    count, x = rng.binomial(10, 0.8, N), rng.normal(size=N)
    theta = np.stack([count, count + x + rng.normal(size=N)], 1)
    settings = {"run.steps": 50, "model.components": 4, "model.copula.components": 2, "model.copula.hidden": [16]}
    posterior = small_fit(theta[TRAIN], x[TRAIN], settings, support=["count", "real"])
    exact = stats.binom(10, 0.8).logpmf(count) + stats.norm.logpdf(theta[:, 1] - count - x)
    assert abs(exact[TEST].mean() - posterior.log_prob(theta[TEST], x[TEST, None]).mean()) < 0.05
    draws = np.asarray(posterior.sample(jax.random.key(0), [0.5], 4000))
    assert (draws[:, 0] == np.floor(draws[:, 0])).all()
    np.testing.assert_allclose(
        [draws[:, 0].std(), np.diff(draws).mean(), np.diff(draws).std()], [1.26, 0.5, 1], atol=0.1
    )


def test_the_energy_score_learns_a_correlation():
    rng = np.random.default_rng(2)
    theta, x = rng.multivariate_normal([0, 0], [[1, -0.8], [-0.8, 1]], N), rng.normal(size=N)
    copula = {"loss": "energy", "draws": 8, "components": 1, "hidden": []}
    settings = {"model.hidden": [], "model.components": 1, "model.copula": copula, "data.eval_fraction": 0.25}
    draws = small_fit(theta, x, settings, model="copula").sample(jax.random.key(0), [0.0], 4000)
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(-0.8, abs=0.08)


def test_one_set_model_serves_every_number_of_trials(caplog):
    data = mdn_jax.draw_simulations(mdn_jax.get_task("gaussian_set", rows=12), N)
    posterior = small_fit(data.theta, data.x.values, {"run.steps": 25}, summary="set")
    x, u = data.x.values[:100], stats.norm.cdf([0, 1])[:, None, None]
    for n in (1, 4, 12):
        mask = np.arange(12) < n
        median, upper = posterior.quantile(u, Rows(np.where(mask[:, None], x, np.nan), mask))[..., 0]
        assert np.abs(median - x[:, :n, 0].sum(1) / (n + 1)).mean() < 0.15 / np.sqrt(n + 1)
        assert np.mean(upper - median) == pytest.approx((n + 1) ** -0.5, rel=0.1)
    np.testing.assert_allclose(posterior.quantile(u, Rows(x[:, ::-1], mask))[0, :, 0], median, atol=1e-5)
    assert "rows, but" not in caplog.text
    posterior.accept(np.zeros((13, 1)))
    assert "13 rows, but training saw 1 to 12" in caplog.text


def test_a_sequence_model_finds_the_ar1_posterior_at_irregular_times():
    data = mdn_jax.draw_simulations(mdn_jax.get_task("ar1", rows=16, observed=0.75), 5 * N)
    x = data.x._replace(times=np.broadcast_to(2.46e6 + np.arange(16) / 100, (5 * N, 16)))
    train, settings = Rows(*(a[TRAIN] for a in x)), {"run.steps": 10, "optimizer.updates": 120, "model.residual": False}
    posterior = small_fit(data.theta[TRAIN], train, settings, summary="sequence", support=[(-1, 1)])
    grid, exact = np.linspace(-0.999, 0.999, 400), []
    for (rho,), values, mask in zip(data.theta[:300], x.values, x.mask, strict=False):
        seen, gaps, r = values[mask, 0], np.diff(np.flatnonzero(mask)), np.append(grid, rho)[:, None]
        variance = (1 - r ** (2 * gaps)) / (1 - r**2)
        log_likelihood = (-0.5 * (seen[1:] - r**gaps * seen[:-1]) ** 2 / variance - 0.5 * np.log(variance)).sum(1)
        exact.append(log_likelihood[-1] - np.log(2 * np.exp(log_likelihood[:-1]).mean()))
    test = Rows(*(a[:300] for a in x))
    got = posterior.log_prob(data.theta[:300], test)
    assert abs(np.mean(exact) - got.mean()) < 0.08 < np.mean(exact) - np.log(0.5) - 0.5
    order = np.random.default_rng(0).permutation(16)
    np.testing.assert_allclose(posterior.log_prob(data.theta[:300], Rows(*(a[:, order] for a in test))), got, atol=1e-4)


def test_a_linear_problem_in_many_dimensions_is_not_overfitted():
    data = mdn_jax.draw_simulations(mdn_jax.get_task("gaussian_linear", d=6), 5000)
    posterior = small_fit(data.theta[TRAIN], data.x[TRAIN], {"optimizer.patience": 5})
    exact = stats.norm(data.x[TEST] / 2, 0.05**0.5).logpdf(data.theta[TEST]).sum(1)
    assert abs(exact.mean() - posterior.log_prob(data.theta[TEST], data.x[TEST]).mean()) < 0.05
