"""Clients of the loop that use no torch. As a module, this is a command line over them."""

import os
import random
import signal
import sys
import time
from dataclasses import dataclass

import numpy as np

from trainkeel import CommandLine, Histogram, Image, RunConfig, Trainer, batch_at, fit, fixed, load_config


@dataclass(frozen=True)
class Config:
    run: RunConfig = RunConfig(steps=40, log_every=4, eval_every=10, save_every=5, best_metric="eval/error")
    lr: float = 0.05
    width: int = fixed(3)
    name: str = "toy"
    pause: float = 0.0
    growing: bool = False


class Regression(Trainer):
    """Least squares by SGD with momentum, with noise from both global generators."""

    metric_modes = {"eval/error": "min"}  # noqa: RUF012

    def __init__(self, config, signal_at=None):
        self.config, self.signal_at = config, signal_at
        self.x = np.random.default_rng(0).normal(size=(50, config.width))
        self.y = self.x @ np.arange(config.width)
        self.model = {"w": np.zeros(config.width), "momentum": np.zeros(config.width), "updates": 0}
        self.state = {"model": self.model}

    def step(self, step):
        time.sleep(self.config.pause)
        if step == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        rows, _ = batch_at(step, 8, len(self.x), self.config.run.seed)
        error = self.x[rows] @ self.model["w"] - self.y[rows] + 0.01 * np.random.randn(8) * random.random()
        self.model["momentum"] = 0.5 * self.model["momentum"] + error @ self.x[rows] / 8
        self.model["w"] -= self.config.lr * self.model["momentum"]
        self.model["updates"] += 1
        return {"loss": np.mean(error**2)}

    def evaluate(self, step):
        error = self.x @ self.model["w"] - self.y
        return {"eval/error": np.mean(error**2), "errors": Histogram(error), "picture": Image(np.eye(4))}


class Replay:
    """Rows that only grow, kept as files of its own."""

    def __init__(self):
        self.chunks = []

    def save_to(self, folder):
        for number, chunk in enumerate(self.chunks):
            np.save(folder / f"{number:04d}.npy", chunk)

    def load_from(self, folder):
        self.chunks = [np.load(path) for path in sorted(folder.iterdir())]


class Bandit(Trainer):
    """Learns from a replay that it fills as it goes, has state of changing shape, and decides when it is done."""

    metric_modes = {"eval/error": "min"}  # noqa: RUF012

    def __init__(self, config, enough=10**9):
        self.config, self.enough, self.replay = config, enough, Replay()
        self.agent = {"values": np.zeros(4), "rewards": np.zeros(0), "visits": {}}
        self.state = {"agent": self.agent, "replay": self.replay}

    def step(self, step):
        time.sleep(self.config.pause)
        arms = np.random.randint(4, size=random.randint(1, 5))
        self.replay.chunks.append(np.stack([arms, arms + np.random.randn(len(arms))], 1))
        rows = np.concatenate(self.replay.chunks)
        arm, reward = rows[np.random.randint(len(rows))]
        self.agent["values"][int(arm)] += 0.2 * (reward - self.agent["values"][int(arm)])
        self.agent["rewards"] = np.append(self.agent["rewards"], reward)
        self.agent["visits"][int(arm)] = self.agent["visits"].get(int(arm), 0) + 1
        return {"rows": len(rows)} | ({"reward": reward} if step % 3 == 0 else {})

    def evaluate(self, step):
        return {"eval/error": np.abs(self.agent["values"] - np.arange(4)).mean()}

    def done(self):
        return sum(map(len, self.replay.chunks)) >= self.enough


def configure(*overrides):
    return load_config(Config, overrides=overrides)


def train(out, *overrides, **options):
    config = configure(*overrides)
    return fit((Bandit if config.growing else Regression)(config, **options), config, out)


def main(argv=None):
    def config_of(args):
        return load_config(Config, *args.config, overrides=args.overrides)

    def handler(args):
        config = config_of(args)
        results = fit((Bandit if config.growing else Regression)(config), config, args.out)
        assert __name__ != "__main__" or not {"torch", "jax"} & sys.modules.keys()
        return results

    cli = CommandLine("toy", "A toy.")
    cli.add_training("train", config_of, handler, "train")
    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
