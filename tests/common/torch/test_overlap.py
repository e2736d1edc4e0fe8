"""`Updater.overlap` on three gloo processes. As a script, this is what each rank runs."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.common import toys
from tests.processes import ENV, free_port, outcome, python
from tools.bench.overlap import read_steps
from trainkeel import RunError, Trainer, fit, seed_globals
from trainkeel.torch import Runtime, Updater

pytestmark = pytest.mark.slow
RANKS, CHUNKS, WIDTH = 3, 2, 520  # A matrix of this width fills DDP's smallest bucket, so there are two buckets.


class Network(nn.Module):
    """It has no `forward`. One layer is used only for chunk 0 in odd steps, and one is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.rare, self.never = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)
        self.register_buffer("last_chunk", torch.zeros(()), persistent=False)

    def features(self, x):
        return checkpoint(self.second, self.first(x).tanh(), use_reentrant=False)

    def loss(self, step, chunk):
        self.last_chunk.fill_(chunk)
        h = self.features(torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + chunk)))
        return (h + self.rare(h) if chunk == 0 and step % 2 else h).square().mean()


class Accumulating(Trainer):
    def __init__(self, runtime):
        seed_globals(0)
        self.ranks, self.updater = runtime, Updater("network", Network())
        self.updater.optimizers["adamw"] = torch.optim.AdamW(self.updater.parameters)
        self.updater.overlap(CHUNKS)
        self.state = self.updater.state

    def step(self, step):
        for chunk in range(self.ranks.rank * CHUNKS, (self.ranks.rank + 1) * CHUNKS):
            self.updater.backward(self.updater.model.loss(step, chunk) / CHUNKS)
        self.updater.apply(step, norm := self.updater.gather_gradients(), clip=1.0)
        return {"gradient_norm": norm}


def gradients(way, rank=None):
    """Return the gradients of two networks in two steps. Without a rank, plain torch takes the whole batch."""
    seed_globals(0)
    networks = nn.ModuleList([Network(), Network()])
    a, b = (Updater(name, network) for name, network in zip("ab", networks, strict=True))
    if way == "compiled" and rank is not None:
        a.model.features = torch.compile(a.model.features, backend="aot_eager")
    a.overlap(CHUNKS + 1 + (way == "a pass too few"), used_first=a.model.rare.parameters())
    b.overlap(CHUNKS)
    found = []
    for step in (1, 2):

        def loss(chunk, step=step):
            return a.model.loss(step, chunk) * b.model.loss(step, chunk)

        penalty = a.model.first.weight.abs().mean()
        if rank is None:
            (penalty + sum(map(loss, range(RANKS * CHUNKS))) / (RANKS * CHUNKS)).backward()
        else:
            a.backward(penalty)
            for chunk in range(rank * CHUNKS, (rank + 1) * CHUNKS):
                if way == "joint":
                    a.backward(loss(chunk) / CHUNKS, b)
                else:
                    a.backward(loss(chunk) / CHUNKS)
                    b.backward(loss(chunk) / CHUNKS)
            a.gather_gradients()
            b.gather_gradients()
            assert a.model.last_chunk == chunk
        found.append({name: p.grad.clone() for name, p in networks.named_parameters() if p.grad is not None})
        networks.zero_grad()
    return found


def storages():
    """Return the addresses of the gradients' storages after each pass of two updates."""
    updater, found = Updater("network", Network()), []
    updater.overlap(2)
    for _ in range(2):
        for _ in range(2):
            updater.backward(updater.model.loss(1, 0))
            found.append({p.grad.untyped_storage().data_ptr() for p in updater.parameters if p.grad is not None})
        with pytest.raises(RuntimeError, match="more backward passes"):
            updater.backward(updater.model.loss(1, 0))
        updater.gather_gradients()
        updater.model.zero_grad()
    return found


WAYS = ["separate", "joint", "compiled", "a pass too few"]


def train(out, *overrides):
    config = toys.configure("run.steps=5", "run.save_every=2", "run.keep=9", "run.best_metric=null", *overrides)
    with mock.patch("trainkeel.training.loop.write_report"):
        fit(Accumulating(Runtime(config.run)), config, out)


def on_each_rank(folder):
    runtime = Runtime()
    torch.save({way: gradients(way, runtime.rank) for way in WAYS} | {"at": storages()}, folder / f"{runtime.rank}.pt")
    train(folder / "straight", "run.profile=2")
    if runtime.is_main:
        shutil.copytree(folder / "straight", folder / "resumed")
        for later in (4, 5):
            shutil.rmtree(folder / "resumed" / "checkpoints" / f"step_{later:08d}")
    train(folder / "resumed", "run.profile=2")

    trainer = Accumulating(runtime)
    trainer.step(1)
    dist.barrier()
    if runtime.rank != 1:
        try:
            trainer.step(2)
        except RunError as error:
            (folder / f"{runtime.rank}.json").write_text(json.dumps(str(error)))
    os._exit(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The ranks run without a launcher, which would end the others when one of them leaves."""
    folder = tmp_path_factory.mktemp("overlap")
    group = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = []
        for rank in map(str, range(RANKS)):
            env = ENV | group | {"RANK": rank, "LOCAL_RANK": rank, "ACCELERATE_USE_CPU": "1"}
            ranks.append(stack.enter_context(subprocess.Popen(python("-m", __name__, folder), env=env)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * RANKS
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_ranks_get_the_gradients_of_one_process_on_the_whole_batch(folder, way):
    expected = gradients(way)
    assert "0.rare.bias" in expected[0] and "0.rare.bias" not in expected[1] and "0.never.bias" not in expected[0]
    first, *others = (torch.load(folder / f"{rank}.pt")[way] for rank in range(RANKS))
    torch.testing.assert_close(first, expected, atol=1e-8, rtol=1e-4)
    torch.testing.assert_close(others, [first] * len(others), atol=0, rtol=0)


def test_gradients_accumulate_in_the_buckets(folder):
    first, *later = torch.load(folder / "0.pt")["at"]
    assert len(first) == 2 and later == [first] * 3


def test_an_all_reduce_starts_before_the_backward_pass_ends_and_only_in_the_last_chunk(folder):
    steps = read_steps(next((folder / "straight").rglob("trace.json")))
    assert len(steps) == 2
    for step in steps:
        matmuls = [span.start for span in step.backward if "mmbackward" in span.name.lower()]
        assert len(step.launches) == 2
        assert sum(start > step.launches[0].start for start in matmuls) == 1  # It is that of the first layer.


def test_three_ranks_resume_exactly(folder):
    assert outcome(folder / "resumed") == outcome(folder / "straight")


def test_a_rank_that_is_lost_during_the_exchange_is_reported_in_one_line(folder):
    for rank in (0, 2):
        assert json.loads((folder / f"{rank}.json").read_text()).startswith(f"rank {rank} has lost another rank;")


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
