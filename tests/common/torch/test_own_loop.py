import os
import runpy
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests.processes import ROOT, kill_during_saves, outcome, python, read_metrics, saved_step, start, wait_until
from trainkeel import Checkpoints, Run, RunConfig, UserError, open_checkpoint

EXAMPLE = ROOT / "examples" / "own_loop.py"


own_loop = runpy.run_path(EXAMPLE)["main"]


@pytest.mark.slow
def test_the_example_learns_and_resumes_exactly_after_kills_with_workers(tmp_path):
    own_loop(tmp_path / "straight")
    kill_during_saves(python(EXAMPLE, tmp_path / "killed", "workers=2"), tmp_path / "killed", kills=2)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")
    assert np.mean([row["loss"] for row in read_metrics(tmp_path / "straight")[-20:]]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_still_saves(tmp_path, number):
    with start(python(EXAMPLE, tmp_path, "workers=2", "run.steps=1e6", "run.save_every=1e6")) as process:
        wait_until(lambda: len(read_metrics(tmp_path)) > 3, process)
        os.killpg(process.pid, number)
        assert process.wait(60) == 0 and b"Traceback" not in process.stderr.read()
    assert saved_step(tmp_path) == read_metrics(tmp_path)[-1]["step"]


def test_a_new_rate_reaches_the_optimizer_on_resume(tmp_path, caplog):
    own_loop(tmp_path, "run.steps=20")
    before = open_checkpoint(tmp_path).read("model")
    own_loop(tmp_path, "run.steps=40", "lr=0")
    torch.testing.assert_close(open_checkpoint(tmp_path).read("model"), before, rtol=0, atol=0)
    assert "lr changes from 0.01 to 0.0" in caplog.text


def test_a_schedulers_rate_is_kept_and_a_new_one_is_refused(tmp_path):
    @dataclass
    class Config:
        run: RunConfig = RunConfig()

    def go(lr):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr)
        state = {"optimizer": optimizer, "schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, np.float64(0.5))}
        with Run(tmp_path, Config()) as run:
            step = run.restore(state) + 1
            optimizer.step()
            state["schedule"].step()
            run.save(step, state)
        return optimizer.param_groups[0]["lr"]

    assert [go(1.0), go(1.0)] == [0.5, 0.25]
    with pytest.raises(UserError, match=r"optimizer\.lr cannot change"):
        go(2.0)


def test_a_fused_optimizer_resumes_exactly_with_channels_last_weights(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Conv2d(4, 2, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01, fused=True)}

    def update(state, seed):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(seed))).square().sum().backward()
        state["optimizer"].step()
        return state["model"].weight

    update(straight := build(), 1)
    Checkpoints(tmp_path).save(1, straight)
    Checkpoints(tmp_path).restore(resumed := build())
    assert torch.equal(update(resumed, 2), update(straight, 2))
