import numpy as np
import pytest

import mdn_jax
from mdn_jax.data.rows import Rows
from mdn_jax.models.misfit import _fill, fit_misfit, misfit_p_values

DAYS = np.arange(12)


def waves(rng, n):
    peak, height = rng.uniform(2, 9, (n, 1)), rng.uniform(50, 200, (n, 1))
    return rng.poisson(height * np.exp(-((DAYS - peak) ** 2) / 4)).astype(float)


def wide_waves(rng, n):
    return np.concatenate([waves(rng, n).repeat(5, 1), rng.normal(size=(n, 10))], 1)


@pytest.mark.parametrize(
    ("simulate", "wrap"),
    [
        (waves, lambda x: x),
        (wide_waves, lambda x: x),
        (waves, lambda x: Rows(x[..., None], np.ones(x.shape, bool), DAYS + 0 * x)),
    ],
)
def test_false_alarms_keep_their_level_and_a_second_wave_is_caught(simulate, wrap):
    rng = np.random.default_rng(0)
    stats = fit_misfit(wrap(simulate(rng, 6000)), True, rng)
    fresh = simulate(rng, 2000)
    assert np.mean(misfit_p_values(stats, wrap(fresh)) < 0.05) == pytest.approx(0.05, abs=0.02)
    order = np.argsort(fresh[:, : fresh.shape[1] // 2].sum(1) / fresh.sum(1))
    doubled = np.maximum(fresh[order[:300]], fresh[order[-300:]])  # Each value is one that the simulator has made.
    assert np.mean(misfit_p_values(stats, wrap(doubled)) < 0.05) > 0.9


def test_a_code_for_missing_is_caught_even_where_the_column_spans_a_billion(awkward, caplog):
    posterior, _, x = awkward
    coded = x[1:4].copy()
    coded[1, 1] = -99
    draws = mdn_jax.infer(posterior, coded, draws=10)
    assert draws.misfit_p_value[1] < 0.01 < draws.misfit_p_value[[0, 2]].min()
    assert "hardly makes anything like observation 1 (p = " in caplog.text and "misfit_p_value" in str(draws)


def test_missing_entries_are_drawn_from_their_conditional_distribution():
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.8], [0.8, 1]])
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    mixture = {
        "log_weights": np.log([0.5, 0.5]),
        "means": np.array([[0, 0], [9, -9]]),
        "whiteners": np.stack([whitener] * 2),
    }
    filled = _fill(mixture, np.tile([1.0, np.nan], (4000, 1)), rng.random((4000, 3)))
    assert (filled[:, 0] == 1).all() and [filled[:, 1].mean(), filled[:, 1].std()] == pytest.approx(
        [0.8, 0.6], abs=0.03
    )
