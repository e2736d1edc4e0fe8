"""Playing whole episodes, without learning."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_tools.config import EvalConfig
from rl_tools.envs.pool import Pool
from rl_tools.envs.task import Row
from rl_tools.models.agent import Agent
from rl_tools.models.noise import TorchNoise
from trainkeel.errors import RunError
from trainkeel.seeding import derive_seed
from trainkeel.training import wants_interruption

log = logging.getLogger(__name__)
Summary = dict[str, float]


def episode_seeds(config: EvalConfig, purpose: str) -> list[int]:
    """Those for `validation` choose the best checkpoint, and those for `test` score it. Neither depends on run.seed."""
    return [derive_seed(config.seed, purpose, i) % 2**31 for i in range(config.episodes)]


def stack_rows(rows: Iterable[Row]) -> dict[str, NDArray[Any]]:
    rows = list(rows)
    return {name: np.array([row[name] for row in rows]) for name in rows[0] if name != "episode"}


def checked_actions(actions: torch.Tensor) -> NDArray[Any]:
    """A loss is read only when it is logged, and a robot must not wait for that."""
    if not np.isfinite(array := actions.cpu().numpy()).all():
        raise RunError("the agent's action is not finite, and was not taken; nothing since was saved. Try a lower rate")
    return array


def play_episodes(
    agent: Agent, pool: Pool, seeds: Sequence[int], config: EvalConfig, watch: Callable[[Row], None] | None = None
) -> list[Summary]:
    """A summary of each seed's episode, played in waves of the pool's size. `watch` sees environment 0's rows."""
    summaries: list[Summary] = []
    limit = math.inf if pool.about.has_time_limit else config.max_actions
    for first in range(0, len(seeds), pool.count):
        wave, latent, taken = seeds[first : first + pool.count], None, 0
        noise = TorchNoise(derive_seed(wave[0], "noise"), agent.device)
        rows = pool.call({i: ("reset", seed) for i, seed in enumerate(wave)})
        actions = np.zeros((len(wave), agent.actions.width), np.float32)
        while True:
            if wants_interruption():  # One of several ranks has had a signal; they drop these results when they meet.
                return summaries
            if watch:
                watch(rows[0])
            running = [i for i, row in rows.items() if not row["is_last"]]
            if not running or taken >= limit:
                break
            # Those that have ended stay in the batch, so that no episode's noise depends on another's length.
            with torch.inference_mode():
                latent = agent.follow(stack_rows(rows.values()) | {"action": actions}, latent, noise)
                actions = checked_actions(agent.policy(latent, None if config.greedy else noise))
            rows, taken = rows | pool.call({i: ("step", actions[i]) for i in running}), taken + 1
        if running:
            log.warning(
                "%d episodes were ended after eval.max_actions=%d; consider env.time_limit", len(running), taken
            )
        summaries += pool.call(dict.fromkeys(rows, ("summary",))).values()
    return summaries


def mean_of(summaries: Sequence[Summary]) -> Summary:
    """Each value's mean over the episodes that have it."""
    names = dict.fromkeys(name for summary in summaries for name in summary)
    return {name: fmean(summary[name] for summary in summaries if name in summary) for name in names}


def score_episodes(summaries: Sequence[Summary]) -> Summary:
    means, returns = mean_of(summaries), [summary["score"] for summary in summaries]
    spread = stdev(returns) if len(returns) > 1 else 0.0
    return {"mean_return": means.pop("score"), "std_return": spread, "mean_length": means.pop("length"), **means}
