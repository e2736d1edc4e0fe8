"""The `__main__` of a small package without a framework, whose keys and verbs can go wrong on request."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np

from trainkeel import CommandLine, RunConfig, Trainer, fit, load_config
from trainkeel.config import fast_paths_enabled
from trainkeel.training import loop


@dataclasses.dataclass(frozen=True)
class Config:
    run: RunConfig = RunConfig()
    fault: str = "none"


class Descent(Trainer):
    def __init__(self, fault):
        self.fault_name, self.momentum = fault, {"value": 0.0}
        self.state = {"model": {"x": np.array([8.0])}} | ({} if fault == "forgetful" else {"momentum": self.momentum})

    def step(self, step):
        model = self.state["model"]
        self.momentum["value"] = 0.5 * self.momentum["value"] + float(model["x"][0]) + np.random.rand()
        rate = 0.2 if self.fault_name == "fast" and fast_paths_enabled() else 0.1
        model["x"] = model["x"] - rate * self.momentum["value"]
        return {"loss": float(model["x"][0] ** 2)}


def configure(args):
    return load_config(Config, overrides=args.overrides)


def train(args):
    loop.write_report = lambda folders: None  # Matplotlib would cost more than all the rest.
    return fit(Descent(configure(args).fault), configure(args), args.out)


def act(args):
    if args.how == "write":
        (args.folder / "result.txt").write_text("done")
    elif args.how == "raise":
        raise RuntimeError(f"cannot use {args.folder}, {__file__} or {Path.home() / 'secret' / 'weights.bin'}")
    elif args.how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif args.how == "hang":
        (args.folder / f"hung_{os.getpid()}").touch()
        time.sleep(600)


def main(argv=None):
    cli = CommandLine("toy", "A package for the doctor's tests.")
    cli.add_training("train", configure, train, "train")
    parser = cli.add("act", act, "do as asked")
    parser.add_argument("how")
    parser.add_argument("folder", type=Path)
    return cli.main(argv)


if __name__ == "__main__":
    raise SystemExit(main())
