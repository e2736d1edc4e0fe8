import os
import signal

import pytest

from tests.common import toys
from tests.processes import outcome, saved_step
from trainkeel import UserError, fit, open_checkpoint

# The error at steps 10, 20, ... The best is at 40, after one setback, and 50 only ties with it.
ERRORS = [5, 4, 6, 3, 3, 7, 8, 2, 9, 9]


class Scripted(toys.Regression):
    def __init__(self, config, signal_at=None, crash_at=None, signal_in_evaluation=None):
        super().__init__(config, signal_at)
        self.crash_at, self.signal_in_evaluation = crash_at, signal_in_evaluation

    def step(self, step):
        if step == self.crash_at:
            raise ZeroDivisionError
        return super().step(step)

    def evaluate(self, step):
        if step == self.signal_in_evaluation:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"eval/error": 0 if step % 10 else ERRORS[step // 10 - 1], "eval/rising": step}


def train(out, *overrides, **options):
    config = toys.configure("run.steps=100", "run.save_every=15", "run.patience=3", *overrides)
    return fit(Scripted(config, **options), config, out)


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)


@pytest.mark.parametrize(("patience", "end"), [(1, 30), (2, 60), (3, 70), (4, 100), (0, 100)])
def test_it_ends_after_so_many_evaluations_without_a_better_one(patience, end):
    results = train(None, f"run.patience={patience}")
    assert (results["step"], results["status"], "stopped_early" in results) == (end, "finished", end < 100)


def test_higher_can_be_better():
    assert train(None, "run.best_mode=max", "run.patience=2")["step"] == 50


def test_an_ended_run_stays_ended_until_it_gets_more_patience(tmp_path):
    first = train(tmp_path / "a", "run.patience=2")
    assert first["best"]["value"] == 3 and saved_step(tmp_path / "a") == 60
    assert train(tmp_path / "a", "run.patience=2") == first
    train(tmp_path / "a")
    train(tmp_path / "straight")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "straight")


def test_stops_and_crashes_do_not_move_the_end(tmp_path):
    train(tmp_path / "straight")
    out = tmp_path / "disturbed"
    assert train(out, signal_at=5)["status"] == "interrupted"
    assert train(out, signal_in_evaluation=50)["status"] == "interrupted"
    assert train(out, "run.max_minutes=0")["metrics"]["eval/error"] == 0  # This evaluation is off the schedule.
    with pytest.raises(ZeroDivisionError):
        train(out, crash_at=68)
    assert train(out, signal_in_evaluation=70)["status"] == "interrupted"
    assert train(out)["stopped_early"]
    assert outcome(out) == outcome(tmp_path / "straight")


def test_a_run_that_kept_no_count_is_counted_from_its_log(tmp_path):
    train(tmp_path, "run.patience=0", "run.steps=55")
    assert "patience" not in open_checkpoint(tmp_path, "last").about
    assert train(tmp_path)["step"] == 70


def test_another_metric_has_its_own_count(tmp_path):
    train(tmp_path, "run.steps=20")
    assert train(tmp_path, "run.best_metric=eval/rising", "run.best_mode=min")["step"] == 40


@pytest.mark.parametrize("key", ["run.best_metric=null", "run.eval_every=0"])
def test_patience_that_could_never_end_is_refused(tmp_path, key):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        train(tmp_path / "run", key)
    assert not (tmp_path / "run").exists()
