"""Simulators that never return, and signals during long work."""

import json
import signal

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier

import mdn_jax
from mdn_jax.config import DataConfig
from mdn_jax.data.simulating import draw_as_configured
from mdn_jax.data.sources import read_source
from tests.orphans import hung_processes, wait_until_gone
from tests.processes import python, start, wait_until
from trainkeel import UserError

TASK = "tests.mdn_jax.simulators:hanging"


def thetas(count, chunk, batched=False):
    harmless = mdn_jax.Task(lambda rng, n=1: rng.random((n, 1)), lambda rng, theta: theta, batched=batched)
    found = mdn_jax.draw_simulations(harmless, count, chunk=chunk).theta
    assert 0 < (found > 0.8).sum() < count
    return found


@pytest.mark.slow
def test_a_row_that_overruns_the_limit_fails_alone_and_leaves_no_process(tmp_path):
    keys = {"task": TASK, "task_kwargs": {"folder": str(tmp_path)}, "simulations": 6, "max_seconds": 2}
    mdn_jax.simulate(tmp_path / "sims", overrides={"data": keys})
    failures, theta = json.loads((tmp_path / "sims/failures.json").read_text())["failures"], thetas(6, 100)
    assert [failure["row"] for failure in failures] == np.flatnonzero(theta > 0.8).tolist()
    assert {failure["error"] for failure in failures} == {"it took longer than data.max_seconds=2"}
    assert read_source(str(tmp_path / "sims"), DataConfig()).x.ravel().tolist() == (2 * theta[theta <= 0.8]).tolist()
    wait_until_gone(hung_processes(tmp_path))


@pytest.mark.slow
def test_the_limit_holds_for_a_batched_task_that_is_drawn_for_training(tmp_path):
    kwargs = {"folder": str(tmp_path), "batched": True}
    data, theta = DataConfig(task=TASK, task_kwargs=kwargs, chunk=2, max_seconds=1), thetas(4, 2, batched=True)
    found = draw_as_configured(mdn_jax.get_task(TASK, **kwargs), 4, 0, data)
    assert found.x.ravel().tolist() == (2 * theta[theta <= 0.8]).tolist()


def test_a_limit_that_cannot_be_enforced_is_refused(tmp_path):
    task = mdn_jax.Task(lambda rng: rng.random(), lambda rng, theta: theta)
    with pytest.raises(UserError, match=r"data\.max_seconds, need a task of top-level functions"):
        mdn_jax.train(tmp_path / "run", task=task, overrides=["data.max_seconds=1"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_hung_simulator_ends_with_its_command(tmp_path, number):
    words = ["simulate", "--out", tmp_path / "sims", f"data.task={TASK}", f"data.task_kwargs.folder={tmp_path}"]
    with start(python("-m", "mdn_jax", *words)) as process:
        wait_until(lambda: hung_processes(tmp_path), process)
        process.send_signal(number)
    wait_until_gone(hung_processes(tmp_path))


def test_ctrl_c_ends_the_classifier_test_and_gives_no_score(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLPClassifier, "_backprop", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mdn_jax.diagnostics.c2st(*np.random.default_rng(0).normal(size=(2, 30, 1)))
