"""Ordinary input that could give a wrong answer without a word."""

import numpy as np
import pandas as pd
import pytest

import mdn_jax
from mdn_jax import Rows, Task
from mdn_jax.config import DataConfig
from mdn_jax.data.simulations import checked
from mdn_jax.data.sources import read_source
from mdn_jax.models.observations import Layout
from tests.mdn_jax.conftest import small_fit
from trainkeel import UserError

SHORT = {"run.steps": 2, "data.simulations": 200, "eval.simulations": 50, "eval.draws": 20}


def task(scale=1.0, simulator=lambda rng, theta: theta + rng.normal(size=1), **options):
    return Task(lambda rng: scale * rng.normal(size=1), simulator, **options)


def test_a_sorted_table_gets_the_verdict_of_a_shuffled_one(awkward):
    posterior, theta, x = awkward
    order = theta[:, 0].argsort()
    plain, by_rate = (mdn_jax.diagnostics.assess(posterior, theta[rows], x[rows], draws=50) for rows in (..., order))
    assert "next to nothing" not in by_rate.verdict
    assert np.median(by_rate.gain[:, 0]) == pytest.approx(np.median(plain.gain[:, 0]), rel=0.3)


def test_parameters_are_matched_by_name(awkward):
    posterior, theta, x = awkward
    turned = {"level": theta[:5, 1], "rate": theta[:5, 0]}
    for given in (turned, pd.DataFrame(turned)):
        assert np.array_equal(posterior.log_prob(given, x[:5]), posterior.log_prob(theta[:5], x[:5]))
    with pytest.raises(UserError, match="theta has no column rate"):
        posterior.cdf({"level": 0.0}, x[0])
    assert checked(theta, x, names=np.array(["a", "b"])).names == ("a", "b")


def test_fit_orders_a_data_frame_by_the_names_it_is_given():
    frame = pd.DataFrame({"b": np.linspace(5, 6, 50), "a": np.linspace(0, 1, 50)})
    with pytest.raises(UserError, match="column b: 5 is outside"):
        small_fit(frame, frame, names=["a", "b"], support=[(0, 1), (0, 1)])


def test_times_in_another_unit_get_a_warning(caplog):
    x = Rows(np.arange(20.0).reshape(4, 5, 1), np.ones((4, 5), bool), np.tile(np.arange(5.0), (4, 1)))
    layout = Layout((5, 1), rows=(5, 5), timed=True)
    layout.accept(x, stats := layout.fit_statistics(x))
    assert not caplog.text
    layout.accept(x._replace(times=x.times + 2020), stats)
    assert "the time 2020 lies far outside" in caplog.text


@pytest.mark.parametrize("support", [(-1e6, 1e6), (-1e6, np.inf)])
def test_bounds_that_would_swallow_the_values_are_refused(support):
    theta = 1 + 0.01 * np.random.default_rng(0).normal(size=(100, 1))
    with pytest.raises(UserError, match="theta_0 is too wide for float32"):
        small_fit(theta, theta, support=[support])


@pytest.mark.parametrize(("other", "what"), [(task(2.0), "prior"), (task(parameters=["b"]), "parameters")])
def test_a_folder_holds_one_task(tmp_path, other, what):
    mdn_jax.simulate(tmp_path, task=task(), overrides=["data.simulations=10"])
    with pytest.raises(UserError, match=f"differs in its {what}"):
        mdn_jax.simulate(tmp_path, task=other, overrides=["data.simulations=20"])


@pytest.mark.parametrize("rows", [8, 50])
def test_a_mended_simulator_gets_all_rows_however_small_the_chunks(tmp_path, rows):
    keys = {"data.simulations": rows, "data.chunk": 2}
    with pytest.raises(UserError, match="failed: ZeroDivisionError"):
        mdn_jax.simulate(tmp_path, task=task(simulator=lambda *_: 1 / 0), overrides=keys)
    sometimes = task(simulator=lambda rng, theta: np.nan if theta[0] > 0.5 else np.ones(3))
    found = mdn_jax.simulate(tmp_path, task=sometimes, overrides=keys)
    assert found["new"] == found["succeeded"] + found["failed"] == rows and found["succeeded"] and found["failed"]


def test_a_jax_simulator_that_cannot_be_traced_is_named():
    broken = Task(lambda key: np.ones(1) * (key == key), lambda key, theta: 1 if theta[0] else 0, backend="jax")
    with pytest.raises(UserError, match=r"^the task cannot be vmapped.*$"):
        mdn_jax.draw_simulations(broken, 4)


def test_a_gap_in_a_long_table_is_named_by_its_own_row(tmp_path, caplog):
    (path := tmp_path / "long.csv").write_text("run,a,y\n1,0.5,1\n1,0.5,2\n2,0.7,3\n2,0.7,NA\n")
    assert len(read_source(str(path), DataConfig(parameters=("a",), group="run"))) == 1
    assert "dropped 1 of 2 simulations that hold NaN or inf, the first being row 5" in caplog.text


def test_a_change_of_sign_is_other_data():
    theta = np.random.default_rng(0).normal(size=(100, 1))
    assert checked(theta, theta).rough_fingerprint() != checked(theta, -theta).rough_fingerprint()


@pytest.mark.slow
def test_what_is_judged_and_what_is_ignored_is_said(tmp_path, caplog):
    run, table = tmp_path / "run", tmp_path / "test.csv"
    pairs = mdn_jax.draw_simulations(mdn_jax.get_task("two_moons"), 30, seed=5)
    pd.DataFrame(np.hstack([pairs.theta, pairs.x]), columns=[*pairs.names, "x_0", "x_1"]).to_csv(table, index=False)
    keys = {"model.kind": "copula", "model.residual": False, "run.max_minutes": 1e-9, "run.steps": 20}
    mdn_jax.train(run, preset="tiny", overrides=SHORT | keys | {"data.eval_source": table})
    for seed in (1, 0):
        folder = tmp_path / str(seed)
        mdn_jax.simulate(folder, preset="tiny", overrides={"data.simulations": 99, "run.seed": seed})
        mdn_jax.evaluate(run, overrides={"data.source": folder})
        assert ("may repeat those rows" in caplog.text) == (seed == 0)
    assert "before its copula was trained" in caplog.text
    for key in ("data.simulations=5", "data.task_kwargs.noise=1"):
        with pytest.raises(UserError, match=key.split("=")[0].removesuffix(".noise")):
            mdn_jax.evaluate(run, overrides=[key])
    with pytest.raises(UserError, match=r"data\.ignore describes a table"):
        mdn_jax.train(tmp_path / "other", overrides={"data.source": folder, "data.ignore": ["x_0"]})


def test_a_start_that_ignores_a_column_is_refused(tmp_path, awkward):
    posterior, theta, x = awkward
    with pytest.raises(UserError, match="ignores fixed"):
        about = {"names": posterior.names, "columns": posterior.spec.layout.names, "support": {"rate": (0.1, 0.7)}}
        small_fit(theta, x + theta[:, :1], {"run.init_from": posterior.save(tmp_path / "first")}, **about)
