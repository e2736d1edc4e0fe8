"""A simulator that is edited between two commands."""

import runpy
import shutil
import sys
import types

import numpy as np
import pytest

import mdn_jax
from mdn_jax import Rows, Task
from mdn_jax.data import edits
from tests.recorded_cases import DATA
from trainkeel import UserError


def task(change=lambda x: x, noise=0.01, batched=False, **options):
    def simulator(rng, theta):
        return change(theta + rng.normal(0, noise, theta.shape))

    return Task(lambda rng, *n: rng.random((*n, 2)), simulator, batched=batched, **options)


def simulate(folder, task, count):
    return mdn_jax.simulate(folder, task=task, overrides={"data.simulations": count, "data.chunk": 10})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (task(), task(lambda x: 1000 * x)),
        (task(), task(noise=0.012)),
        (task(), task(lambda x: x[:1])),
        (task(), task(lambda x: x[5])),
        (task(lambda x: x * [1e-9, 1e6]), task(lambda x: x * [2e-9, 1e6])),
        (task(batched=True), task(lambda x: x[:, ::-1], batched=True)),
        [task(lambda x, t=t: Rows(x[:, None], times=[0, t]), summary="sequence") for t in (1, 2)],
    ],
)
def test_a_folder_is_not_extended_by_another_simulator(tmp_path, before, after, caplog):
    simulate(tmp_path, before, 15)
    stored = contents(tmp_path)
    for count in (15, 30):
        with pytest.raises(UserError, match="differs in its simulator"):
            simulate(tmp_path, after, count)
    assert contents(tmp_path) == stored
    assert simulate(tmp_path, before, 30)["succeeded"] == 30 and "WARNING" not in caplog.text


def test_rounding_and_failed_first_rows_are_no_edit(tmp_path):
    first = mdn_jax.draw_simulations(task(), 3).x
    fails = task(lambda x: None if x[0] in first[[0, 2], 0] else x)
    assert simulate(tmp_path, fails, 10)["failed"] == 2
    assert simulate(tmp_path, task(np.float32), 20)["new"] == 10


def test_a_simulator_without_a_seed_continues_with_a_warning(tmp_path, caplog):
    unseeded = task(lambda x: x + np.random.default_rng().random())
    assert [simulate(tmp_path, unseeded, count)["new"] for count in (10, 20)] == [10, 10]
    assert "is not reproducible" in caplog.text


def test_an_edit_that_the_first_rows_do_not_show_is_reported(tmp_path, caplog, monkeypatch):
    def edited(body):
        (path := tmp_path / "model.py").write_text(f"def simulator(rng, theta):\n    return {body}\n")
        monkeypatch.setitem(sys.modules, "model", module := types.ModuleType("model"))
        vars(module).update(runpy.run_path(str(path), run_name="model"))
        return Task(lambda rng: rng.random(), module.simulator)

    for count in (10, 20):
        simulate(tmp_path / "sims", edited("theta"), count)
    assert "WARNING" not in caplog.text
    simulate(tmp_path / "sims", edited("theta.clip(max=0.9999)"), 30)
    assert "module has changed" in caplog.text


def sketch(task):
    return edits.sketch(mdn_jax.draw_simulations(task, 500))


@pytest.mark.parametrize("after", [task(noise=0.0105), task(lambda x: x * [2, 0.5]), task(lambda x: x + 0.001)])
def test_small_edits_move_a_runs_sketch(tmp_path, after):
    with pytest.raises(UserError, match="not what this run was trained on"):
        edits.check_run(tmp_path, sketch(task()), sketch(after))


def test_rounding_continues_a_run_with_a_warning(tmp_path, caplog):
    edits.check_run(tmp_path, sketch(task()), sketch(task()))
    assert "WARNING" not in caplog.text
    edits.check_run(tmp_path, sketch(task()), sketch(task(np.float32)))
    assert "differ slightly" in caplog.text


@pytest.mark.slow
def test_a_run_does_not_continue_with_swapped_columns(tmp_path):
    keys = {"run.steps": 2, "data.simulations": 200, "eval.simulations": 20, "eval.draws": 20}
    mdn_jax.train(tmp_path, preset="tiny", task=task(), overrides=keys)
    with pytest.raises(UserError, match="its simulator, prior, seed or keys have changed"):
        mdn_jax.train(tmp_path, preset="tiny", task=task(lambda x: x[::-1]), overrides=keys | {"run.steps": 4})


def test_the_first_releases_folder_is_extended_by_its_own_simulator(tmp_path, caplog):
    shutil.unpack_archive(DATA / "formats/v1.zip", tmp_path)
    found = mdn_jax.simulate(tmp_path / "simulations", preset="tiny", overrides={"data.simulations": 150})
    assert found["succeeded"] == 150 and "WARNING" not in caplog.text
