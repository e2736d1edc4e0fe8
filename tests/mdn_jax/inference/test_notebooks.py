"""Data frames, ArviZ, figures and predictive checks, from objects in memory."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mdn_jax
from mdn_jax import diagnostics
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError

TASK = mdn_jax.Task(
    {"a": stats.norm(0, 1), "b": stats.norm(0, 1)}, lambda rng, theta: rng.normal(theta, 0.2), observations=["u", "v"]
)


@pytest.fixture(scope="module")
def posterior():
    data = mdn_jax.draw_simulations(TASK, 2000)
    return small_fit(data.theta, data.x, {"run.steps": 5}, names=data.names, columns=data.columns)


@pytest.fixture(scope="module")
def draws(posterior):
    return mdn_jax.infer(posterior, pd.DataFrame({"v": [1.0, 0.0], "u": [-1.0, 0.5]}, [1978, 2009]), draws=1000)


def test_an_integer_seed_is_that_key(posterior):
    np.testing.assert_array_equal(posterior.sample(7, [0, 0], 5), posterior.sample(jax.random.key(7), [0, 0], 5))


def test_a_data_frame_keeps_its_row_labels(draws):
    assert draws.labels == ("1978", "2009")
    assert draws.to_pandas().loc[1978].mean().to_dict() == pytest.approx({"a": -0.96, "b": 0.96}, abs=0.07)
    assert draws.to_arviz().observed_data["x"].sel(observation="2009", column="u") == 0.5


def test_predictions_follow_the_prior_and_each_posterior(draws):
    check = diagnostics.predict(TASK, draws)
    assert check.prior.std(0) == pytest.approx([1.02, 1.02], abs=0.1)
    np.testing.assert_allclose(check.posterior.mean(1), 0.96 * check.observed, atol=0.08)
    data = check.to_arviz()
    assert data.posterior_predictive["x"].dims == ("chain", "draw", "observation", "column")
    assert data.prior_predictive["x"].shape == (1, 500, 2, 2) and data.prior["a"].shape == data.posterior["a"].shape
    assert len(diagnostics.plot_predictions(check, "2009").axes) == 2
    alone = diagnostics.predict(TASK, {"u": 1.0, "v": 9.0})
    assert alone.shares_below()[0] == pytest.approx([stats.norm.cdf(1 / 1.02), 1], abs=0.05)
    with pytest.raises(UserError, match="other parameters than the draws"):
        diagnostics.predict(mdn_jax.get_task("slcp"), draws)


def test_predictions_of_sets_of_any_size_are_padded():
    check = diagnostics.predict(mdn_jax.get_task("tests.mdn_jax.simulators:ragged"), np.ones((7, 1)), simulations=50)
    assert check.prior.shape == (50, 7, 1) and np.isnan(check.prior[:, 5:]).all()
    assert len(diagnostics.plot_predictions(check).axes) == 1


def test_a_corner_plot_overlays_with_contours_that_hold_their_share(draws):
    rng = np.random.default_rng(0)
    layers = {"ours": draws, "$normal": rng.normal(size=(20_000, 2))}
    figure = diagnostics.plot_corner(layers, observation="2009", labels={"a": r"$\alpha$"}, contours=[0.68])
    pair = figure.axes[1]
    radii = np.linalg.norm(pair.collections[1].get_paths()[0].vertices, axis=1)
    assert radii.mean() == pytest.approx(stats.chi.ppf(0.68, 2), abs=0.06)
    assert pair.xaxis.label.get_parse_math() and not pair.yaxis.label.get_parse_math()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(layers)
    with pytest.raises(UserError, match="label of a is not TeX"):
        diagnostics.plot_corner(draws, labels={"a": r"$\nonsense$"})


def test_infer_writes_vector_figures_and_predictive_checks(posterior, tmp_path):
    mdn_jax.infer(posterior, [0, 0], draws=1000, plot=tmp_path / "a.pdf", predictive=tmp_path / "b.svg", task=TASK)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF") and "<svg" in (tmp_path / "b.svg").read_text()
    with pytest.raises(UserError, match=r"name it as data\.task"):
        mdn_jax.infer(posterior, [0, 0], predictive=tmp_path / "c.nc")


def test_the_summary_of_many_observations_needs_less_memory_than_their_draws(tmp_path):
    values = np.random.default_rng(0).random((2000, 4000, 2), np.float32)
    many = mdn_jax.Draws(values, ("a", "b"), tuple(map(str, range(2000))), np.zeros((2000, 1)))
    tracemalloc.start()
    many.save_summary(tmp_path / "summary.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_allclose(pd.read_csv(tmp_path / "summary.csv")["mean"], values.mean(1, float).ravel(), rtol=1e-6)


def test_observations_beyond_one_block_each_get_their_own_draws(posterior, monkeypatch):
    monkeypatch.setattr("mdn_jax.commands.infer.BLOCK", 4000)
    x = np.linspace([-1, 1], [1, -1], 5)
    np.testing.assert_allclose(mdn_jax.infer(posterior, x, draws=1000).values.mean(1), 0.96 * x, atol=0.08)


def test_a_smaller_set_is_compared_with_simulated_sets_of_its_size():
    task = mdn_jax.Task(lambda rng: rng.random(), lambda rng, theta: rng.random((9, 1)), summary="set")
    shares = diagnostics.predict(task, [[0.5**0.5], [1 - 0.5**0.5]]).shares_below()  # The medians of the two ranks.
    assert shares[0, :2, 0] == pytest.approx([0.5, 0.5], abs=0.07)


def test_a_column_of_names_labels_a_frame_that_has_no_index(posterior):
    frame = pd.DataFrame({"patient": ["Ann", "Bob"], "u": [0.0, 1.0], "v": [0.0, 1.0]})
    assert mdn_jax.infer(posterior, frame, draws=1000).labels == ("Ann", "Bob")
