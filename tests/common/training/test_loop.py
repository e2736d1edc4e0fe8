import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest

from tests.common import toys
from tests.common.toys import train
from tests.processes import ENV, kill_during_saves, outcome, python, run, saved_step, start, wait_until
from trainkeel import Run, RunError, UserError, batch_at, fit, open_checkpoint, read_metrics


def toy(out, *overrides):
    return python("-m", "tests.common.toys", "train", "--out", out, *overrides)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_learns_and_leaves_the_documented_folder(tmp_path):
    results = train(tmp_path)
    assert results["status"] == "finished" and results["metrics"]["eval/error"] < 0.01
    assert json.loads((tmp_path / "results.json").read_text()) == results
    names = {"config.yaml", "metrics.jsonl", "tensorboard", "media", "results.json", "report.html", "checkpoints"}
    assert set(os.listdir(tmp_path)) == names | {".lock"}
    assert [row["step"] for row in read_metrics(tmp_path)] == sorted({*range(4, 41, 4), 10, 30})


def test_a_row_holds_the_mean_since_the_last(tmp_path):
    train(tmp_path / "each", "run.log_every=1")
    train(tmp_path / "four")
    each = [row["loss"] for row in read_metrics(tmp_path / "each")]
    assert read_metrics(tmp_path / "four")[1]["loss"] == pytest.approx(np.mean(each[4:8]))


def test_it_runs_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    free = train(None)
    assert not os.listdir()
    assert free["metrics"]["eval/error"] == train("run")["metrics"]["eval/error"]


@pytest.mark.parametrize("growing", [False, True])
@pytest.mark.slow
def test_kill_9_changes_nothing_and_torch_is_never_imported(tmp_path, growing):
    settings = f"growing={growing}", "run.steps=120", "run.save_every=3"
    train(tmp_path / "straight", *settings)
    kill_during_saves(toy(tmp_path / "killed", *settings, "pause=0.004"), tmp_path / "killed", kills=6)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")
    assert not list((tmp_path / "killed").rglob(".tmp-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_stops_and_a_second_writer_is_refused(tmp_path, number):
    out, settings = tmp_path / "stopped", ("run.steps=600", "run.eval_every=0", "run.save_every=0")
    with start(toy(out, *settings, "pause=0.05")) as process:
        wait_until(lambda: len(read_metrics(out)) > 0, process)
        with pytest.raises(UserError, match="in use by another run"):
            train(out, *settings)
        process.send_signal(number)
        assert process.wait() == 128 + number and b"Traceback" not in process.stderr.read()
    assert 4 <= saved_step(out) < 600
    train(out, *settings)
    train(tmp_path / "straight", *settings)
    assert outcome(out) == outcome(tmp_path / "straight")


def test_a_second_writer_in_the_same_process_is_refused(tmp_path):
    with Run(tmp_path, toys.configure("run.best_metric=null")), pytest.raises(UserError, match="in use"):
        train(tmp_path)


def test_a_time_budget_scores_saves_and_continues_exactly(tmp_path):
    results = train(tmp_path / "a", "run.max_minutes=0")
    assert (results["step"], results["status"], results["best"]["step"]) == (1, "out of time", 1)
    train(tmp_path / "a")
    train(tmp_path / "b")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_repeating_changes_nothing_and_more_steps_extend(tmp_path):
    first, before = train(tmp_path / "a", "run.steps=20"), outcome(tmp_path / "a")
    assert train(tmp_path / "a", "run.steps=20") == first and outcome(tmp_path / "a") == before
    train(tmp_path / "a")
    train(tmp_path / "b")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_a_trainer_can_say_that_it_is_done(tmp_path):
    results = train(tmp_path, "growing=true", enough=30)
    assert results["status"] == "finished" and results["step"] < 30 and "eval/error" in results["metrics"]
    assert train(tmp_path, "growing=true", enough=30) == results


def test_a_change_is_applied_and_reported(tmp_path, caplog):
    train(tmp_path, signal_at=7)
    weights = open_checkpoint(tmp_path, "last").read("model")["w"]
    train(tmp_path, "lr=0")
    assert "lr changes from 0.05 to 0.0" in caplog.text
    assert np.array_equal(open_checkpoint(tmp_path, "last").read("model")["w"], weights)


@pytest.mark.parametrize("override", ["run.seed=1", "width=4"])
def test_a_fixed_key_is_refused_and_nothing_is_touched(tmp_path, override):
    train(tmp_path, "run.steps=10")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{override.split('=')[0]} was"):
        train(tmp_path, override)
    assert contents(tmp_path) == before


def test_other_data_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Regression, "identity", {"data.source": "a"})
    train(tmp_path, "run.steps=10")
    monkeypatch.setattr(toys.Regression, "identity", {"data.source": "b"})
    with pytest.raises(UserError, match=r"data\.source.* is not what this run was trained on"):
        train(tmp_path)


def test_the_best_is_saved_between_the_regular_saves(tmp_path):
    class Worsening(toys.Regression):
        def evaluate(self, step):
            return {"eval/error": abs(step - 6)}

    config = toys.configure("run.eval_every=3", "run.save_every=10", "run.keep=1", "run.best_metric=error")
    assert fit(Worsening(config), config, tmp_path)["best"] == {"step": 6, "metric": "eval/error", "value": 0}
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step_00000006", "step_00000040"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(RunError, match=r"loss is inf at step 13"):
        train(tmp_path, "lr=1e14", "run.log_every=100", "run.eval_every=0")
    assert saved_step(tmp_path) == 10


def test_a_folder_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        train(tmp_path)
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run.stesp=3"], "did you mean run.steps?"),
        (["run.best_metric=eval/eror"], "did you mean eval/error?"),
        (["--conf", "x.yaml"], "unrecognized arguments"),
        (["--config", "nowhere.yaml"], "nowhere.yaml: No such file"),
    ],
)
def test_a_mistake_is_one_line_and_exit_2_before_anything_is_written(tmp_path, capsys, words, message):
    assert toys.main(["train", "--out", str(tmp_path / "run"), *words]) == 2
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and message in error and not os.listdir(tmp_path)


def test_overrides_stand_on_both_sides_and_the_saved_config_is_taken_back(tmp_path, capsys):
    assert toys.main(["train", "lr=0.01", "--out", str(tmp_path), "name=007"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 40
    assert toys.main(["train", f"--config={tmp_path / 'config.yaml'}", "--print-config"]) == 0
    printed = capsys.readouterr().out
    assert printed == (tmp_path / "config.yaml").read_text() and "name: '007'" in printed and "lr: 0.01" in printed


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    reader, terminal = pty.openpty()
    command, env = toy(tmp_path, "pause=0.01"), {**ENV, "TERM": "xterm", "COLUMNS": "200"}
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=terminal, check=True, timeout=60)
    shown = os.read(reader, 2**16).decode(errors="replace")
    assert "━" in shown and "steps/s" in shown and "left" in shown
    assert "━" not in run(toy(tmp_path / "piped")).stderr


@pytest.mark.parametrize("batch_size", [4, 7, 25])
def test_batches_are_a_row_of_shuffled_epochs(batch_size):
    indices, seeds = map(
        np.concatenate, zip(*(batch_at(step, batch_size, 10, 3) for step in range(1, 31)), strict=True)
    )
    epochs = indices.reshape(-1, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == len(epochs)
    assert len(np.unique(seeds)) == len(seeds)
    np.testing.assert_equal(batch_at(1, len(indices), 10, 3), (indices, seeds))


def test_a_signal_ends_a_long_preparation_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Regression, "prepare", lambda self, folder: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert saved_step(tmp_path) == 0


def test_long_unsaved_work_is_saved_before_an_evaluation_that_may_fail(tmp_path, monkeypatch):
    keys = "run.save_every=10", "run.keep=9"
    train(tmp_path / "straight", *keys)
    monkeypatch.setattr("trainkeel.training.loop.MAX_UNSAVED_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toys.Regression, "evaluate", lambda self, step: 1 / 0)
        train(tmp_path / "failed", *keys)
    assert saved_step(tmp_path / "failed") == 9
    train(tmp_path / "failed", *keys)
    assert outcome(tmp_path / "failed") == outcome(tmp_path / "straight")
    # Once an evaluation has been quick, there are no more such saves.
    assert sorted(int(name[5:]) for name in os.listdir(tmp_path / "failed" / "checkpoints")) == [9, 10, 20, 30, 40]


def test_a_trainer_adds_to_the_results_and_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Regression, "results", lambda self, folder: {"updates": self.model["updates"]})
    assert train(tmp_path)["updates"] == json.loads((tmp_path / "results.json").read_text())["updates"] == 40
