"""What online and offline training share: the agent, its updates, the logged data and the evaluation."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_tools.config import TrainConfig
from rl_tools.data.episodes import Source, Spaces
from rl_tools.envs.making import EnvSource
from rl_tools.envs.pool import Pool
from rl_tools.evaluation.episodes import Summary, episode_seeds, play_episodes, score_episodes
from rl_tools.evaluation.open_loop import open_loop_media
from rl_tools.models.agent import Agent
from rl_tools.models.base import IS_LOGGED
from rl_tools.models.noise import TorchNoise
from rl_tools.models.rssm import Latent
from rl_tools.spaces.trees import build_space
from rl_tools.stored import Stored, describe, learned_without_environment
from rl_tools.training.learner import Learner
from rl_tools.training.logged import LoggedReplay
from rl_tools.training.replay import Arrays, Place
from rl_tools.training.write_back import WriteBack
from trainkeel.errors import UserError
from trainkeel.io import to_json
from trainkeel.logs import phase
from trainkeel.seeding import derive_seed, seeded
from trainkeel.torch import command_runtime, start_from, to_device
from trainkeel.training import Trainer

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """The part of each batch that comes from one replay."""

    write_back: WriteBack  # It knows the replay.
    windows: int


class BaseTrainer(Trainer):
    """Updates an agent on windows from one or two replays, and scores it in environments of its own.

    A subclass calls `_build` once it knows the spaces, and sets `shares`.

    Args:
        config: The settings of the run.
        data: The logged episodes, if there are any.
    """

    shares: Sequence[Share]

    def __init__(self, config: TrainConfig, data: Source | None) -> None:
        self.ranks = self.runtime = runtime = command_runtime(config.run)
        self.config = dataclasses.replace(config, run=runtime.config)
        self.batch_size = runtime.share(config.batch_size)
        self.seed = derive_seed(config.run.seed, runtime.rank)
        self._data = data
        self._stack = ExitStack()
        self._eval_pool: Pool | None = None
        self._eval_seeds = episode_seeds(config.eval, "validation")[runtime.rank :: runtime.size]

    def _open_eval_pool(self, source: EnvSource) -> Pool:
        count = 1 if self.config.env.single else min(max(len(self._eval_seeds), 1), self.config.eval_instances)
        self._eval_pool = self._stack.enter_context(closing(Pool(self.config.env, count, source, role="evaluation ")))
        return self._eval_pool

    def _build(self, spaces: Spaces, action_masks: bool | None) -> None:
        """Make the agent and its learner, and read the logged episodes."""
        config, runtime = self.config, self.runtime
        with seeded(derive_seed(config.run.seed, "weights")):
            agent = Agent(config, *spaces, config.env.image_size, action_masks=action_masks)
        self.agent = agent.to(runtime.device)
        self.learner = Learner(agent, runtime)
        if config.run.compile:
            agent.compile_parts()
        self.state = {"agent": agent, "optimizer": self.learner}
        self.info = describe(agent)
        self.identity = {"env.spaces": to_json(self.info["spaces"])}
        self.metric_modes = {"eval/mean_return": "max"}
        try:
            self.logged = self._data and LoggedReplay(self._data, agent, config.replay.length, runtime)
        except UserError as error:
            # The environment may be a preset's, which the user has never named.
            hint = "" if config.env.id is None else f" (the data are read for env.id={config.env.id})"
            raise UserError(f"{error}{hint}") from None
        self._data = None  # The rows have replaced it.
        if self.logged:
            self.state = {**self.state, "logged": self.logged}
            self.identity = {**self.identity, "data.source": self.logged.checksum}

    def initialise(self) -> None:
        if (origin := self.config.run.init_from) is None:
            return
        stored, kind = Stored(origin), self.config.model.kind
        if stored.config.model.kind != kind:
            raise UserError(
                f"run.init_from={origin} has model.kind={stored.config.model.kind}, but this run has {kind}"
            )
        if stored.info["spaces"]["action"] != self.info["spaces"]["action"]:
            # The actor's output is relative to the bounds, so the same weights would give other actions.
            was = build_space(stored.info["spaces"]["action"])
            change = f"run.init_from={origin} acted in {was}, but this run acts in {self.agent.actions.space}"
            if learned_without_environment(stored):
                raise UserError(f"{change}; train it offline with this env.id, whose spaces it then takes")
            log.warning("%s, so its actions change their meaning", change)
        start_from(self.agent, stored.read("agent"), "agent", origin)

    def prepare(self, folder: Path | None) -> None:
        if self.logged:
            log.info("data.source holds %s", self.logged)
        if self.agent.actions.masked:
            log.info("the agent obeys action_mask")
        if self.agent.actions.unbounded:
            log.warning("the action space lacks bounds, so actions span a range of only 2; give it some to change that")

    def step(self, step: int) -> Mapping[str, Any]:
        seed = derive_seed(self.seed, "update", step)
        with phase("data wait"):
            batch, start, places = self._draw_batch(np.random.default_rng(seed))
        losses = self.learner.update(batch, start, noise=TorchNoise(seed, self.agent.device))
        stochs, deters = (x.split([share.windows for share in self.shares]) for x in self.learner.latent)
        for share, place, stoch, deter in zip(self.shares, places, stochs, deters, strict=True):
            share.write_back.add(place, Latent(stoch, deter))
        statistics = {f"train/{name}": value for name, value in self.learner.statistics.items()}
        statistics["gradient_norm"] = statistics.pop("train/gradient_norm")
        return {f"loss/{name}": value for name, value in losses.items()} | statistics

    def _draw_batch(self, rng: np.random.Generator) -> tuple[dict[str, torch.Tensor], Latent | None, list[Place]]:
        """Return a batch on the device, the latents that its windows start from, and their places in each replay."""
        length = self.config.replay.length
        batches, places = [], []
        for write_back, windows in self.shares:
            batch, _, place = write_back.replay.sample(windows, length, rng)
            if self.logged:
                batch[IS_LOGGED] = np.full((windows, length), write_back.replay is self.logged)
            batches.append(batch)
            places.append(place)
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        start = None
        if self.agent.is_recurrent:
            starts = [share.write_back.starts(place) for share, place in zip(self.shares, places, strict=True)]
            start = Latent(*map(torch.cat, zip(*starts, strict=True)))
        return self._tensors(joined), start, places

    def evaluate(self, step: int) -> Mapping[str, Any]:
        config, episodes, media = self.config, self._episodes_to_score(), {}
        # A single environment is not scored on its first few episodes, since a lucky one would look like the best.
        scores = score_episodes(episodes) if len(episodes) == config.eval.episodes else {}
        if config.eval.open_loop and self.ranks.is_main:
            write_back = self.shares[0].write_back
            replay = write_back.replay
            length = min(config.eval.open_loop, len(replay) - 1)
            shown = np.arange(min(replay.environments, 4))
            batch, _, place = replay.windows(np.full(len(shown), replay.end - length), shown, length)
            start = write_back.starts(place) if self.agent.is_recurrent else None
            media = open_loop_media(self.agent, self._tensors(batch), start, TorchNoise(0, self.agent.device))
        return {**{f"eval/{name}": value for name, value in scores.items()}, **media}

    def _episodes_to_score(self) -> list[Summary]:
        """Play the validation episodes, each rank its share."""

        def play() -> list[Summary]:
            pool, seeds = self._eval_pool, self._eval_seeds
            return play_episodes(self.agent, pool, seeds, self.config.eval) if pool and seeds else []

        return [summary for summaries in self.ranks.on_all(play) for summary in summaries]

    def _tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {name: to_device(x, self.agent.device) for name, x in arrays.items()}

    def close(self) -> None:
        self._stack.close()
