"""The loop on real gloo processes. As a script, this is what each rank runs."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.common import toys
from tests.processes import outcome, python, run, saved_step
from trainkeel import Trainer, UserError, fit, open_checkpoint, seed_globals
from trainkeel.torch import Batches, Runtime, Updater, average_gradients


class Adversarial(Trainer):
    """Two networks and two optimizers, of which a step moves one."""

    def __init__(self, runtime, trouble=None):
        seed_globals(0)
        self.ranks, self.trouble = runtime, trouble
        self.networks = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        self.optimizers = [torch.optim.Adam(network.parameters(), 0.01) for network in self.networks]
        self.batches = Batches(torch.randn(30, 2), 12, ranks=runtime)
        self.state = {f"part{number}": part for number, part in enumerate([*self.networks, *self.optimizers])}

    def step(self, step):
        if self.trouble and step == 7 and self.ranks.rank == 1:
            self.trouble()
        x, turn = self.batches.at(step), step % 2
        loss = (self.networks[1](self.networks[0](x)) - turn).square().mean()
        self.optimizers[turn].zero_grad()
        loss.backward()
        average_gradients(self.networks[turn].parameters())
        self.optimizers[turn].step()
        return {"loss": loss}


class Endless(Adversarial):
    """Its evaluation goes on until the signal that one rank gets has reached all."""

    def evaluate(self, step):
        if self.ranks.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        for _ in range(100):
            self.ranks.on_all(list)
        raise AssertionError("the evaluation was not ended")


def train(out, *overrides, trouble=None):
    config = toys.configure("run.steps=20", "run.best_metric=null", *overrides)
    return fit(Adversarial(Runtime(config.run), trouble), config, out)


def branches(rank):
    """Each rank uses a layer of its own, and none uses the fourth."""
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 1, bias=False) for _ in range(4))
    updater = Updater("model", layers)
    updater.backward(layers[rank](torch.full((2,), 3.0 * (rank + 1))).sum())
    norm = updater.gather_gradients()
    return [norm.item() ** 2, *(None if x.weight.grad is None else x.weight.grad[0, 0].item() for x in layers)]


def on_each_rank(folder, crash=False):
    if crash:
        train(folder / "crashed", trouble=lambda: 1 / 0)
    (folder / f"branches{Runtime().rank}.json").write_text(json.dumps(branches(Runtime().rank)))
    train(folder / "straight")
    stopped = train(folder / "stopped", trouble=lambda: os.kill(os.getpid(), signal.SIGTERM))
    train(folder / "stopped")
    config = toys.configure("run.steps=20", "run.best_metric=null")
    assert fit(Endless(Runtime(config.run)), config, folder / "evaluating")["step"] == 10
    train(folder / "evaluating")
    late = train(folder / "late", f"run.max_minutes={0 if Runtime().rank == 2 else 100}")
    with pytest.raises(UserError, match=r"run\.seed"):
        train(folder / "late", "run.seed=5")
    (folder / f"rank{Runtime().rank}.json").write_text(json.dumps([stopped["step"], late["step"]]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(python("-m", __name__, folder, ranks=3))
    return folder


@pytest.mark.slow
def test_ranks_agree_on_a_signal_or_a_deadline_that_one_of_them_sees(folder):
    assert [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(3)] == [[7, 1]] * 3


@pytest.mark.slow
def test_ranks_that_use_different_layers_get_the_same_gradients(folder):
    for rank in range(3):
        assert json.loads((folder / f"branches{rank}.json").read_text()) == pytest.approx([28, 1, 2, 3, None])


@pytest.mark.slow
def test_three_ranks_resume_exactly(folder):
    assert outcome(folder / "stopped") == outcome(folder / "straight")


@pytest.mark.slow
def test_a_signal_to_one_rank_ends_the_evaluation_of_all(folder):
    assert outcome(folder / "evaluating") == outcome(folder / "straight")


@pytest.mark.slow
def test_three_ranks_train_as_one_does(folder, tmp_path):
    train(tmp_path)
    weights = [open_checkpoint(run).read("part0") for run in (folder / "straight", tmp_path)]
    torch.testing.assert_close(*weights)
    assert outcome(tmp_path)[0] == [pytest.approx(row) for row in outcome(folder / "straight")[0]]


@pytest.mark.slow
def test_another_number_of_processes_is_reported(folder, caplog):
    assert train(folder / "late")["step"] == 20
    assert "processes changes from 3 to 1: the resume is not exact" in caplog.text


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all(tmp_path):
    done = run(python("-m", __name__, tmp_path, "crash", ranks=2), status=1)
    assert "ZeroDivisionError" in done.stderr and saved_step(tmp_path / "crashed") == 5


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), crash="crash" in sys.argv)
