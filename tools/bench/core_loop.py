"""What the core's loop adds to a step."""

import importlib
import logging
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from tools.bench.harness import Elapsed, Row, added_megabytes, clock, compare, device, race, use_peer
from tools.bench.trainers import KINDS, ready
from trainkeel import RunConfig
from trainkeel.torch import Batches
from trainkeel.training.loop import Trainer, fit

WINDOW = 20  # The steps in one repeat, and the most steps between two logged rows.
TINY_STEPS, TINY_BATCH = 500, 32


@dataclass(frozen=True)
class _Config:
    run: RunConfig


class _Interleaved(Trainer):
    """Times a twin trainer's bare step before each step of the loop. The time in between is the loop's step."""

    def __init__(self, trainer: Trainer, twin: Trainer) -> None:
        self.trainer, self.twin, self.state = trainer, twin, {}
        self.bare: list[tuple[float, float]] = []

    def step(self, step: int) -> Mapping[str, Any]:
        began = clock()
        self.twin.step(step)
        self.bare.append((began, clock()))
        return self.trainer.step(step)

    def counters(self) -> Mapping[str, Any]:
        return self.trainer.counters()


def _overhead(name: str, repeats: int = 15) -> Row:
    window = 5 if name == "posterior" else WINDOW  # mdn-jax's step is a scan over many updates.
    steps = window * (repeats + 1) + 1
    keys = {"optimizer.patience": 0} if name == "posterior" else {}
    with ready(name, "cpu", keys) as trainer, ready(name, "cpu", keys) as twin, tempfile.TemporaryDirectory() as out:
        if batches := getattr(twin, "batches", None):
            loaded = {step: batches.at(step) for step in range(1, steps + 1)}
            twin.batches = SimpleNamespace(at=loaded.get, close=batches.close)
        run = RunConfig(steps=steps, log_every=min(trainer.config.run.log_every, window), eval_every=0, save_every=0)
        both = _Interleaved(trainer, twin)
        fit(both, _Config(run), out)
        megabytes = added_megabytes(lambda: trainer.step(steps + 1))
    bare = [end - began for began, end in both.bare[:-1]]
    looped = [next_began - end for (_, end), (next_began, _) in pairwise(both.bare)]
    # The first window is the warm-up.
    ours, theirs = ([sum(x[i : i + window]) / window for i in range(window, len(x), window)] for x in (looped, bare))
    row = {"case": name, "peer": "a bare loop", **compare(ours, theirs), "target": 1 / 1.03}
    return row | {"overhead, %": round(100 / row["ratio"] - 100, 1), "ours, MB": megabytes}


def loop_overhead() -> list[Row]:
    logging.getLogger("trainkeel").setLevel(logging.ERROR)
    return [_overhead(name) for name in KINDS]


class _WholeBatches(TensorDataset):
    """Loads a batch in one call, as the packages do. A DataLoader uses `__getitems__`, and `Batches` `load_batch`."""

    def load_batch(self, indices: Any, seeds: Any = None) -> tuple[Tensor, ...]:
        return tuple(self[torch.as_tensor(indices)])

    __getitems__ = load_batch


def _tiny(whole: bool) -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).to(device())
    columns = torch.randn(TINY_STEPS * TINY_BATCH, 17).split([16, 1], 1)
    return model, (_WholeBatches if whole else TensorDataset)(*columns)


class _Tiny(Trainer):
    def __init__(self, whole: bool) -> None:
        self.model, data = _tiny(whole)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batches, self.state = Batches(data, TINY_BATCH, device=device()), {"model": self.model}
        self.times: list[float] = []

    def step(self, step: int) -> Mapping[str, Any]:
        x, y = self.batches.at(step)
        if step in (1, TINY_STEPS):
            self.times.append(clock())
        loss = (self.model(x) - y).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


def _in_our_loop(whole: bool) -> Elapsed:
    with tempfile.TemporaryDirectory() as out:
        trainer = _Tiny(whole)
        fit(trainer, _Config(RunConfig(steps=TINY_STEPS, eval_every=0, save_every=0)), out)
    return Elapsed(trainer.times[1] - trainer.times[0])


def _in_lightning(whole: bool) -> Elapsed:
    lightning: Any = importlib.import_module("lightning.pytorch")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    model, data = _tiny(whole)
    times = []

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], index: int) -> Any:
            if index + 1 in (1, TINY_STEPS):
                times.append(clock())
            loss = (self.model(batch[0]) - batch[1]).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    off = dict.fromkeys(("enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_epochs=1, devices=1, default_root_dir=out, **off)
        trainer.fit(Module(), DataLoader(data, TINY_BATCH, shuffle=True, collate_fn=list if whole else None))
    return Elapsed(times[1] - times[0])


def loop_vs_lightning() -> list[Row]:
    """Time both loops from the first step to the last. Both shuffle, and log to TensorBoard every 50 steps."""
    logging.getLogger("trainkeel").setLevel(logging.ERROR)
    use_peer("lightning", "lightning==2.6.*", "lightning-utilities", "torchmetrics")
    return [
        {"case": case, "peer": f"Lightning {version('lightning')}"}
        | race(partial(_in_our_loop, whole), partial(_in_lightning, whole), per=TINY_STEPS - 1)
        | {"target": 1}
        for whole, case in ((True, "tiny model, whole batches"), (False, "tiny model, single examples"))
    ]
