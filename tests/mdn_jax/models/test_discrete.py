"""Categorical and counted parameters in the joint mixture."""

import csv
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mdn_jax
from mdn_jax.__main__ import main
from mdn_jax.data.simulations import checked
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError

LABELS, OFFSETS = ["low", "=high", "middle"], np.array([-1.0, 1.0, 0.0])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    model, level = rng.integers(3, size=5000), rng.normal(size=5000)
    x = level + OFFSETS[model] + rng.normal(0, 0.5, 5000)
    return pd.DataFrame({"level": level, "model": np.array(LABELS)[model], "x": x})


@pytest.fixture(scope="module")
def posterior(table):
    support = {"model": {"categories": LABELS}}
    return small_fit(table[["level", "model"]], table[["x"]], {"model.components": 6}, support=support)


def test_model_probabilities_and_the_posterior_within_each_are_the_exact_ones(posterior):
    draws = mdn_jax.infer(posterior, [[0.8]], draws=20_000)
    exact = special.softmax(stats.norm.logpdf(0.8, OFFSETS, 1.25**0.5))
    assert [p[0] for p in draws.probabilities["model"].values()] == pytest.approx(exact, abs=0.04)
    assert draws.to_pandas()["model"].value_counts(normalize=True)[LABELS].tolist() == pytest.approx(exact, abs=0.04)
    assert [row["parameter"] for row in draws.summary()] == ["level", *(f"model={label}" for label in LABELS)]
    for number, label in enumerate(LABELS):
        within = np.asarray(posterior.given(model=label).sample(0, [0.8], 4000))
        assert (within[:, 1] == number).all()
        assert [within[:, 0].mean(), within[:, 0].std()] == pytest.approx(
            [0.8 * (0.8 - OFFSETS[number]), 0.447], abs=0.07
        )
    assert posterior.log_prob([[0, 3], [0, 0.5]], [0.8]).tolist() == [-np.inf] * 2
    with pytest.raises(UserError, match="model has no category lwo; did you mean low"):
        posterior.given(model="lwo")
    with pytest.raises(UserError, match="level is not a categorical"):
        posterior.given(level=1)


def test_labels_go_from_a_table_to_the_draws(table, tmp_path, capsys):
    table[:300].to_csv(tmp_path / "table.csv", index=False)
    keys = [f"data.source={tmp_path}/table.csv", "data.parameters=[level,model]", "run.steps=2", "--preset=tiny"]
    assert main(["train", f"--out={tmp_path}/run", *keys, "data.support.model.categories=[low,middle]"]) == 2
    assert "column model, row 2: '=high' is not a category" in capsys.readouterr().err.replace("row 3", "row 2")
    assert main(["train", f"--out={tmp_path}/run", *keys, "data.support.model.categories=[low,=high,middle]"]) == 0
    (tmp_path / "seen.csv").write_text("x\n0.3\n")
    options = [f"--observations={tmp_path}/seen.csv", f"--out={tmp_path}/draws.csv", "--given=model==high"]
    assert main(["infer", f"{tmp_path}/run", *options]) == 0
    assert {row["model"] for row in csv.DictReader((tmp_path / "draws.csv").read_text().splitlines())} == {"'=high"}


def test_several_counts_have_a_joint_mass_that_sums_to_one_and_keeps_their_dependence():
    rng = np.random.default_rng(0)
    first, x = rng.binomial(6, 0.5, 5000), rng.normal(size=5000)
    theta = np.stack([first, first + x + rng.normal(size=5000), rng.poisson(1 + first)], 1)
    posterior = small_fit(theta[:4000], x[:4000], {"model.components": 6}, support=["count", "real", "count"])
    exact = stats.binom.logpmf(first, 6, 0.5) + stats.norm.logpdf(theta[:, 1] - first - x)
    exact += stats.poisson.logpmf(theta[:, 2], 1 + first)
    assert np.mean(exact[4000:] - posterior.log_prob(theta[4000:], x[4000:, None])) == pytest.approx(0, abs=0.12)
    grid = np.array(list(itertools.product(range(15), np.arange(-6, 14, 0.1), range(40))))
    mass = 0.1 * np.exp(posterior.log_prob(grid, [0.0]))
    assert mass.sum() == pytest.approx(1, abs=0.005)
    draws = np.asarray(posterior.sample(0, [0.0], 20_000))
    np.testing.assert_allclose(np.cov(draws.T), np.cov(grid.T, aweights=mass), rtol=0.06)
    assert posterior.cdf([3, 0, 3], [0.0])[2] == pytest.approx(mass[grid[:, 2] <= 3].sum(), abs=0.005)


def test_within_a_category_an_ensemble_is_its_joint_density_over_that_probability(table):
    keys = {"model.components": 3, "model.ensemble": ["joint", "joint"], "run.steps": 1}
    posterior = small_fit(table[["level", "model"]], table[["x"]], keys, support={"model": {"categories": LABELS}})
    theta, within = np.array([[0.0, 2], [1.0, 2]]), posterior.given(model="middle")
    expected = posterior.log_prob(theta, [0.8]) - posterior.marginal_log_prob(theta, [0.8])[:, 1]
    assert len(posterior.weights["members"]) == 2
    np.testing.assert_allclose(within.log_prob(theta, [0.8]), expected, atol=1e-4)
    with pytest.raises(UserError, match="already within another category"):
        within.given(model="low")


def test_labels_are_taken_back_wherever_parameters_are(posterior, table):
    frame = mdn_jax.infer(posterior, [0.8], draws=50).to_pandas()
    numbered = np.column_stack([frame["level"], frame["model"].cat.codes])
    np.testing.assert_allclose(posterior.log_prob(frame, [0.8]), posterior.log_prob(numbered, [0.8]))
    assert posterior.log_prob({"model": "middle", "level": 0}, [0.8]) == posterior.log_prob([0, 2], [0.8])
    assert mdn_jax.diagnostics.assess(posterior, table[:300], table[:300], draws=50).log_density.mean() > -2
    figure = mdn_jax.diagnostics.plot_corner(frame, truth={"model": "middle"}, labels=["$a$", "$m$"])
    assert [tick.get_text() for tick in figure.axes[-1].get_xticklabels()] == LABELS
    assert figure.axes[-1].lines[0].get_xdata()[0] == 2
    assert mdn_jax.infer(posterior, [0.8], draws=50).to_arviz().posterior["model"].attrs["categories"] == LABELS


def test_undeclared_labels_are_named_and_a_blank_one_drops_its_row(table, caplog):
    with pytest.raises(UserError, match=r"column model holds text; .* 'data\.support\.model\.categories=\["):
        mdn_jax.fit(table[["level", "model"]], table[["x"]])
    gappy = pd.DataFrame({"model": ["low ", None, "middle"]})
    assert checked(gappy, [1, 2, 3], ["model"], [{"categories": LABELS}]).theta.tolist() == [[0], [2]]
    assert "dropped 1 of 3" in caplog.text
