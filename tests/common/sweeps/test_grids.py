"""Grids and seeds, failed trials, and what a repeated command may change."""

import csv
import json
import math
import shutil

import pytest

import trainkeel.report
from tests.common.sweeps.toy import NAME, score
from trainkeel import UserError, open_checkpoint, sweep
from trainkeel.report.page import write_report
from trainkeel.sweeps.devices import worker_environments
from trainkeel.sweeps.folder import SweepFolder
from trainkeel.sweeps.space import Range, read_space
from trainkeel.sweeps.training_command import TrainingCommand, as_arguments

GRID = ["sweep", NAME, "train", "--vary", "lr=0.009,0.011", "--seeds", "2", "run.seed=4", "width=8"]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("grid") / "a sweep"
    options = {"config": {"width": 8}, "overrides": {"run": {"seed": 4}}, "gpus": [1, 0]}
    return out, sweep(NAME, out, vary={"lr": [0.009, 0.011]}, seeds=2, **options)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_the_winner_has_the_best_mean_over_seeds(finished):
    out, results = finished
    points = [(lr, seed) for seed in (4, 5) for lr in (0.009, 0.011)]
    assert [trial["value"] for trial in results["trials"]] == [score(lr, 8, seed) for lr, seed in points]
    configs = [open_checkpoint(out / trial["run"]).about["config"] for trial in results["trials"]]
    assert [(config["lr"], config["run"]["seed"]) for config in configs] == points
    assert results["status"] == "finished"
    assert results["best"] == {
        "settings": {"lr": 0.011},
        "metric": "eval/score",
        "value": pytest.approx(score(0.011, 8) + 0.011 / 2),
        "standard_error": pytest.approx(0.011 / 2),
        "runs": ["trial-001", "trial-003"],
    }


def test_each_worker_has_a_gpu_of_its_own(finished, monkeypatch):
    first_lines = [(finished[0] / "logs" / f"trial-00{n}.log").read_text().splitlines()[0] for n in (0, 1)]
    assert list(map(json.loads, first_lines)) == [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": "1"} for gpu in "10"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in worker_environments(3, 1, [1, 0])] == ["7", "5", "7"]
    with pytest.raises(UserError, match="leaves only 2"):
        worker_environments(None, 1, [2])


def test_the_same_sweep_in_other_words_runs_nothing(finished, copy, command, monkeypatch):
    monkeypatch.setattr(trainkeel.report, "write_report", write_report)
    for name in ("trial-000", "trial-001", "trial-002"):
        shutil.rmtree(copy / name)
    before = files(copy / "logs")
    assert command(*GRID[:4], "lr=11e-3, 9e-3", *GRID[5:], "run.keep=5", "--out", copy) == finished[1]
    assert files(copy / "logs") == before
    assert "Best: lr=0.011" in (copy / "report.html").read_text()


def test_a_new_value_adds_trials_which_run_max_minutes_may_pause(finished, copy, command):
    larger = [*GRID[:4], "lr=0.01,0.009,0.011", *GRID[5:], "--out", copy]
    paused = command(*larger, "run.max_minutes=0")
    assert (paused["status"], paused["best"]) == ("unfinished", finished[1]["best"])
    results = command(*larger)
    assert results["trials"][:4] == finished[1]["trials"]
    assert (results["best"]["settings"], results["best"]["runs"]) == ({"lr": 0.01}, ["trial-004", "trial-005"])


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ([*GRID, "run.steps=24"], "run.steps was 12 in this sweep and cannot become 24"),
        ([*GRID, "--seeds", "1"], "--seeds was 2"),
        ([*GRID[:4], "lr=0.011", *GRID[5:]], "--vary lr was 0.009,0.011"),
        ([*GRID, "--vary", "heads=1,2"], "the set of varied keys was lr"),
    ],
)
def test_another_definition_is_refused_by_name(copy, refused, words, line):
    before = files(copy)
    assert line in refused(*words, "--out", copy)
    assert files(copy) == before


def test_failed_trials_are_listed_and_can_be_retried(tmp_path, command, monkeypatch):
    monkeypatch.setenv("TOY_BROKEN", "007")
    words = ["sweep", NAME, "train", "--out", tmp_path, "run.best_metric=eval/cost"]
    names = ["007", "=1,../x"]
    results = command(*words, "--vary", 'name=007,"=1,../x"')
    assert [(trial["status"], trial["error"]) for trial in results["trials"]] == [
        ("failed", "ZeroDivisionError: a bug"),
        ("finished", None),
    ]
    assert results["best"]["value"] == -score(0.1) and results["best"]["settings"] == {"name": names[1]}
    with (tmp_path / "trials.csv").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["007", "'=1,../x"]
    monkeypatch.delenv("TOY_BROKEN")
    results = sweep(NAME, tmp_path, vary={"name": names}, overrides=words[-1:], retry_failed=True)
    assert results["best"]["runs"] == ["trial-000"]  # A tie goes to the earlier trial.
    assert open_checkpoint(tmp_path / "trial-000").about["config"]["name"] == "007"


def test_a_sweep_that_never_trained_may_be_corrected(tmp_path, main, capsys, command):
    words = ["sweep", NAME, "train", "--out", str(tmp_path)]
    assert main([*words, "--vary", "width=4", "name=missing"]) == 1
    assert json.loads(capsys.readouterr().out)["trials"][0]["error"] == "the data is missing"
    results = command(*words, "--vary", "width=6", "--vary", "heads=3")
    assert results["best"]["value"] == score(0.1, 6)


def test_a_sweep_that_was_stopped_at_its_first_failures_may_be_corrected(tmp_path, refused, command):
    sweep(NAME, tmp_path, vary=["width=4,5"], overrides=["name=missing"])
    (tmp_path / "outcomes" / "trial-001.json").unlink()
    corrected = ["sweep", NAME, "train", "--out", tmp_path, "--vary", "width=6", "run.best_metric=null"]
    with SweepFolder(tmp_path).try_lock(1, "claim"):  # Another command is running this trial.
        assert "--vary width was 4,5" in refused(*corrected)
    assert [trial["status"] for trial in command(*corrected)["trials"]] == ["finished"]


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("", "nothing to sweep"),
        ("--vary lr", "expected KEY=A,B"),
        ("--vary lr=1,,2", "a value is empty"),
        ("--vary lr=1..2", "needs --search"),
        ("--vary lr=2..1 --search 3", "from a lower to a higher"),
        ("--vary lr=0..1:log --search 3", "must start above 0"),
        ("--vary lr=1,2 --vary lr=3", "twice"),
        ("--vary lr=1,2 lr=3", "both varied and set"),
        ("--vary run.seed=1,2", "--seeds"),
        ("--seeds 0", "--seeds must be"),
        ("--seeds 2 --parallel 2", "--parallel has no effect"),
        ("--seeds 2 --gpus a", "expected numbers"),
        ("--seeds 2 --search 2 --vary lr=1,2", "--seeds cannot be used"),
        ("--seeds 20000", "past the limit"),
        ("--vary lrr=1,2", "unknown key lrr; did you mean lr?"),
        ("--vary lr=0.1,fast", "lr: expected a number"),
        ("--vary lr=0.1,1e-1", "the same value twice"),
        ("--vary lr=1,2 --search 2 run.best_metric=null", "needs a metric"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, refused, words, line):
    assert line in refused("sweep", NAME, "train", "--out", tmp_path / "out", *words.split())
    assert not (tmp_path / "out").exists()


def test_a_value_need_only_fit_some_of_the_others():
    toy = TrainingCommand(NAME, "train", None, [], [], None, False)
    probe, config = toy.resolve({"heads": ["3", "2"], "width": ["4", "6"]}, None)
    assert probe == {"heads": "3", "width": "6"} and config["width"] == 6


def test_an_unknown_package_is_named(tmp_path, refused):
    assert "No module named no_such" in refused("sweep", "no-such", "train", "--seeds", 2, "--out", tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("trials.csv", "mine", "is not a sweep's folder"),
        ("sweep.json", "{}", "was not written by trainkeel"),
        ("sweep.json", '{"format": "trainkeel-sweep", "version": 2}', "upgrade"),
        ("sweep.json", '{"format": "trainkeel-sweep", "version": 1}', "is damaged"),
    ],
)
def test_other_files_are_left_alone(tmp_path, refused, name, text, line):
    (tmp_path / name).write_text(text)
    assert line in refused(*GRID, "--out", tmp_path)
    assert files(tmp_path) == {tmp_path / name: text.encode()}


def test_an_infinity_from_python_does_not_become_null():
    assert as_arguments({"support": (0, math.inf), "low": -math.inf}) == ['support=[0, "inf"]', "low=-inf"]


def test_values_are_split_outside_brackets_and_quotes():
    space = read_space(["shape=[1,2],[3]", "name='a,b',it's,../up", "lr=1e-4..0.1:log"])
    assert space == {"shape": ["[1,2]", "[3]"], "name": ["a,b", "it's", "../up"], "lr": Range(1e-4, 0.1, True)}
