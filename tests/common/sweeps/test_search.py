"""A search, undisturbed and killed."""

import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.common.sweeps.toy import NAME, score
from tests.orphans import wait_until_gone
from tests.processes import ENV, python, wait_until
from trainkeel import sweep
from trainkeel.sweeps.outcomes import Outcome
from trainkeel.sweeps.plan import Plan, Search
from trainkeel.sweeps.search import suggest
from trainkeel.sweeps.space import Range, landmarks, read_space

OPTIONS = {"vary": ["lr=1e-4..1:log", "width=2..9"], "search": 7, "parallel": 2}
WORDS = ["sweep", NAME, "train", "--vary=lr=1e-4..1:log", "--vary=width=2..9", "--search=7", "--parallel=2"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("search")
    return out, sweep(NAME, out, **OPTIONS)


def start(out, **environment):
    program = "import sys, trainkeel.report, trainkeel.__main__ as m\n"
    program += "trainkeel.report.write_report = lambda *runs, **options: None; sys.exit(m.main())"
    command = python("-c", program, *WORDS, "--out", out, "--workers=2")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=ENV | environment, start_new_session=True, **pipes)


def test_trials_below_the_best_quarter_of_earlier_ones_are_pruned(undisturbed):
    trials = undisturbed[1]["trials"]

    def at(trial, step):
        return score(trial["settings"]["lr"], trial["settings"]["width"], step=step)

    for number, trial in enumerate(trials):
        known = [at(each, 3) for each in trials[: max(number - 1, 0)] if each["status"] == "finished"]
        loses = len(known) >= 2 and at(trial, 3) < statistics.quantiles(known, method="inclusive")[-1]
        assert (trial["status"], trial["step"]) == (("pruned", 3) if loses else ("finished", 12))
        assert trial["value"] == at(trial, trial["step"])
    assert {trial["status"] for trial in trials} == {"pruned", "finished"}
    assert undisturbed[1]["best"]["runs"] == [max(trials, key=lambda trial: at(trial, 12))["run"]]


@pytest.mark.slow
def test_kills_and_workers_change_neither_the_trials_nor_the_winner(undisturbed, tmp_path):
    out, gate = tmp_path / "sweep", tmp_path / "gate"

    def waiting():
        return [int(path.name[5:]) for path in tmp_path.glob("gate-*")]

    for kill, ended in (("alone", 0), ("children first", 1), ("terminated", 2)):
        for path in tmp_path.glob("gate-*"):
            path.unlink()
        with start(out, TOY_GATE=str(gate), TOY_PAUSE="0.02") as process:
            try:
                wait_until(lambda: len(list(out.glob("outcomes/trial-*"))) >= ended, process)  # noqa: B023
                gate.touch()
                wait_until(waiting, process)
                trials = waiting()
                if kill == "children first":
                    for pid in trials:
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                    wait_until_gone(trials)
                if kill == "terminated":
                    process.terminate()
                    gate.unlink()
                    assert json.loads(process.communicate()[0])["status"] == "interrupted"
                    assert process.returncode == 128 + signal.SIGTERM
            finally:
                process.kill()
        wait_until_gone(trials)  # The gate is still shut, so a trial that had outlived its sweep would wait for ever.
        gate.unlink(missing_ok=True)

    # Two commands share what is left, as the tasks of an array do.
    with start(out, TOY_PAUSE="0.05") as other:
        wait_until(lambda: b"trial-" in other.stderr.readline(), other)
        results = [sweep(NAME, out, workers=2, **OPTIONS), json.loads(other.communicate()[0])]
    assert undisturbed[1] in results
    assert (out / "trials.csv").read_bytes() == (undisturbed[0] / "trials.csv").read_bytes()
    assert not any("in use" in path.read_text() for path in out.glob("logs/*"))


def test_a_search_that_is_extended_equals_a_longer_one(undisturbed, tmp_path, refused):
    out = shutil.copytree(undisturbed[0], tmp_path / "sweep", ignore=shutil.ignore_patterns("trial-006*"))
    plan = json.loads((out / "sweep.json").read_text())
    plan["search"]["trials"], plan["trials"] = 6, plan["trials"][:6]
    (out / "sweep.json").write_text(json.dumps(plan))
    assert "--search-seed was 0" in refused(*WORDS, "--out", out, "--search-seed=1")
    assert sweep(NAME, out, **OPTIONS) == undisturbed[1]


def suggestions(space, config, outcome, count):
    plan = Plan(NAME, "train", None, 1, space, 1, Search(count, 0, 1, 0), dict.fromkeys(space, "1"), config)
    while len(plan.trials) < plan.size:
        plan.trials.append(suggest(plan, list(map(outcome, plan.trials))))
    return plan.trials


def test_the_search_learns_where_trials_do_well_and_where_they_fail():
    def outcome(settings):
        lr = float(settings["lr"])
        return Outcome("failed", 0) if lr > 1 else Outcome("finished", 1, "score", "max", [(1, score(lr))])

    trials = suggestions({"lr": Range(1e-6, 1e6, True)}, {"lr": 1.0}, outcome, 40)
    exponents = [math.log10(float(trial["lr"])) for trial in trials[15:]]
    assert statistics.median(abs(exponent + 2) for exponent in exponents) < 2  # It is 3 for random draws.
    assert statistics.mean(exponent > 0 for exponent in exponents) < 0.3  # Half of all random draws fail.


def test_a_small_space_is_tried_once_and_no_more():
    space = {"width": Range(1, 4, False), "name": ["a", "b"]}
    trials = suggestions(space, {"width": 1, "name": "a"}, lambda _: Outcome("finished", 1, curve=[(1, 0.0)]), 20)
    assert sorted(trial["width"] + trial["name"] for trial in trials) == [w + name for w in "1234" for name in "ab"]


@pytest.mark.parametrize(("span", "size"), [("0..0.5", 4), ("0.0..1.0", 4), ("0..1", 2)])
def test_a_key_without_a_type_takes_that_of_its_range(span, size):
    space = read_space({"kwargs.noise": span})
    low = landmarks(space["kwargs.noise"])[0]
    config = {"kwargs.noise": json.loads(low)}  # This is how a config reads a value in a free mapping.
    assert Plan(NAME, "train", None, 1, space, 1, Search(4, 0, 1, 0), {"kwargs.noise": low}, config).size == size


def test_without_optuna_a_search_says_how_to_install_it(tmp_path, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "optuna is not installed; for the extra search" in refused(*WORDS, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
