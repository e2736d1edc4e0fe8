"""How well `imagine` predicts, and how the ONNX policy compares with `act`. Runs that exist are used again."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch

import rl_tools
from rl_tools.envs.task import Task
from rl_tools.spaces.trees import pick
from tools.bench.harness import Row
from tools.bench.rl_control import SEEDS, Job, run_job

JOBS = {
    "control, Pendulum": Job("Pendulum-v1", SEEDS[0], ["env.id=Pendulum-v1", "env.steps=6000"]),
    "control, walker_walk": Job("walker_walk", SEEDS[0], ["env.kwargs.task=walker_walk"], 20),
    "Dreamer, Pendulum": Job("dreamer-Pendulum-v1", SEEDS[0], ["env.id=Pendulum-v1"], preset="cpu"),
}
HORIZONS = (5, 15)


def _agents() -> Iterator[tuple[str, Any]]:
    torch.set_num_threads(1)
    for name, job in JOBS.items():
        if not Path(job.folder, "results.json").exists():
            run_job(job)
        yield name, rl_tools.load_model(job.folder, checkpoint="last")


def _episode(agent: Any, seed: int, policy: Callable[[Any], Any]) -> tuple[list[Any], list[Any], list[float]]:
    """Play one episode with the agent's action repeat. Return its observations, actions and rewards."""
    with closing(Task(agent.config.env)) as task:
        task.connect(None, agent.actions)
        row, observations, actions, rewards = task.reset(seed), [task.observed()[0]], [], []
        while not row["is_last"]:
            actions.append(policy(observations[-1]))
            row = task.apply(actions[-1])
            observations.append(task.observed()[0])
            rewards.append(float(row["reward"]))
    return observations, actions, rewards


def _acting(agent: Any, states: list[Any], **how: Any) -> Callable[[Any], Any]:
    """Return `act` as a policy for one episode, which appends its states to the list."""

    def policy(obs: Any) -> Any:
        action, state = agent.act(obs, states[-1] if states else None, **how)
        states.append(state)
        return action

    return policy


def rl_imagine() -> list[Row]:
    """Predict new episodes of the sampling policy. Errors are in standard deviations of each observation entry."""
    rows = []
    for name, agent in _agents():
        names, noise, longest = [x.name for x in agent.observations.encoded], rl_tools.TorchNoise(0), max(HORIZONS)
        starts, truths, means, stds = [], [], [], []
        for seed in range(10):
            states: list[Any] = []
            observations, actions, _ = _episode(agent, seed, _acting(agent, states, noise=noise))
            read = [agent.observations.read(obs)[0] for obs in observations]
            vectors = np.concatenate([np.concatenate([row[key] for key in names], 1) for row in read])
            for t in range(5, len(actions) - longest, 10):
                future = agent.imagine(states[t], actions[t : t + longest], noise=noise)
                starts.append(vectors[t : t + 1])
                truths.append(vectors[t + 1 : t + 1 + longest])
                means.append(np.concatenate([future.mean[key] for key in names], 1))
                stds.append(np.concatenate([future.std[key] for key in names], 1))
        start, truth, mean, std = map(np.array, (starts, truths, means, stds))  # [starts, steps, O]
        for steps in HORIZONS:
            missed, moved = ((guess - truth)[:, steps - 1] for guess in (mean, start))
            error, baseline = (float(np.sqrt(np.mean((x / truth.std((0, 1))) ** 2))) for x in (missed, moved))
            covered = f"{np.mean(np.abs(missed) <= 2 * std[:, steps - 1]):.0%}"
            rows.append(
                {"agent": name, "steps": steps, "RMS error": error, "nothing moves": baseline, "within 2 std": covered}
            )
    return rows


def _running(session: Any, agent: Any) -> Callable[[Any], Any]:
    """Return the ONNX model as a policy for one episode."""
    state = np.zeros(session.get_inputs()[-1].shape, np.float32)
    routes = {x.name: x.route for x in agent.observations.encoded}

    def policy(obs: Any) -> Any:
        nonlocal state
        action, state = session.run(
            None, {"agent_state": state} | {name: pick(obs, route, name) for name, route in routes.items()}
        )
        return action

    return policy


def _timed(policy: Callable[[Any], Any], observations: list[Any]) -> tuple[Any, float]:
    """Return the policy's actions on the observations, and the milliseconds that one took."""
    began = time.perf_counter()
    actions = [policy(obs) for obs in observations]
    return np.array(actions), 1000 * (time.perf_counter() - began) / len(actions)


def rl_onnx() -> list[Row]:
    """Compare the actions on the observations of one episode, and the returns of ten. Both sides have one thread."""
    rows = []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, agent in _agents():
        with tempfile.TemporaryDirectory() as folder:
            session = onnxruntime.InferenceSession(rl_tools.export(agent, folder, onnx=True) / "policy.onnx", options)
        ours = [_episode(agent, seed, _acting(agent, [], deterministic=True)) for seed in range(10)]
        theirs = [_episode(agent, seed, _running(session, agent)) for seed in range(10)]
        act, onnx = [], []
        for observations, *_ in ours:
            act.append(_timed(_acting(agent, [], deterministic=True), observations))
            onnx.append(_timed(_running(session, agent), observations))
        act_ms, onnx_ms = (median(ms for _, ms in side) for side in (act, onnx))
        difference = max(np.abs(a - b).max() for (a, _), (b, _) in zip(act, onnx, strict=True))
        returns = (f"{np.mean([sum(rewards) for *_, rewards in side]):.2f}" for side in (ours, theirs))
        timings = {"act, ms": act_ms, "ONNX, ms": onnx_ms, "ratio": act_ms / onnx_ms, "target": 5}
        rows.append(
            {"agent": name, "largest difference": f"{difference:.1e}", "returns": " and ".join(returns), **timings}
        )
    return rows
