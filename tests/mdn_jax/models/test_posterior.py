import flax.linen as nn
import jax
import numpy as np
import pytest

import mdn_jax
from tests.mdn_jax.conftest import small_fit

KEY = jax.random.key(0)


def test_draws_stay_in_the_support_however_far_the_observation_is(awkward, caplog):
    posterior, _, x = awkward
    posterior.accept(x)
    assert not caplog.text
    draws = posterior.sample(KEY, x[:3] + np.array([[5, 0, 0, 0], [-1e30, 0, 0, 0], [0, 0, 0, 0]]), 5000)
    assert draws.shape == (3, 5000, 2) and np.isfinite(draws).all()
    assert (np.asarray(draws, float)[..., 0] > 0.1).all() and (np.asarray(draws, float)[..., 0] < 0.7).all()
    assert "seen = 5" in caplog.text and "far outside the training range" in caplog.text


def test_a_nan_or_a_wrong_width_is_refused_at_once(awkward):
    posterior, _, x = awkward
    with pytest.raises(ValueError, match="nan in column count"):
        posterior.sample(KEY, x[0] * [1, np.nan, 1, 1], 10)
    with pytest.raises(ValueError, match=r"shape \(4,\).*got shape \(3,\)"):
        posterior.sample(KEY, x[0, :3], 10)


def test_named_columns_are_matched_in_any_order(awkward):
    posterior, theta, x = awkward
    named = dict(reversed(list(zip(posterior.spec.layout.names, x.T, strict=True))))
    np.testing.assert_array_equal(posterior.log_prob(theta, named), posterior.log_prob(theta, x))
    with pytest.raises(ValueError, match="no column count"):
        posterior.log_prob(theta, {"seen": x[:, 0]})


@pytest.mark.slow
def test_a_run_can_start_from_another_model(awkward, tmp_path):
    posterior, theta, x = awkward
    settings = {"run.init_from": str(posterior.save(tmp_path / "model")), "run.steps": 1, "optimizer.lr": 0}
    about = {"names": posterior.names, "columns": posterior.spec.layout.names}
    again = small_fit(theta, x, settings, support=posterior.supports, **about)
    np.testing.assert_allclose(again.log_prob(theta, x), posterior.log_prob(theta, x), atol=1e-3)
    with pytest.raises(ValueError, match="other parameters"):
        small_fit(theta, x, settings, **about)


def test_a_column_that_was_constant_may_vary_later(awkward, caplog):
    posterior, theta, x = awkward
    assert posterior.weights["x"]["scaling"]["scale"][2] == 1
    np.testing.assert_array_equal(posterior.log_prob(theta, x + np.array([0, 0, 1, 0])), posterior.log_prob(theta, x))
    assert "fixed = 1.1" in caplog.text
    posterior.spec.layout.fit_statistics(x)
    assert "constant in training, so the model ignores it: fixed" in caplog.text


def test_a_few_huge_counts_do_not_squeeze_the_rest_together(awkward):
    posterior, theta, x = awkward
    usual = x[:, 1] < 1e9
    # Knowing the count leaves a deviation near 0.15 of the prior's 1; without it the log density is −1.4.
    assert posterior.marginal_log_prob(theta, x)[usual, 1].mean() > 0.4


def test_density_cdf_quantile_and_draws_agree(awkward):
    posterior, _, x = awkward
    axes = np.linspace(0.1, 0.7, 300), np.linspace(-5, 5, 1000)
    density = np.exp(posterior.log_prob(np.stack(np.meshgrid(*axes, indexing="ij"), -1), x[1]))
    assert np.trapezoid(np.trapezoid(density, axes[1]), axes[0]) == pytest.approx(1, abs=0.01)
    u = np.array([[0.0], [0.01], [0.5], [0.9], [1.0]])
    quantiles = np.asarray(posterior.quantile(u, x[1]))
    np.testing.assert_allclose(quantiles[[0, -1]], [[0.1, -np.inf], [0.7, np.inf]])
    np.testing.assert_allclose(posterior.cdf(quantiles, x[1]), u * [1, 1], atol=1e-4)
    draws = np.asarray(posterior.sample(KEY, x[:3], 5000))[1]
    np.testing.assert_allclose((draws <= quantiles[:, None]).mean(1), u * [1, 1], atol=0.02)


@pytest.mark.slow
def test_methods_can_be_jitted_vmapped_and_differentiated(awkward):
    posterior, theta, x = awkward
    theta, x = theta[1:4].astype("f4"), x[1:4].astype("f4")

    def both(theta, x):
        # dF/dθ is the density, and the quantile's slope is its reciprocal.
        slope = jax.grad(lambda t: posterior.cdf(t, x).sum())(theta)
        inverse = jax.grad(lambda u: posterior.quantile(u, x).sum())(posterior.cdf(theta, x))
        return slope, inverse, posterior.marginal_log_prob(theta, x), jax.grad(posterior.log_prob, 1)(theta, x)

    slope, inverse, log_density, by_x = jax.jit(jax.vmap(both))(theta, x)
    np.testing.assert_allclose([slope, 1 / inverse], [np.exp(log_density)] * 2, rtol=5e-3)
    assert np.isfinite(by_x).all() and (by_x[:, 0] != 0).all()


def test_a_saved_posterior_loads_without_arguments(awkward, tmp_path):
    posterior, theta, x = awkward
    loaded = mdn_jax.load_model(posterior.save(tmp_path / "model"))
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}
    assert (loaded.names, loaded.supports) == (("rate", "level"), posterior.supports)
    np.testing.assert_array_equal(loaded.log_prob(theta, x), posterior.log_prob(theta, x))


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x.values).mean(-2)


@pytest.mark.slow
def test_an_own_summary_network_with_data_on_a_bound_and_missing_rows(tmp_path, caplog):
    rng = np.random.default_rng(0)
    theta = np.concatenate([[0, 1], rng.random(1998)])
    x = theta[:, None, None] + 0.1 * rng.normal(size=(2000, 4, 1))
    x[7, 0] = np.inf
    posterior = small_fit(theta, x, {"model.residual": False}, support=["unit"], summary=Pooled())
    assert "dropped 1 of 2,000 rows" in caplog.text
    folder = posterior.save(tmp_path / "model")
    with pytest.raises(ValueError, match="pass it as summary="):
        mdn_jax.load_model(folder)
    log_prob = mdn_jax.load_model(folder, summary=Pooled()).log_prob(theta[8:, None], x[8:])
    assert log_prob.mean() > 1.4  # Exact: about 1.65.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.ones((50, 4, 2))}, "say how to read it with summary="),
        ({"summary": "set"}, r"needs x \[N, rows, columns\]"),
        ({"support": [(0, 30)]}, r"row 31, column theta_0: 31 is outside the support \[0, 30\]"),
        ({"support": ["count"], "model": "flow"}, "flow model needs continuous parameters"),
        ({"support": [(1, 0)]}, "low must be below high"),
        ({"support": {"thta_0": "real"}}, "did you mean theta_0"),
        ({"theta": np.ones(50)}, "hardly varies"),
        ({"theta": np.arange(49)}, r"got \(49, 1\) and \(50, 1\)"),
        ({"theta": np.arange(5), "x": np.arange(5)}, "too few"),
        ({"overrides": ["run.device=cuda:9"]}, "no such device"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mdn_jax.fit(**{"theta": np.arange(50.0), "x": np.arange(50.0)} | options)


def test_a_column_that_spans_decades_is_resolved_at_its_low_end(caplog):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(3000, 1))
    posterior = small_fit(theta, rng.lognormal(4 * theta, 0.4))
    low, median, high = np.asarray(posterior.quantile([[0.16], [0.5], [0.84]], [np.exp(-6)]))[:, 0]
    assert [median, (high - low) / 2] == pytest.approx([-1.485, 0.1], abs=0.04) and "far outside" not in caplog.text
    assert np.isfinite(posterior.sample(0, [-99], 10)).all() and "far outside" in caplog.text
