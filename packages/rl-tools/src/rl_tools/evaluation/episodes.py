"""Playing whole episodes, without learning."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_tools.config import EvalConfig
from rl_tools.envs.pool import Pool
from rl_tools.envs.task import Row
from rl_tools.models.base import BaseAgent
from rl_tools.models.noise import NoNoise, TorchNoise
from trainkeel.errors import RunError
from trainkeel.seeding import derive_seed
from trainkeel.training import wants_interruption

log = logging.getLogger(__name__)
Summary = dict[str, float]


def episode_seeds(config: EvalConfig, purpose: str) -> list[int]:
    """Return the seeds of the episodes for one purpose. They do not depend on `run.seed`.

    The `validation` episodes choose the best checkpoint, and the `test` episodes score it.
    """
    return [derive_seed(config.seed, purpose, i) % 2**31 for i in range(config.episodes)]


def stack_rows(rows: Mapping[int, Row]) -> dict[str, NDArray[Any]]:
    """Stack the rows of N environments into arrays [N, ...]."""
    return {name: np.array([row[name] for row in rows.values()]) for name in rows[0] if name != "episode"}


def checked_actions(actions: torch.Tensor) -> NDArray[Any]:
    """Return the actions as an array, or raise `RunError` if one is not finite.

    The loop checks the loss only when it logs, which would be too late to protect a robot.
    """
    array = actions.cpu().numpy()
    if not np.isfinite(array).all():
        raise RunError("the agent's action is not finite, so it was not taken; try a lower optimizer.lr")
    return array


def play_episodes(
    agent: BaseAgent, pool: Pool, seeds: Sequence[int], config: EvalConfig, watch: Callable[[Row], None] | None = None
) -> list[Summary]:
    """Play one episode for each seed, and return their summaries.

    The episodes run in waves of the pool's size. `watch` is called with each row of environment 0.
    """
    summaries: list[Summary] = []
    limit = math.inf if pool.info.has_time_limit else config.max_actions
    for first in range(0, len(seeds), pool.count):
        wave = seeds[first : first + pool.count]
        latent, taken = None, 0
        noise = (
            NoNoise(agent.device) if config.deterministic else TorchNoise(derive_seed(wave[0], "noise"), agent.device)
        )
        rows = pool.call({i: ("reset", seed) for i, seed in enumerate(wave)})
        actions = np.zeros((len(wave), agent.actions.width), np.float32)
        while True:
            if wants_interruption():  # This rank got a signal, so all ranks will discard these results.
                return summaries
            if watch:
                watch(rows[0])
            running = [i for i, row in rows.items() if not row["is_last"]]
            if not running or taken >= limit:
                break
            # Episodes that have ended stay in the batch, so that no episode's noise depends on another's length.
            with torch.inference_mode():
                arrays = stack_rows(rows) | {"action": actions}
                latent = agent.follow(arrays, latent, noise)
                actions = checked_actions(agent.policy(latent, None if config.greedy else noise, agent.mask_in(arrays)))
            rows |= pool.call({i: ("step", actions[i]) for i in running})
            taken += 1
        if running:
            log.warning("%d episodes were cut at eval.max_actions=%d; consider env.time_limit", len(running), taken)
        summaries += pool.call(dict.fromkeys(rows, ("summary",))).values()
    return summaries


def mean_of(summaries: Sequence[Summary]) -> Summary:
    """Return the mean of each value over the episodes that have it."""
    names = dict.fromkeys(name for summary in summaries for name in summary)
    return {name: fmean(summary[name] for summary in summaries if name in summary) for name in names}


def score_episodes(summaries: Sequence[Summary]) -> Summary:
    """Return the mean and the standard deviation of the returns, and the means of all other values."""
    means, returns = mean_of(summaries), [summary["score"] for summary in summaries]
    spread = stdev(returns) if len(returns) > 1 else 0.0
    return {"mean_return": means.pop("score"), "std_return": spread, "mean_length": means.pop("length"), **means}
