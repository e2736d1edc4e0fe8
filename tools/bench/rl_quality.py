"""What rl-tools' CPU presets reach, beside stable-baselines3. The runs stay in runs/bench."""

import importlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import rl_tools
from rl_tools.config import EvalConfig
from rl_tools.evaluation.episodes import episode_seeds
from tools.bench.harness import RUNS, Row, spread, use_peer
from trainkeel import read_metrics

SEEDS = range(3)
SB3 = "2.9.2"
STEPS, SECONDS = (5000, 10_000, 20_000, 100_000), (15, 30, 60, 120)  # The marks at which agents are compared.
PPO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
SDE = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
# Task, algorithm, environments, steps, and rl-baselines3-zoo's settings. A schedule gets the share of training left.
PEERS: list[tuple[str, str, int, int, dict[str, Any]]] = [
    ("CartPole-v1", "PPO", 8, 100_000, PPO | {"learning_rate": lambda x: 1e-3 * x, "clip_range": lambda x: 0.2 * x}),
    ("Pendulum-v1", "PPO", 4, 100_000, SDE),
    ("Pendulum-v1", "SAC", 1, 10_000, {"learning_rate": 1e-3}),
]


class Point(NamedTuple):
    steps: int
    seconds: float  # Of training, without evaluation.
    score: float  # On the validation seeds.


def _train(name: str, preset: str, seed: int, *overrides: str) -> tuple[Path, float]:
    """Train an agent. Return its run folder, and the minutes including evaluations, checkpoints and the report."""
    out, began = RUNS / f"{name}-{seed}", time.perf_counter()
    shutil.rmtree(out, ignore_errors=True)
    rl_tools.train(out, preset=preset, overrides=[f"run.seed={seed}", *overrides])
    return out, (time.perf_counter() - began) / 60


def _curve(run: Path) -> Iterator[Point]:
    step, seconds = 0, 0.0
    for row in read_metrics(run):
        seconds += (row["step"] - step) / row["time/steps_per_second"]
        step = row["step"]
        if "eval/mean_return" in row:
            yield Point(row["env_steps"], seconds, row["eval/mean_return"])


def _test_returns(runs: Sequence[tuple[Path, float]], episodes: int) -> Row:
    def score(which: str) -> str:
        results = (rl_tools.evaluate(run, checkpoint=which, overrides={"eval.episodes": episodes}) for run, _ in runs)
        return spread([result["mean_return"] for result in results])

    return {"best checkpoint": score("best"), "last": score("last"), "minutes": spread([x for _, x in runs], 2)}


def rl_tasks() -> list[Row]:
    rows = []
    for task, target in {"CartPole-v1": 475, "Pendulum-v1": -200, "Acrobot-v1": None}.items():
        runs = [_train(task, "cpu", seed, f"env.id={task}") for seed in SEEDS]
        rows.append({"task": task, **_test_returns(runs, 20), "target": target})
    return rows


def rl_catch() -> list[Row]:
    rows = []
    for kind in ("dreamer", "r2dreamer"):
        run = _train(f"catch-{kind}", "cpu-pixels", 0, f"model.rep_loss={kind}")
        first = next((point for point in _curve(run[0]) if point.score >= 0.8), None)
        reached = {"steps to 0.8": first and first.steps, "seconds to 0.8": first and round(first.seconds)}
        rate = median(row["time/steps_per_second"] for row in read_metrics(run[0]))
        rows.append({"loss": kind, **_test_returns([run], 200), "target": 0.8, **reached, "ms a step": 1000 / rate})
    return rows


def _peer_curve(task: str, algorithm: str, count: int, steps: int, settings: dict[str, Any], seed: int) -> list[Point]:
    use_peer("stable-baselines3", f"stable-baselines3=={SB3}")
    sb3, making = (importlib.import_module(f"stable_baselines3{part}") for part in ("", ".common.env_util"))
    model = getattr(sb3, algorithm)("MlpPolicy", making.make_vec_env(task, count, seed), seed=seed, **settings)
    marks = [*range(1250, 10_001, 1250), *range(15_000, 100_001, 5000)]
    points = []
    began = time.perf_counter()

    def note(*context: object) -> bool:
        nonlocal began
        if model.num_timesteps >= marks[0]:
            seconds = time.perf_counter() - began
            points.append(Point(marks.pop(0), seconds, _peer_score(model, task)))
            began = time.perf_counter() - seconds
        return not points or points[-1].steps < steps

    model.learn(steps, callback=note)
    return points


def _peer_score(model: Any, task: str) -> float:
    seeds = episode_seeds(EvalConfig(episodes=20), "validation")
    envs = gym.make_vec(task, len(seeds), "sync")
    obs: Any = envs.reset(seed=seeds)[0]  # type: ignore[arg-type]
    returns, running = np.zeros(len(seeds)), np.ones(len(seeds), bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(model.predict(obs, deterministic=True)[0])
        returns += reward * running
        running &= ~(terminated | truncated)
    return fmean(returns)


def _summary(curves: Sequence[Sequence[Point]]) -> Row:
    """Return the median over seeds of the latest score at each mark. Marks past the end of a run stay empty."""

    def by(field: str, mark: int) -> int | None:
        if mark > 1.05 * min(getattr(curve[-1], field) for curve in curves):
            return None
        reached = [[point.score for point in curve if getattr(point, field) <= 1.05 * mark] for curve in curves]
        return round(median(scores[-1] for scores in reached)) if all(reached) else None

    row: Row = {f"{mark // 1000}k steps": by("steps", mark) for mark in STEPS}
    row |= {f"{mark} s": by("seconds", mark) for mark in SECONDS}
    end = round(median(curve[-1].score for curve in curves)), round(median(curve[-1].seconds for curve in curves))
    return row | {"at the end": "{} after {} s".format(*end)}


def rl_vs_sb3() -> list[Row]:
    """Compare learning curves with stable-baselines3. The runs of `rl-tasks` are reused if they exist."""
    rows = []
    for task in dict.fromkeys(peer[0] for peer in PEERS):
        runs = [RUNS / f"{task}-{seed}" for seed in SEEDS]
        if not all((run / "results.json").exists() for run in runs):
            runs = [_train(task, "cpu", seed, f"env.id={task}")[0] for seed in SEEDS]
        rows.append({"task": task, "agent": "ours", **_summary([list(_curve(run)) for run in runs])})
        for peer in (peer for peer in PEERS if peer[0] == task):
            rows.append({"task": task, "agent": peer[1], **_summary([_peer_curve(*peer, seed) for seed in SEEDS])})
    return rows
