"""Values that a plain cast to floats would change."""

import numpy as np
import pandas as pd
import pytest

import mdn_jax
from mdn_jax import Rows, Task, diagnostics
from mdn_jax.data.simulations import checked
from mdn_jax.models.observations import Layout, by_name
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError

TRIALS = np.ma.masked_equal([[1.0, 2.0], [-999, -999], [3.0, 4.0]], -999)


def counted(x):
    return x.values[x.mask].tolist()


@pytest.mark.parametrize(
    ("x", "options", "rows"),
    [
        (TRIALS, {"summary": "set"}, [[1, 2], [3, 4]]),
        (TRIALS, {}, [[1, 2], [3, 4]]),
        (list(TRIALS), {"summary": "set"}, [[1, 2], [3, 4]]),
        (TRIALS[:, 0], {"summary": "sequence"}, [[1], [3]]),
        (Rows(TRIALS[:, 0]), {"summary": "set"}, [[1], [3]]),
        (Rows(TRIALS, [0, 1, 1]), {"summary": "set"}, [[3, 4]]),
        (np.ma.stack([TRIALS] * 2), {"summary": "set", "batched": True}, [[1, 2], [3, 4]]),
    ],
)
def test_a_simulators_masked_trials_are_left_out(x, options, rows):
    task = Task(lambda rng, n=1: rng.random(n), lambda rng, theta: x, **options)
    assert counted(mdn_jax.draw_simulations(task, 2, chunk=2).x) == rows * 2


def test_masked_trials_are_left_out_of_arrays_and_observations():
    both = np.ma.stack([TRIALS, TRIALS + 10])
    for x in (checked([0, 1], both).x, checked([0, 1], [*both]).x, mdn_jax.stack_rows(both)):
        assert counted(x) == [[1, 2], [3, 4], [11, 12], [13, 14]]
    accepted = Layout((3, 2), rows=(1, 3)).accept(TRIALS, {"origin": 0, "time_origin": 0}, check=False)
    assert counted(accepted) == [[1, 2], [3, 4]]


def test_any_other_masked_entry_is_a_missing_value(caplog):
    theta, x = np.ma.masked_equal([-999, 1, 2], -999), np.ma.masked_equal([[1, 2], [3, -999], [5, 6]], -999)
    data = checked(theta, x)
    assert (data.theta.tolist(), data.x.tolist()) == ([[2]], [[5, 6]]) and "dropped 2 of 3 rows" in caplog.text
    assert by_name({"b": x[:, 1], "a": x[:, 0]}, ("a", "b"), "x").tolist() == x.tolist()
    assert np.isnan(mdn_jax.standardize_cols(x)[0]).all(0).tolist() == [False, True]
    with pytest.raises(UserError, match="none of them masked"):
        diagnostics.sbc_ranks(x, np.ones((3, 5, 2)))


def test_a_posterior_refuses_a_masked_observation(awkward, tmp_path):
    posterior, theta, x = awkward
    hidden = np.ma.array(x[0], mask=[0, 1, 0, 0])
    with pytest.raises(UserError, match="holds nan in column count"):
        posterior.log_prob(theta[0], hidden)
    with pytest.raises(UserError, match="holds nan in column count"):
        mdn_jax.infer(posterior.save(tmp_path), hidden)


@pytest.mark.parametrize("value", [np.array([1 + 2j]), ["2021_03"], np.array(["2021-03"], "datetime64[M]")])
def test_what_is_no_real_number_is_refused(awkward, value):
    with pytest.raises(UserError, match=r"row 0: .*x must be a rectangular array of real numbers"):
        mdn_jax.draw_simulations(Task(lambda rng: rng.random(), lambda rng, theta: value), 2)
    with pytest.raises(UserError, match=r"prior.*real numbers"):
        mdn_jax.draw_simulations(Task(lambda rng: value, lambda rng, theta: theta), 2)
    with pytest.raises(UserError, match="x must be"):
        checked([1.0], pd.DataFrame({"x": value}))
    with pytest.raises(UserError, match="the observation must be"):
        awkward[0].accept(np.tile(value, 4))


def test_a_mask_is_no_list_of_weights_or_indices():
    with pytest.raises(UserError, match="the mask of x must hold only true and false, or 1 and 0; it holds 2"):
        checked([1.0], Rows(np.ones((1, 3, 1)), [[0, 1, 2]]))


def test_what_float32_would_lose_is_refused():
    values = np.random.default_rng(0).normal(size=50)
    with pytest.raises(UserError, match="column x_0 varies by less than 1e-38"):
        small_fit(values, 1e-50 * values)
    with pytest.raises(UserError, match="theta_0 is too small for float32"):
        small_fit(1e-50 * values, values)
    with pytest.raises(UserError, match=r"count 16777217 is beyond 2\^24"):
        checked([1, 2**24 + 1], [0, 1], support=["count"])
