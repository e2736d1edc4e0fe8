"""The trainer that the core's loop drives: it alternates between updates and collection."""

import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import filesize

from rl_tools.config import TrainConfig
from rl_tools.envs.making import EnvSource
from rl_tools.envs.pool import Pool
from rl_tools.evaluation.episodes import episode_seeds, mean_of, play_episodes, score_episodes
from rl_tools.evaluation.open_loop import open_loop_media
from rl_tools.models.agent import Agent
from rl_tools.models.noise import TorchNoise
from rl_tools.stored import Stored, describe
from rl_tools.training.collector import Collector, replay_columns
from rl_tools.training.learner import Learner
from rl_tools.training.replay import Arrays, Replay
from rl_tools.training.train_ratio import Pace
from trainkeel.errors import UserError
from trainkeel.io import to_json
from trainkeel.seeding import derive_seed, seeded
from trainkeel.torch import Runtime, start_from, to_device
from trainkeel.training import Trainer

log = logging.getLogger(__name__)


class AgentTrainer(Trainer):
    """Trains an agent online. One step is an update, followed by collection until the next update is due."""

    def __init__(self, config: TrainConfig, out: Path | None, source: EnvSource = None) -> None:
        self.ranks = self.runtime = runtime = Runtime(config.run)
        self.config = dataclasses.replace(config, run=runtime.config)
        self.batch_size = runtime.share(config.batch_size)
        self.seed = derive_seed(config.run.seed, runtime.rank)
        self._check_budget()
        seeds = [] if config.env.single else episode_seeds(config.eval, "validation")
        self._eval_seeds = seeds[runtime.rank :: runtime.size]
        with ExitStack() as stack:
            self.pool = stack.enter_context(closing(Pool(config.env, config.env.instances, source)))
            self._build(out)
            if self._eval_seeds:  # These are made now, to find out at once if the environment cannot be copied.
                count = min(len(self._eval_seeds), config.eval_instances)
                self._eval_pool = stack.enter_context(closing(Pool(config.env, count, source, role="evaluation ")))
                self._eval_pool.connect(self.agent.observations, self.agent.actions)
            self._stack = stack.pop_all()
        self._timed_at, self._timed_steps = time.perf_counter(), 0  # The start of the interval for time/fps.
        self._warned_of_size = False

    def _build(self, out: Path | None) -> None:
        config, runtime, info = self.config, self.runtime, self.pool.info
        with seeded(derive_seed(config.run.seed, "weights")):
            agent = Agent(config, info.observation_space, info.action_space, config.env.image_size)
        self.agent = agent.to(runtime.device)
        self.learner = Learner(agent, runtime)
        if config.run.compile:
            agent.compile_parts()
        cache = out / "cache" if out and config.replay.on_disk else None
        self.replay = Replay(replay_columns(agent), self.pool.count, config.replay.capacity, cache)
        most_actions = (config.env.steps or math.inf) / config.env.action_repeat
        self.replay.check_room(min(most_actions, config.run.steps * config.actions_per_update) / runtime.size)
        self.pool.connect(agent.observations, agent.actions)
        self.collector = Collector(agent, self.pool, self.replay, self.seed, runtime)
        self.pace = Pace(config, self.collector, runtime)
        self.state = {"agent": agent, "optimizer": self.learner, "replay": self.collector, "pace": self.pace}
        self.info = describe(agent)
        self.identity = {"env.spaces": to_json(self.info["spaces"])}
        self.metric_modes = {"eval/mean_return": "max"}

    def _check_budget(self) -> None:
        env = self.config.env
        if env.single and self.runtime.size > 1:
            raise UserError(f"env.single has one environment, which {self.runtime.size} processes cannot share")
        needed = self.config.first_rows * self.runtime.size * env.instances * env.action_repeat
        if env.steps and env.steps < needed:
            raise UserError(f"env.steps={env.steps} ends before the first update, which comes after about {needed}")

    def initialise(self) -> None:
        if (origin := self.config.run.init_from) is not None:
            start_from(self.agent, Stored(origin).read("agent"), "agent", origin)

    def prepare(self, folder: Path | None) -> None:
        size, where = filesize.decimal(self.replay.bytes_when_full), "disk" if self.replay.folder else "memory"
        log.info("the agent %s; a full replay takes %s of %s", self.agent.observations, size, where)
        if self.agent.actions.unbounded:
            log.warning("the action space lacks bounds, so actions span a range of only 2; give it some to change that")
        if lost := sum(self.ranks.on_all(self.collector.restore_environments)):
            why = "did not repeat their episodes" if self.pool.info.replayable else "cannot be replayed"
            log.warning("%d environments %s, and start new ones; all else is restored, but not bit for bit", lost, why)
        self._timed_at, self._timed_steps = time.perf_counter(), self.pace.env_steps
        self.pace.collect()
        if self.pace.fault:
            raise self.pace.fault

    def step(self, step: int) -> Mapping[str, Any]:
        seed = derive_seed(self.seed, "update", step)
        batch, _, place = self.replay.sample(self.batch_size, self.config.replay.length, np.random.default_rng(seed))
        noise = TorchNoise(seed, self.agent.device)
        losses = self.learner.update(self._tensors(batch), self.collector.write_back.starts(place), noise=noise)
        self.collector.write_back.add(place, self.learner.latent)
        self.pace.due -= 1
        self.pace.collect()
        self.fault = self.pace.fault
        statistics = {f"train/{name}": value for name, value in self.learner.statistics.items()}
        statistics["gradient_norm"] = statistics.pop("train/gradient_norm")
        return {f"loss/{name}": value for name, value in losses.items()} | statistics

    def done(self) -> bool:
        return not self.pace.ready and self.pace.out_of_budget

    def counters(self) -> Mapping[str, Any]:
        now, steps = time.perf_counter(), self.pace.env_steps
        fps = (steps - self._timed_steps) / (now - self._timed_at)
        self._timed_at, self._timed_steps = now, steps
        episodes = mean_of(self.pace.unlogged)
        self.pace.unlogged = []
        if episodes and not self._warned_of_size:
            self._warn_of_large_returns(episodes)
        return {f"episode/{name}": value for name, value in episodes.items()} | {"env_steps": steps, "time/fps": fps}

    def _warn_of_large_returns(self, episodes: Mapping[str, float]) -> None:
        config, actions = self.config, episodes["length"] / self.config.env.action_repeat
        largest = math.expm1(config.model.critic.limit)
        if abs(episodes["score"]) * min(1, config.loss.horizon / actions) > largest:
            self._warned_of_size = True
            advice = "scale the rewards, or raise model.critic.limit and model.reward.limit in a new run"
            log.warning("returns pass ±%.4g, the most that the critic can predict; %s", largest, advice)

    def evaluate(self, step: int) -> Mapping[str, Any]:
        config, episodes, media = self.config, self.pace.recent, {}
        if not config.env.single:
            episodes = [summary for summaries in self.ranks.on_all(self._play_validation) for summary in summaries]
        # A single environment is not scored on its first few episodes, since a lucky one would look like the best.
        scores = score_episodes(episodes) if len(episodes) == config.eval.episodes else {}
        if config.eval.open_loop and self.ranks.is_main:
            length = min(config.eval.open_loop, len(self.replay) - 1)
            shown = np.arange(min(self.pool.count, 4))
            batch, _, place = self.replay.windows(np.full(len(shown), self.replay.end - length), shown, length)
            noise = TorchNoise(0, self.agent.device)
            media = open_loop_media(self.agent, self._tensors(batch), self.collector.write_back.starts(place), noise)
        return {**{f"eval/{name}": value for name, value in scores.items()}, **media}

    def _play_validation(self) -> list[dict[str, float]]:
        seeds = self._eval_seeds
        return play_episodes(self.agent, self._eval_pool, seeds, self.config.eval) if seeds else []

    def _tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {name: to_device(x, self.agent.device) for name, x in arrays.items()}

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {"env_steps": self.pace.env_steps}

    def close(self) -> None:
        self._stack.close()
