import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.common import toys
from tests.processes import outcome
from trainkeel import Trainer, UserError, fit, write_report
from trainkeel.logs import phase
from trainkeel.torch import Batches


class Network(Trainer):
    metric_modes = toys.Regression.metric_modes

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.state, self.batches = {"model": self.model}, Batches(torch.randn(20, 3), 4)

    def step(self, step):
        loss = self.model(self.batches.at(step)).square().mean()
        self.model.zero_grad()
        loss.backward()
        for weight in self.model.parameters():
            weight.data -= 0.1 * weight.grad
        return {"loss": loss}


def profile(run, number=1):
    folder = run / "profile" / str(number)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return json.loads((folder / "summary.json").read_text()), Counter(event.get("name") for event in events)


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("trainkeel.training.loop.write_report", lambda folders: None)


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def test_it_traces_torch_s_operators_and_changes_no_result(tmp_path):
    for count in (0, 3):
        fit(Network(), toys.configure("run.steps=12", f"run.profile={count}"), tmp_path / str(count))
    assert outcome(tmp_path / "3") == outcome(tmp_path / "0") and not (tmp_path / "0" / "profile").exists()
    summary, events = profile(tmp_path / "3")
    assert events["step"] == events["data wait"] == events["aten::addmm"] == 3
    assert summary["operators"] and not {"step", "data wait"} & {row["operator"] for row in summary["operators"]}
    page = write_report(tmp_path / "3").read_text()
    assert "Steps 6 to 8 took" in page and "data wait" in page


def test_each_phase_gets_its_own_time(tmp_path, no_torch, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("logs.phases", "training.profiler"):
        monkeypatch.setattr(f"trainkeel.{module}.time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Timed(toys.Regression):
        def step(self, step):
            with phase("data wait"):
                clock.now += 3
            clock.now += 1
            return super().step(step)

        def evaluate(self, step):
            with phase("data wait"):
                clock.now += 10
            return super().evaluate(step)

    config = toys.configure("run.profile=10")
    fit(Timed(config), config, tmp_path)
    summary, events = profile(tmp_path)
    shares = {row["phase"]: row["percent"] for row in summary["phases"] if row["percent"]}
    assert shares == {"data wait": 60, "step": 20, "evaluation": 20} and summary["ms_per_step"] == 5000
    assert (events["step"], events["evaluation"], events["checkpoint"]) == (10, 1, 2)


def test_every_start_adds_a_profile_of_the_steps_that_it_has(tmp_path, no_torch):
    toys.train(tmp_path, "run.profile=10", signal_at=7)
    toys.train(tmp_path, "run.profile=10", "run.steps=9")
    summaries = [profile(tmp_path, number)[0] for number in (1, 2)]
    assert [(each["first_step"], each["last_step"]) for each in summaries] == [(6, 7), (8, 9)]
    assert {row["phase"] for row in summaries[1]["phases"]} == {"step with its data", "device wait", "other"}


def test_a_failed_step_leaves_no_profiler_running(tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Regression, "step", lambda self, step: {"loss": 1 / (7 - step)})
    with pytest.raises(ZeroDivisionError):
        toys.train(tmp_path, "run.profile=10")
    assert not torch.autograd._profiler_enabled() and not (tmp_path / "profile").exists()


def test_without_a_folder_it_only_logs(tmp_path, no_torch, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    toys.train(None, "run.profile=2")
    assert "Steps 6 to 7 took" in caplog.text and not os.listdir()


def test_a_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "profile").write_text("mine")
    with pytest.raises(UserError, match="profile is a file"):
        toys.train(tmp_path, "run.profile=2")
    assert os.listdir(tmp_path) == ["profile"]
