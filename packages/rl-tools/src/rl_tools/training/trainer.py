"""Collecting and learning in turns, for the core's loop."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import filesize

from rl_tools.config import TrainConfig
from rl_tools.envs.making import EnvSource
from rl_tools.envs.pool import Pool
from rl_tools.episodes import episode_seeds, mean_of, play_episodes, score_episodes
from rl_tools.helpers.counters import Every
from rl_tools.models.agent import Agent
from rl_tools.models.noise import TorchNoise
from rl_tools.open_loop import open_loop_media
from rl_tools.stored import Stored, describe
from rl_tools.training.collector import Collector, pack, replay_columns, unpack
from rl_tools.training.learner import Learner
from rl_tools.training.replay import Arrays, Replay
from trainkeel.errors import UserError
from trainkeel.files import to_json
from trainkeel.loop import Trainer
from trainkeel.seeding import derive_seed, seeded
from trainkeel.torch import Runtime, load_matching

log = logging.getLogger(__name__)


class _OfEachRank:
    """State that differs between ranks: each saves its own in a folder of its own."""

    def __init__(self, runtime: Runtime, *parts: Replay | Collector) -> None:
        self.runtime, self.parts = runtime, parts

    def save_to(self, folder: Path) -> None:
        (folder := folder / f"rank{self.runtime.rank}").mkdir()
        for part in self.parts:
            part.save_to(folder)

    def load_from(self, folder: Path) -> None:
        if (saved := len(list(folder.glob("rank*")))) != self.runtime.size:
            advice = "continue with as many, or start a new run from it with run.init_from"
            raise UserError(f"this run has the environments and replay of {saved} processes; {advice}")
        for part in self.parts:
            part.load_from(folder / f"rank{self.runtime.rank}")


class AgentTrainer(Trainer):
    """A step is one update, and then collection until the next is due."""

    def __init__(self, config: TrainConfig, out: Path | None, source: EnvSource = None) -> None:
        self.ranks = self.runtime = runtime = Runtime(config.run)
        self.config, self.source = dataclasses.replace(config, run=runtime.config), source
        self.batch_size = runtime.share(config.replay.batch_size, "replay.batch_size")
        self.seed = derive_seed(config.run.seed, runtime.rank)
        self._check_budget()
        with ExitStack() as stack:
            self.pool = Pool(config.env, config.env.instances, source)
            stack.callback(self.pool.close)
            self._build(out)
            self._stack = stack.pop_all()
        self._eval_pool: Pool | None = None
        self._timed: tuple[float, int] | None = None

    def _build(self, out: Path | None) -> None:
        config, runtime, about = self.config, self.runtime, self.pool.about
        with seeded(derive_seed(config.run.seed, "weights")):
            agent = Agent(config, about.observation_space, about.action_space, config.env.image_size)
        self.agent, self.learner = agent.to(runtime.device), Learner(agent, runtime)
        if config.run.compile:
            agent.compile_parts()
        self.pool.connect(agent.observations, agent.actions)
        cache = out / "cache" if out and config.replay.on_disk else None
        self.replay = Replay(replay_columns(agent), self.pool.count, config.replay.capacity, cache)
        self.collector = Collector(agent, self.pool, self.replay, self.seed)
        self.every = Every(config.actions_per_update)
        # Of all ranks: actions taken, those of the next tick, updates owed, and episodes that have ended.
        self.counts: dict[str, Any] = {"actions": 0, "next": 0, "due": 0, "unlogged": [], "recent": []}
        experience = _OfEachRank(runtime, self.replay, self.collector)
        self.state = {"agent": agent, "optimizer": self.learner, "replay": experience}
        self.state |= {"ratio": self.every, "counts": self.counts}
        self.info = describe(agent)
        self.identity = {"the environment's pair of spaces": to_json(self.info["spaces"])}
        self.metric_modes = {"eval/mean_return": "max"}
        log.info("the agent %s", agent.observations)
        if agent.actions.unbounded:
            log.warning(
                "the action space lacks bounds, so actions span only a range of 2; give it bounds to change that"
            )

    def _check_budget(self) -> None:
        env, needed = self.config.env, self.config.first_rows * self.runtime.size
        if env.single and self.runtime.size > 1:
            raise UserError(f"env.single has one environment, which {self.runtime.size} processes cannot share")
        if env.steps and env.steps < (needed := needed * env.instances * env.action_repeat):
            raise UserError(f"env.steps={env.steps} ends before the first update, which comes after about {needed}")

    @property
    def env_steps(self) -> int:
        return int(self.counts["actions"] * self.config.env.action_repeat)

    def initialise(self) -> None:
        if (origin := self.config.run.init_from) is not None:
            weights = Stored(origin).weights()
            anew, _ = load_matching(self.agent, weights)
            if len(anew) == len(self.agent.state_dict()):
                raise UserError(f"run.init_from={origin} has no tensor that fits this agent")
            if anew:
                log.warning("run.init_from has nothing that fits these, which start anew: %s", ", ".join(anew))

    def prepare(self, folder: Path | None) -> None:
        where = "disk" if self.config.replay.on_disk else "memory"
        log.info("a full replay takes %s of %s", filesize.decimal(self.replay.bytes_when_full), where)
        if lost := sum(self.ranks.gather(self.collector.restore_environments())):
            why = "did not repeat their episodes" if self.pool.about.replayable else "cannot be replayed"
            log.warning("%d environments %s, and start new ones; all else is restored, but not bit for bit", lost, why)
        self.counts["next"] = sum(self.ranks.gather(int(self.collector.running.sum())))
        self._timed = time.perf_counter(), self.env_steps
        self._collect()

    def step(self, step: int) -> Mapping[str, Any]:
        seed, replay = derive_seed(self.seed, "update", step), self.config.replay
        batch, start, place = self.replay.sample(self.batch_size, replay.length, np.random.default_rng(seed))
        noise = TorchNoise(seed, self.agent.device)
        losses = self.learner.update(self._tensors(batch), unpack(start, self.agent), noise=noise)
        self.replay.write_latents(place, pack(self.learner.latent))
        self.counts["due"] -= 1
        self._collect()
        statistics = {f"train/{name}": value for name, value in self.learner.statistics.items()}
        return {f"loss/{name}": value for name, value in losses.items()} | statistics

    def _collect(self) -> None:
        counts = self.counts
        while not counts["due"] and not self._out_of_budget():
            ended, upcoming = self.collector.tick(), int(self.collector.running.sum())
            of_ranks = self.ranks.gather((ended, upcoming))
            counts["actions"], counts["next"] = counts["actions"] + counts["next"], sum(n for _, n in of_ranks)
            if episodes := [summary for summaries, _ in of_ranks for summary in summaries]:
                counts["unlogged"] += episodes
                counts["recent"] = (counts["recent"] + episodes)[-self.config.eval.episodes :]
            if len(self.replay) >= self.config.first_rows:
                counts["due"] = self.every(counts["actions"])

    def _out_of_budget(self) -> bool:
        env = self.config.env
        return env.steps is not None and self.env_steps + self.counts["next"] * env.action_repeat > env.steps

    def done(self) -> bool:
        return not self.counts["due"] and self._out_of_budget()

    def counters(self) -> Mapping[str, Any]:
        assert self._timed is not None
        (then, before), self._timed = self._timed, (time.perf_counter(), self.env_steps)
        episodes, self.counts["unlogged"] = mean_of(self.counts["unlogged"]), []
        rate = {"time/fps": (self.env_steps - before) / (self._timed[0] - then)}
        return {f"episode/{name}": value for name, value in episodes.items()} | {"env_steps": self.env_steps} | rate

    def evaluate(self, step: int) -> Mapping[str, Any]:
        config = self.config
        episodes = self.counts["recent"] if config.env.single else self._play_validation()
        scores = score_episodes(episodes) if episodes else {}
        media = {}
        if config.eval.open_loop and self.ranks.is_main:
            length, shown = min(config.eval.open_loop, len(self.replay) - 1), np.arange(min(self.pool.count, 4))
            batch = self.replay.windows(np.full(len(shown), self.replay.end - length), shown, length)[0]
            media = open_loop_media(self.agent, self._tensors(batch), TorchNoise(0, self.agent.device))
        return {**{f"eval/{name}": value for name, value in scores.items()}, **media}

    def _play_validation(self) -> list[dict[str, float]]:
        seeds = episode_seeds(self.config.eval, "validation")[self.ranks.rank :: self.ranks.size]
        if seeds and self._eval_pool is None:
            self._eval_pool = Pool(self.config.env, min(len(seeds), max(self.pool.count, 10)), self.source)
            self._stack.callback(self._eval_pool.close)
            self._eval_pool.connect(self.agent.observations, self.agent.actions)
        played = play_episodes(self.agent, self._eval_pool, seeds, self.config.eval) if self._eval_pool else []
        return [summary for summaries in self.ranks.gather(played) for summary in summaries]

    def _tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(x).to(self.agent.device, non_blocking=True) for name, x in arrays.items()}

    def close(self) -> None:
        self._stack.close()
