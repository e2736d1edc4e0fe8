"""The trainer that the core's loop drives: it alternates between updates and collection."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rich import filesize

from rl_tools.config import TrainConfig
from rl_tools.data.episodes import Source
from rl_tools.envs.making import EnvSource
from rl_tools.envs.pool import Pool
from rl_tools.evaluation.episodes import Summary, mean_of
from rl_tools.spaces.actions import Actions
from rl_tools.training.base import BaseTrainer, Share
from rl_tools.training.collector import Collector, episode_seed
from rl_tools.training.replay import Replay, replay_columns
from rl_tools.training.train_ratio import Pace
from trainkeel.errors import UserError
from trainkeel.logs import phase
from trainkeel.seeding import derive_seed, seeded

log = logging.getLogger(__name__)


class AgentTrainer(BaseTrainer):
    """Trains an agent online. One step is an update, followed by collection until the next update is due.

    Args:
        config: The settings of the run.
        out: The run folder, or None if nothing is written.
        source: The environment or its factory, if a Python call gave one instead of `env.id`.
        data: Demonstrations, which fill `data.share` of every batch.
        earlier: The `info` of the checkpoint that the run continues from, if there is one.
    """

    def __init__(
        self,
        config: TrainConfig,
        out: Path | None,
        source: EnvSource = None,
        data: Source | None = None,
        earlier: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(config, data)
        self._check_budget()
        with ExitStack() as on_error:
            on_error.callback(self.close)
            self.pool = self._stack.enter_context(closing(Pool(config.env, config.env.instances, source)))
            spaces = self.pool.info.observation_space, self.pool.info.action_space
            self._build(spaces, self._offers_masks() if earlier is None else earlier.get("action_masks", False))
            self._build_collection(out)
            # These are made now, to find out at once if the environment cannot be copied.
            if self._eval_seeds and not config.env.single:
                self._open_eval_pool(source).connect(self.agent.observations, self.agent.actions)
            on_error.pop_all()
        self._timed_at, self._timed_steps = time.perf_counter(), 0  # The start of the interval for time/fps.
        self._warned_of_size = False

    def _offers_masks(self) -> bool:
        """Start the first episode ahead of time, to see whether the environment gives action masks."""
        actions = Actions(self.pool.info.action_space)
        if not (actions.classes and self.config.env.action_masks):
            return False
        with seeded(derive_seed(self.seed, "first reset")):  # An environment may draw from the global generators.
            offered = self.pool.call({0: ("offers_masks", actions, episode_seed(self.seed, 0, 0))})[0]
        return any(self.ranks.gather(offered))

    def _build_collection(self, out: Path | None) -> None:
        config, runtime, agent = self.config, self.runtime, self.agent
        cache = out / "cache" if out and config.replay.on_disk else None
        self.replay = Replay(replay_columns(agent), self.pool.count, config.replay.capacity, cache)
        most_actions = (config.env.steps or math.inf) / config.env.action_repeat
        self.replay.check_room(min(most_actions, config.run.steps * config.actions_per_update) / runtime.size)
        self.pool.connect(agent.observations, agent.actions)
        self.collector = Collector(agent, self.pool, self.replay, self.seed, runtime)
        self.pace = Pace(config, self.collector, runtime)
        self.state = {**self.state, "replay": self.collector, "pace": self.pace}
        self.shares = [Share(self.collector.write_back, self.batch_size)]
        if self.logged:
            logged = round(config.data.share * self.batch_size)
            if not 0 < logged < self.batch_size:
                windows = f"{logged} of a process's {self.batch_size} windows"
                raise UserError(f"data.share={config.data.share} gives {windows} to data.source; leave some for each")
            self.shares = [
                Share(self.collector.write_back, self.batch_size - logged),
                Share(self.logged.write_back, logged),
            ]

    def _check_budget(self) -> None:
        env = self.config.env
        if env.single and self.runtime.size > 1:
            raise UserError(f"env.single has one environment, which {self.runtime.size} processes cannot share")
        needed = self.config.first_rows * self.runtime.size * env.instances * env.action_repeat
        if env.steps and env.steps < needed:
            raise UserError(f"env.steps={env.steps} ends before the first update, which comes after about {needed}")

    def prepare(self, folder: Path | None) -> None:
        size, where = filesize.decimal(self.replay.bytes_when_full), "disk" if self.replay.folder else "memory"
        log.info("the agent %s; a full replay takes %s of %s", self.agent.observations, size, where)
        super().prepare(folder)
        if lost := sum(self.ranks.on_all(self.collector.restore_environments)):
            why = "did not repeat their episodes" if self.pool.info.replayable else "cannot be replayed"
            log.warning("%d environments %s, and start new ones; all else is restored, but not bit for bit", lost, why)
        self._timed_at, self._timed_steps = time.perf_counter(), self.pace.env_steps
        self.pace.collect()
        if self.pace.fault:
            raise self.pace.fault

    def step(self, step: int) -> Mapping[str, Any]:
        values = super().step(step)
        self.pace.due -= 1
        with phase("data wait"):
            self.pace.collect()
        self.fault = self.pace.fault
        return values

    def done(self) -> bool:
        return not self.pace.ready and self.pace.out_of_budget

    def counters(self) -> Mapping[str, Any]:
        now, steps = time.perf_counter(), self.pace.env_steps
        fps = (steps - self._timed_steps) / (now - self._timed_at)
        self._timed_at, self._timed_steps = now, steps
        episodes = mean_of(self.pace.unlogged)
        self.pace.unlogged = []
        if episodes and not self._warned_of_size and self.config.model.kind == "dreamer":
            self._warn_of_large_returns(episodes)
        return {f"episode/{name}": value for name, value in episodes.items()} | {"env_steps": steps, "time/fps": fps}

    def _warn_of_large_returns(self, episodes: Mapping[str, float]) -> None:
        config, actions = self.config, episodes["length"] / self.config.env.action_repeat
        largest = math.expm1(config.model.critic.limit)
        if abs(episodes["score"]) * min(1, config.loss.horizon / actions) > largest:
            self._warned_of_size = True
            advice = "scale the rewards, or raise model.critic.limit and model.reward.limit in a new run"
            log.warning("returns pass ±%.4g, the most that the critic can predict; %s", largest, advice)

    def _episodes_to_score(self) -> list[Summary]:
        return self.pace.recent if self.config.env.single else super()._episodes_to_score()

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {"env_steps": self.pace.env_steps}
