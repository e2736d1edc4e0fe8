"""A training command whose metric is known in closed form. It starts quickly, since it writes no report."""

import gc
import json
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

if __name__ == "__main__":  # A trial is nearly all imports, so it skips the slowest that TensorBoard can do without.
    gc.disable()
    sys.modules.update(dict.fromkeys(["fsspec", "tensorboard.summary.v1", "tensorboard.summary.v2"]))

from trainkeel import CommandLine, RunConfig, Trainer, UserError, fit, load_config, require

NAME = "tests.common.sweeps.toy"


@dataclass(frozen=True)
class Config:
    run: RunConfig = RunConfig(steps=12, log_every=3, eval_every=3, save_every=3, best_metric="eval/score")
    lr: float = 0.1
    width: int = 4
    heads: int = 1
    name: str = "toy"
    shape: tuple[int, ...] = (1,)

    def __post_init__(self):
        require(self.width % self.heads == 0, "width", "must divide by heads")


def score(lr, width=4, seed=0, step=12):
    """It is highest at lr=0.01 and width=8. An odd seed favours a high learning rate."""
    return step / 12 - (math.log10(lr) + 2) ** 2 - abs(width - 8) / 10 + (seed % 2) * lr


class Toy(Trainer):
    """Diverges above lr=1. From step 5 on, it waits while the file that TOY_GATE names exists."""

    metric_modes = {"eval/score": "max", "eval/cost": "min"}  # noqa: RUF012

    def __init__(self, config):
        self.config, self.state = config, {"model": {"steps": 0}}

    def step(self, step):
        if step >= 5 and (gate := os.environ.get("TOY_GATE")) and Path(gate).exists():
            Path(f"{gate}-{os.getpid()}").touch()
            while Path(gate).exists():
                time.sleep(0.01)
        time.sleep(float(os.environ.get("TOY_PAUSE", 0)))
        self.state["model"]["steps"] += 1
        return {"loss": math.nan if self.config.lr > 1 and step > 3 else 1 / step}

    def evaluate(self, step):
        value = score(self.config.lr, self.config.width, self.config.run.seed, self.state["model"]["steps"])
        return {"eval/score": value, "eval/cost": -value}


def main():
    def configure(args):
        return load_config(Config, *args.config, overrides=args.overrides)

    def train(args):
        config = configure(args)
        if config.name == "missing":
            raise UserError("the data is missing")
        if config.name == os.environ.get("TOY_BROKEN"):
            raise ZeroDivisionError("a bug")
        print(json.dumps({key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}))
        sys.modules["trainkeel.training.loop"].write_report = lambda runs: None
        return fit(Toy(config), config, args.out)

    cli = CommandLine("toy", "A toy.")
    cli.add_training("train", configure, train, "train")
    status = cli.main()
    gc.freeze()  # Python then exits without a last collection.
    return status


if __name__ == "__main__":
    sys.exit(main())
