import json

import jax
import numpy as np
import pytest

import mdn_jax
from mdn_jax.config import DataConfig
from mdn_jax.data.builtin_tasks import TASKS
from mdn_jax.data.simulations import checked
from mdn_jax.data.sources import read_source
from trainkeel import UserError


def simulate(out, task, *overrides, **options):
    return mdn_jax.simulate(out, overrides=[f"data.task=tests.mdn_jax.simulators:{task}", *overrides], **options)


def read(folder):
    return read_source(str(folder), DataConfig())


@pytest.mark.slow
def test_exceptions_and_dead_workers_cost_one_row_each_and_are_recorded(tmp_path, caplog):
    results = simulate(tmp_path / "a", "fragile", "data.simulations=60", "data.chunk=10", workers=2)
    failures = json.loads((tmp_path / "a/failures.json").read_text())["failures"]
    assert {failure["error"] for failure in failures} == {"FloatingPointError: diverged", "the worker process died"}
    assert all(not 0.1 <= failure["theta"][0] <= 0.97 for failure in failures)
    data = read(tmp_path / "a")
    assert (results["succeeded"], results["failed"], results["missing"]) == (len(data), 60 - len(data), 0)
    assert f"left out {len(failures)} simulations" in caplog.text
    assert (data.names, data.columns, data.supports[0][:2]) == (("p",), ("y", "noise"), (0, 1))
    simulate(tmp_path / "b", "fragile", "data.simulations=60", "data.chunk=7", workers=1)
    assert read(tmp_path / "b").fingerprint() == data.fingerprint()  # Seeded by row, numpy's global generator too.


@pytest.mark.parametrize("name", ["tests.mdn_jax.simulators:ragged", "ar1"])
def test_shards_and_extensions_add_up_to_the_rows_drawn_in_memory(tmp_path, name, caplog):
    def run(count, **options):
        return mdn_jax.simulate(
            tmp_path, overrides={"data": {"task": name, "simulations": count, "chunk": 10}}, **options
        )

    assert run(25, shard="0/2")["missing"] == 10
    read(tmp_path)
    assert "still lacks 10 of its 25" in caplog.text
    assert [run(25, shard="1/2")["new"], run(25)["new"], run(42)["new"]] == [10, 0, 22]
    assert read(tmp_path).fingerprint() == mdn_jax.draw_simulations(mdn_jax.get_task(name), 42, chunk=10).fingerprint()


def test_what_would_spoil_a_folder_is_refused(tmp_path):
    simulate(tmp_path / "a", "ragged", "data.simulations=5")
    with pytest.raises(UserError, match="seed 0, not 1"):
        simulate(tmp_path / "a", "ragged", "run.seed=1")
    with pytest.raises(UserError, match="not empty"):
        simulate(tmp_path, "ragged")
    with pytest.raises(UserError, match="--shard 2/2"):
        simulate(tmp_path / "b", "ragged", shard="2/2")
    with pytest.raises(UserError, match="every simulation in rows 0 to 99 failed: IndexError"):
        simulate(tmp_path / "b", "broken")
    assert not list(tmp_path.glob("b/chunks/*"))


def test_a_jax_task_is_vectorised_and_seeded_by_row():
    task = mdn_jax.Task(lambda key: jax.random.normal(key, (1,)), lambda k, t: t + jax.random.normal(k), backend="jax")
    data = mdn_jax.draw_simulations(task, 2000, chunk=500)
    np.testing.assert_allclose(np.cov(data.theta.T, data.x.T), [[1, 1], [1, 2]], atol=0.15)
    np.testing.assert_array_equal(mdn_jax.draw_simulations(task, 30, chunk=20).x, data.x[:30])


@pytest.mark.parametrize("name", TASKS)
def test_built_in_tasks_keep_to_their_supports_and_their_exact_posteriors_are_calibrated(name):
    task, rng = mdn_jax.get_task(name), np.random.default_rng(0)
    data = mdn_jax.draw_simulations(task, 400)
    assert len(data) == 400
    if task.reference:
        samples = np.stack([task.reference(rng, x, 50) for x in data.x])
        assert mdn_jax.diagnostics.coverage(data.theta, samples, [0.8]).mean() == pytest.approx(0.8, abs=0.04)


def test_drawn_simulations_are_known_again_after_rounding_but_not_after_a_change():
    theta, x = np.random.default_rng(0).normal(size=(2, 5000, 3)) * [1, 1e-9, 1e6]
    known = checked(theta, x).rough_fingerprint()
    assert (
        checked(theta, x * np.random.default_rng(1).uniform(1 - 2e-7, 1 + 2e-7, x.shape)).rough_fingerprint() == known
    )
    assert known not in [checked(theta, other).rough_fingerprint() for other in (x * [1, 1.01, 1], x[::-1])]
