"""A stop saves the work, and a continued run goes on with the same thing."""

import dataclasses
import os
import signal
import subprocess

import numpy as np
import pytest

from tests.common import toys
from tests.processes import ENV, outcome, python, saved_step, wait_until
from trainkeel import RunError, UserError, fit, fixed, load_config, read_metrics
from trainkeel.torch import Batches


@pytest.mark.slow
def test_ctrl_c_saves_although_the_reader_of_the_output_has_gone(tmp_path):
    words = "train", "--out", tmp_path, "run.steps=9999", "run.save_every=0", "run.eval_every=0", "pause=0.02"
    command = python("-m", toys.__name__, *words)
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        wait_until(lambda: len(read_metrics(tmp_path)) > 0, process)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert saved_step(tmp_path) >= 4


class Sampling(toys.Regression):
    """Its evaluation draws from a global generator, and gets a signal at one step."""

    evaluation_stopped_at = None

    def evaluate(self, step):
        if step == self.evaluation_stopped_at:
            signal.raise_signal(signal.SIGTERM)
            raise AssertionError("the evaluation went on")
        return {**super().evaluate(step), "eval/draw": np.random.rand()}


@pytest.mark.parametrize("step", [10, 40])
@pytest.mark.parametrize("when", ["signal_at", "evaluation_stopped_at"])
def test_a_signal_ends_an_evaluation_and_the_next_start_makes_up_for_it(tmp_path, step, when):
    config = toys.configure("run.keep=1")
    straight = fit(Sampling(config), config, tmp_path / "straight")
    for attribute in (when, "evaluation_stopped_at"):  # The second stop comes while it makes up for the first.
        trainer = Sampling(config)
        setattr(trainer, attribute, step)
        results = fit(trainer, config, tmp_path / "stopped")
        assert (results["status"], results["step"], saved_step(tmp_path / "stopped")) == ("interrupted", step, step)
    results = fit(Sampling(config), config, tmp_path / "stopped")
    assert (results["status"], results["best"]) == ("finished", straight["best"])
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_an_evaluation_that_is_turned_off_after_a_stop_is_not_made_up_for(tmp_path):
    off = toys.configure("run.eval_every=0")
    for config, status in ((toys.configure(), "interrupted"), (off, "finished")):
        trainer = Sampling(config)
        trainer.evaluation_stopped_at = 10
        assert fit(trainer, config, tmp_path)["status"] == status
    (row,) = (row for row in read_metrics(tmp_path) if row["step"] == 10)
    assert "time/steps_per_second" in row and "eval/draw" not in row


class Fatal:
    """A dataset that kills the worker which loads it, once, as the system does when memory runs out."""

    def __init__(self, fuse):
        self.fuse = fuse

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if self.fuse.exists():
            self.fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return float(index)


class Loading(toys.Regression):
    def __init__(self, config, fuse, step=None, evaluation=None):
        super().__init__(config)
        self.batches, self.fatal_step, self.fatal_evaluation = Batches(Fatal(fuse), 2, workers=1), step, evaluation

    def step(self, step):
        if step == self.fatal_step:
            self.batches.close()
            self.batches.dataset.fuse.touch()
        return {**super().step(step), "batch": self.batches.at(step).sum()}

    def evaluate(self, step):
        if step == self.fatal_evaluation:
            self.batches.close()
            self.batches.dataset.fuse.touch()
            list(self.batches.in_order())
        return super().evaluate(step)

    def close(self):
        self.batches.close()


@pytest.mark.parametrize(("where", "step"), [("step", 7), ("evaluation", 10)])
@pytest.mark.slow
def test_a_killed_loader_worker_costs_no_step(tmp_path, monkeypatch, where, step):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    config, fuse = toys.configure("run.steps=12", "run.save_every=0"), tmp_path / "fuse"
    with pytest.raises(RunError, match=r"^a worker that loads data was killed by SIGKILL.*continues the run$"):
        fit(Loading(config, fuse, **{where: step}), config, tmp_path / "hit")
    assert saved_step(tmp_path / "hit") == step
    for name in ("hit", "straight"):
        fit(Loading(config, fuse), config, tmp_path / name)
    assert outcome(tmp_path / "hit") == outcome(tmp_path / "straight")


@dataclasses.dataclass(frozen=True)
class Larger(toys.Config):
    batch_size: int = 16
    world: dict = dataclasses.field(default_factory=dict, metadata={"fixed": True})
    options: dict = dataclasses.field(default_factory=dict)
    depth: int = fixed(1)


def train(out, *overrides):
    config = load_config(Larger, overrides=overrides)
    return fit(toys.Regression(config), config, out)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("world={}", "world.g=2", r"world\.g was \(not set\) in this run and cannot become 2"),
        ("world.a=1", "world={a: 1, b: {c: null}}", r"world\.b\.c was \(not set\)"),
        ("world.g=2", "world={}", r"world\.g was 2 in this run and cannot become \(not set\)"),
    ],
)
def test_a_key_that_comes_or_goes_in_a_fixed_mapping_is_refused(tmp_path, before, after, message):
    train(tmp_path, "run.steps=2", before)
    with pytest.raises(UserError, match=message):
        train(tmp_path, after)


def test_other_changes_are_reported_with_their_effect(tmp_path, caplog):
    train(tmp_path, "run.steps=2")
    train(tmp_path, "run.steps=4", "options.a=1", "batch_size=8")
    assert "options.a changes from (not set) to 1" in caplog.text
    assert "batch_size changes from 16 to 8: in data that is read in epochs the position moves" in caplog.text


def test_keys_of_a_later_version_are_no_change(tmp_path):
    toys.train(tmp_path, "run.steps=2")
    assert train(tmp_path, "run.steps=4", "world.g=2")["step"] == 4
