import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mdn_jax
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError


@pytest.mark.parametrize("gaps_in_training", [False, True])
def test_the_posterior_widens_by_what_is_missing(gaps_in_training, tmp_path, caplog):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(6000, 1))
    x = rng.normal(theta, 1, (6000, 4))
    gappy = np.where(rng.random(x.shape) < 0.3, np.nan, x)
    train, missing = (gappy, 0) if gaps_in_training else (x, 0.3)
    posterior = small_fit(theta[:5000], train[:5000], missing=missing, columns=list("abcd"))
    precision = 1 + np.isfinite(gappy).sum(1)
    exact = stats.norm.logpdf(theta[:, 0], np.nansum(gappy, 1) / precision, precision**-0.5)
    assert np.mean(exact[5000:] - posterior.log_prob(theta[5000:], gappy[5000:])) == pytest.approx(0, abs=0.03)
    assert np.mean(mdn_jax.infer(posterior, gappy[5000:], draws=1).misfit_p_value < 0.05) == pytest.approx(
        0.05, abs=0.025
    )
    (tmp_path / "seen.csv").write_text("a,b,c,d\n2,,NA,1\n")
    draws = mdn_jax.infer(mdn_jax.load_model(posterior.save(tmp_path / "model")), tmp_path / "seen.csv").values
    np.testing.assert_array_equal(draws, posterior.sample(0, [[2, np.nan, np.nan, 1]], 4000))
    with pytest.raises(UserError, match="holds inf in column b"):
        posterior.accept([0, np.inf, 0, 0])


def test_rows_may_lack_cells_too():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(2000, 2))
    x = rng.normal(theta[:, None], 0.5, (2000, 4, 2))
    posterior = small_fit(theta, x, {"run.steps": 60}, summary="set", missing=0.5)
    draws = np.asarray(posterior.sample(0, [[1, np.nan]] * 4, 2000))
    assert draws[:, 0].mean() == pytest.approx(0.94, abs=0.2) and draws[:, 1].std() > 2 * draws[:, 0].std()


def test_a_model_without_the_key_names_it(awkward):
    with pytest.raises(UserError, match=r"holds nan in column seen; .* train with data\.missing"):
        mdn_jax.infer(awkward[0], [np.nan, 50, 0.1, 2e9])


def test_gaps_raise_no_false_alarms_in_wide_data_and_a_row_does_not_depend_on_its_neighbours():
    rng = np.random.default_rng(0)
    for width in (6, 60):
        theta = rng.normal(size=(3500, 1))
        x = rng.normal(theta, 0.3, (3500, width))
        posterior = small_fit(theta[:3000], x[:3000], {"run.steps": 1}, missing=0.3)
        gappy = np.where(rng.random((500, width)) < 0.3, np.nan, x[3000:])
        p_values = mdn_jax.infer(posterior, np.concatenate([gappy, gappy[::-1]]), draws=1).misfit_p_value
        assert np.mean(p_values < 0.05) < 0.08 and p_values == pytest.approx(p_values[::-1], abs=0.002)


def test_a_gap_that_training_never_saw_and_an_empty_observation_are_warned_of(caplog):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"censored": rng.normal(size=200), "whole": rng.normal(size=200)}).convert_dtypes()
    x.loc[::3, "censored"] = pd.NA
    posterior = small_fit(rng.normal(size=200), x, {"run.steps": 1}, missing=0)
    posterior.accept([np.nan, 0])
    assert "missing" not in caplog.text
    posterior.accept([[0, 0], [np.nan, np.nan]])
    assert "whole is missing, as it never was in training" in caplog.text and "number 2 has no value" in caplog.text
