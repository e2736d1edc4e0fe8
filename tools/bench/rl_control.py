"""What rl-tools' preset cpu-control reaches with its last weights. Runs go side by side, one to a core."""

import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

import rl_tools
from rl_tools.commands.train import build_trainer
from tools.bench.harness import RUNS, Row
from trainkeel import fit

SEEDS = range(10, 15)  # The preset was tuned with other seeds.
TUNED_ON = ("cartpole_swingup", "ball_in_cup_catch", "reacher_easy", "walker_walk")
NOT_TUNED_ON = {"cartpole_balance": 840, "finger_spin": 766}  # With DreamerV3's published scores at 100,000 frames.


class Job(NamedTuple):
    name: str
    seed: int
    overrides: Sequence[str]
    episodes: int = 50  # Test episodes, whose seeds no evaluation during training has used.
    scored_in: Sequence[str] = ()  # Names the environment for a run that had none.
    preset: str = "cpu-control"

    @property
    def folder(self) -> str:
        return str(RUNS / f"{self.name}-{self.seed}")


class Result(NamedTuple):
    score: float
    minutes: float  # Of CPU time, with evaluations, checkpoints and the report.
    evaluating: float  # The share of that time that evaluations took.


def run_job(job: Job) -> Result:
    """Train on one thread, and score the last checkpoint."""
    torch.set_num_threads(1)
    shutil.rmtree(job.folder, ignore_errors=True)
    began, evaluating = time.process_time(), []
    trainer = build_trainer(job.folder, preset=job.preset, overrides=[f"run.seed={job.seed}", *job.overrides])
    evaluate = trainer.evaluate

    def timed(step: int) -> Any:
        start = time.process_time()
        values = evaluate(step)
        evaluating.append(time.process_time() - start)
        return values

    trainer.evaluate = timed  # type: ignore[method-assign]
    fit(trainer, trainer.config, job.folder)
    seconds = time.process_time() - began
    scores = rl_tools.evaluate(
        job.folder, checkpoint="last", overrides=[f"eval.episodes={job.episodes}", *job.scored_in]
    )
    result = Result(scores["mean_return"], seconds / 60, sum(evaluating) / seconds)
    print(job.folder, result, file=sys.stderr, flush=True)
    return result


def _run_all(jobs: Sequence[Job]) -> dict[str, list[Result]]:
    """Return the results of the jobs under their names."""
    results: dict[str, list[Result]] = {}
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 8), multiprocessing.get_context("spawn")) as pool:
        for job, result in zip(jobs, pool.map(run_job, jobs), strict=True):
            results.setdefault(job.name, []).append(result)
    return results


def _row(name: str, results: Sequence[Result], target: object) -> Row:
    scores = [result.score for result in results]
    return {
        "task": name,
        "returns": ", ".join(f"{score:.0f}" for score in scores),
        "mean": round(fmean(scores)),
        "target": target,
        "CPU minutes": round(median(result.minutes for result in results), 1),
        "evaluating": f"{max(result.evaluating for result in results):.0%}",
    }


def rl_control() -> list[Row]:
    seeds = dict.fromkeys(TUNED_ON, SEEDS[:2]) | dict.fromkeys(NOT_TUNED_ON, SEEDS[:1])
    found = _run_all([Job(task, seed, [f"env.kwargs.task={task}"], 20) for task in seeds for seed in seeds[task]])
    rows = [_row(task, found[task], NOT_TUNED_ON.get(task)) for task in found]
    return [*rows, _row("the first four", [result for task in TUNED_ON for result in found[task]], 760)]


def push(obs: Any) -> int:
    """Demonstrate MountainCar: push the way that the car is moving."""
    return 2 if obs[1] >= 0 else 0


def rl_control_classic() -> list[Row]:
    (RUNS / "demos.npz").unlink(missing_ok=True)
    demos = rl_tools.collect(out=RUNS / "demos.npz", policy=push, episodes=5, overrides=["env.id=MountainCar-v0"])
    car = ["env.id=MountainCar-v0", "env.steps=20000", f"data.source={demos['path']}"]
    pendulums = [Job("Pendulum-v1", seed, ["env.id=Pendulum-v1", "env.steps=6000"]) for seed in SEEDS[:3]]
    cars = [Job("MountainCar-v0 from 5 demonstrations", seed, car) for seed in SEEDS[:3]]
    acrobots = [Job("Acrobot-v1", seed, ["env.id=Acrobot-v1", "env.steps=20000"]) for seed in SEEDS]
    found = _run_all([*cars, *acrobots, *pendulums])
    # The whole replay of a run holds everything from random actions to a good policy.
    offline, scored_in = ["data.offline=true", "run.steps=3000"], ["env.id=Pendulum-v1"]
    ways = {"Pendulum offline": offline, "Pendulum, cloning the same data": [*offline, "loss.scales.policy=0"]}
    found |= _run_all(
        [
            Job(name, source.seed, [*keys, f"data.source={source.folder}"], scored_in=scored_in)
            for name, keys in ways.items()
            for source in pendulums
        ]
    )
    targets = ["−130 each", "−110 each", "−200, median", "−250", "below offline"]
    rows = [_row(name, results, target) for (name, results), target in zip(found.items(), targets, strict=True)]
    return [*rows, {"task": "the demonstrations", "mean": round(demos["mean_return"])}]


def rl_exploration() -> list[Row]:
    jobs = [
        Job(
            f"MountainCar-v0, loss.exploration={weight}",
            seed,
            ["env.id=MountainCar-v0", "env.steps=10000", f"loss.exploration={weight}"],
        )
        for weight in (0, 0.5)
        for seed in SEEDS[:3]
    ]
    return [_row(name, results, None) for name, results in _run_all(jobs).items()]
