"""Flows, ensembles and learned likelihoods, on problems whose posterior is known."""

import jax
import numpy as np
import pytest
from scipy import stats

import mdn_jax
from mdn_jax.models.likelihood import _log_bin_mass
from mdn_jax.training.screening import informative_columns
from mdn_jax.training.selection import stacking_shares
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError

FLOW = {"model.flow": {"layers": 2, "width": 16, "bins": 6}}
LIKELIHOOD = {"model.likelihood": {"hidden": [16, 16], "components": [1]}}


def test_a_flow_learns_a_curved_posterior_and_estimates_its_marginals():
    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(2, 6000))
    theta = np.stack([a + x, a**2 + 0.3 * rng.normal(size=6000)], 1)
    posterior = small_fit(theta[:5000], x[:5000], FLOW, model="flow")
    exact = stats.norm.logpdf(a) + stats.norm.logpdf(theta[:, 1], a**2, 0.3)
    assert np.mean(exact[5000:] - posterior.log_prob(theta[5000:], x[5000:, None])) == pytest.approx(0, abs=0.1)
    draws = np.asarray(posterior.sample(0, [1.0], 4000))
    assert np.std(draws[:, 1] - (draws[:, 0] - 1) ** 2) == pytest.approx(0.3, abs=0.12)
    np.testing.assert_allclose(
        posterior.quantile([[0.1], [0.9]], [1.0])[:, 0], stats.norm.ppf([0.1, 0.9], 1), atol=0.15
    )


@pytest.fixture(scope="module")
def mirrored():
    """x sees θ², through a normal, a positive and a counted column, beside noise. One Gaussian cannot hold ±θ."""
    rng = np.random.default_rng(0)
    theta = rng.normal(size=4000)
    columns = rng.normal(theta**2, 0.3), rng.lognormal(theta**2 / 4, 0.2), rng.poisson(1 + theta**2), rng.random(4000)
    keys = {"model.ensemble": ["joint", "likelihood"], "model.components": 1, "model.screen": True}
    return small_fit(theta, np.stack(columns, 1), keys | LIKELIHOOD)


def test_validation_takes_the_likelihood_where_it_helps_and_the_result_is_the_exact_posterior(mirrored, tmp_path):
    assert mirrored.weights["likelihood"]["power"] >= 0.9 and mirrored.spec.architecture.columns == (0, 1, 2)
    x, grid = np.array([1.5, 1.4, 2, 0.5]), np.linspace(-3, 3, 601)
    exact = stats.norm.pdf(grid) * stats.norm.pdf(1.5, grid**2, 0.3) * stats.poisson.pmf(2, 1 + grid**2)
    exact *= stats.norm.pdf(np.log(1.4), grid**2 / 4, 0.2)
    loaded = mdn_jax.load_model(mirrored.save(tmp_path / "model"))
    density = np.exp(loaded.log_prob(grid[:, None], x))
    assert density.sum() * 0.01 == pytest.approx(1, abs=0.08)
    assert np.abs(density / density.sum() - exact / exact.sum()).sum() / 2 < 0.1
    draws = mdn_jax.infer(loaded, [x, x], draws=2000).values[..., 0]
    assert stats.kstest(draws.ravel(), lambda at: np.interp(at, grid, exact.cumsum() / exact.sum())).statistic < 0.06


def test_mixtures_stack_in_closed_form_and_a_likelihood_that_cannot_serve_is_left_out(caplog):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(3000, 1))
    keys = {"model.ensemble": ["joint", "joint", "likelihood"], "run.steps": 12}
    posterior = small_fit(theta, rng.normal(theta, 1), keys, missing=0.1)
    assert "does without its likelihood" in caplog.text and "validation has chosen: the posterior is" in caplog.text
    grid = np.linspace(-4, 4, 801)[:, None]
    np.testing.assert_allclose(
        posterior.marginal_log_prob(grid, [1.0])[:, 0], posterior.log_prob(grid, [1.0]), atol=1e-4
    )
    assert posterior.cdf([0.5 + 0.5**0.5], [1.0]) == pytest.approx(stats.norm.cdf(1), abs=0.03)


def test_stacking_finds_the_shares_of_a_mixture_and_drops_a_useless_member():
    rng = np.random.default_rng(0)
    t = rng.normal(np.where(rng.random(4000) < 0.7, -3, 3))
    shares = stacking_shares({name: stats.norm.logpdf(t, mean) for name, mean in (("a", -3), ("b", 3), ("c", 20))})
    assert shares == pytest.approx({"a": 0.7, "b": 0.3}, abs=0.02)


@pytest.mark.parametrize("tail", [-5.0, 5.0])
def test_the_bins_of_a_count_hold_all_of_its_mass(tail):
    z = np.arange(-20, 21, dtype="f4") / 4
    below, above = (np.where(z == end, 1e9, 1 / 8).astype("f4") for end in (-5, 5))
    assert np.exp(jax.jit(_log_bin_mass)(z, below, above, tail)).sum() == pytest.approx(1, abs=1e-5)


def test_screening_keeps_every_kind_of_trace_and_drops_noise():
    rng = np.random.default_rng(0)
    theta, noise = rng.uniform(-1, 1, (5000, 3)), rng.normal(size=(5, 5000))
    traces = {
        "level": theta[:, 0] + 0.3 * noise[0],
        "its noise, which tells of θ only beside it": noise[0],
        "spread": np.exp(theta[:, 1]) * noise[1],
        "waves": np.cos(8 * theta[:, 0]) + noise[2],
        "one of a pair": noise[3],
        "whose correlation is θ": theta[:, 2] * noise[3] + np.sqrt(1 - theta[:, 2] ** 2) * noise[4],
    }
    x = np.column_stack([*traces.values(), rng.standard_t(2, (5000, 30))])
    assert informative_columns(theta, x).tolist() == [True] * 6 + [False] * 30
    assert informative_columns(theta, x[:, 6:]).all()


@pytest.mark.parametrize("seed", range(5))
def test_screening_is_not_misled_by_a_column_whose_spread_follows_a_parameter(seed):
    rng = np.random.default_rng(seed)
    theta = rng.uniform(-3, 3, (4000, 2))
    x = np.column_stack([theta**4 * rng.normal(size=theta.shape), rng.normal(size=(4000, 60)).cumsum(1)])
    assert informative_columns(theta, x).sum() == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.ensemble": ["likelihood"]}, "needs a posterior network"),
        ({"model.ensemble": ["joint", "maf"]}, "got 'maf'"),
        ({"model.ensemble": ["flow", "likelihood"]}, "flow model needs continuous parameters"),
        ({"model.ensemble": ["joint"], "run.init_from": "anywhere", "model.kind": "joint"}, "cannot be used with"),
    ],
)
def test_an_impossible_ensemble_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        mdn_jax.fit(np.arange(50) % 5, np.arange(50.0), support=["count"], overrides=keys)
