import copy
import os
import random
import runpy
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests.processes import ROOT, kill_during_saves, outcome, python, read_metrics, run, saved_step, start, wait_until
from trainkeel import Checkpoints, Ranks, Run, RunConfig, UserError, open_checkpoint
from trainkeel.torch import EMA, Batches, Muon, Runtime, gradient_norms
from trainkeel.vision import DataConfig, open_images

EXAMPLE = ROOT / "examples" / "own_loop.py"
own_loop = runpy.run_path(EXAMPLE)["main"]


class Noisy:
    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded += 1
        return index, torch.rand(()) + np.random.rand() + random.random()


def test_the_example_learns_and_resumes_exactly_after_kills_with_workers(tmp_path):
    own_loop(tmp_path / "straight")
    kill_during_saves(python(EXAMPLE, tmp_path / "killed", "workers=2"), tmp_path / "killed", kills=2)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")
    assert np.mean([row["loss"] for row in read_metrics(tmp_path / "straight")[-20:]]) < 0.05


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_still_saves(tmp_path, number):
    with start(python(EXAMPLE, tmp_path, "workers=2", "run.steps=1e6", "run.save_every=1e6")) as process:
        wait_until(lambda: len(read_metrics(tmp_path)) > 3, process)
        os.killpg(process.pid, number)
        assert process.wait(60) == 0 and b"Traceback" not in process.stderr.read()
    assert saved_step(tmp_path) == read_metrics(tmp_path)[-1]["step"]


@pytest.mark.parametrize("first", [4, 6])  # Inside the second epoch, and at the start of the third.
@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_has_the_same_batch_and_augmentation_however_it_is_reached(first, workers):
    straight, dataset = Batches(Noisy(), 4, seed=1), Noisy()
    expected = [straight.at(step) for step in range(1, 9)][first - 1 :]
    resumed, before = Batches(dataset, 4, seed=1, workers=workers), torch.get_rng_state()
    torch.testing.assert_close([resumed.at(step) for step in range(first, 9)], expected, rtol=0, atol=0)
    resumed.close()
    assert torch.equal(torch.get_rng_state(), before)
    assert dataset.loaded == (0 if workers else 4 * len(expected))  # Skipped batches are not replayed.


def test_a_users_random_images_follow_the_seeds():
    class Pictures:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.random.randint(0, 255, (8, 8, 3), np.uint8)

    batches = Batches(open_images(Pictures(), DataConfig()), 4)
    first, second, again = (batches.at(step)["images"] for step in (1, 2, 1))
    assert torch.equal(first, again) and not torch.equal(first.sum(), second.sum())


def test_ranks_split_a_batch_and_count_each_example_once():
    ranks = [type("Rank", (Ranks,), {"rank": rank, "size": 3})() for rank in range(3)]
    shares = [Batches(Noisy(), 6, ranks=rank) for rank in ranks]
    assert torch.equal(torch.cat([share.at(2)[1] for share in shares]), Batches(Noisy(), 6).at(2)[1])
    assert sorted(int(index) for share in shares for batch in share.in_order() for index in batch[0]) == list(range(10))
    with pytest.raises(UserError, match="batch_size=32 does not divide over 3 processes; use 30 or 33"):
        ranks[0].share(32)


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


def test_the_average_halves_in_a_half_life_and_has_no_counter_to_lose():
    model = nn.BatchNorm1d(1)
    ema = EMA(model, half_life=4)
    model.weight.data.fill_(3)
    model.running_mean.fill_(7)
    for count in range(101, 105):
        ema.update(count)
    assert ema.average.weight.item() == pytest.approx(2) and ema.average.running_mean.item() == 7
    ema.update(1)
    assert ema.average.weight.item() == pytest.approx(3, abs=1e-2)


def test_muon_follows_torchs():
    torch.manual_seed(0)
    ours = nn.ParameterList(torch.zeros(shape) for shape in [(8, 16), (8, 16), (24, 8)])
    theirs = copy.deepcopy(ours)
    optimizers = Muon(ours, 0.1, 0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * b.norm()  # torch's iterates in bfloat16.


def test_gradient_norms():
    model = nn.Linear(2, 1)
    model.weight.grad = torch.tensor([[3.0, 4.0]])
    assert gradient_norms(model) == {"weight": 5}


def test_auto_is_resolved_and_a_missing_device_is_named():
    assert Runtime(RunConfig(device="cpu")).config == RunConfig(device="cpu", precision="fp32")
    for name in ("gpu", "cuda:99"):
        with pytest.raises(UserError, match=f"run.device={name}"):
            Runtime(RunConfig(device=name))


def test_an_error_ends_a_process_whose_workers_are_still_loading():
    script = """
import torch
from trainkeel.torch import Batches
batches = Batches(torch.zeros(99, 2), 2, workers=1)
stream = batches.in_order()
next(stream), batches.at(1), 1 / 0
"""
    assert run(python("-c", script), status=1).stderr.endswith("ZeroDivisionError: division by zero\n")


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
