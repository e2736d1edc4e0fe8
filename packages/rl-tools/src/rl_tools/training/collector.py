"""Acting in the training environments, and filling the replay."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rl_tools.envs.pool import Pool
from rl_tools.envs.task import Row
from rl_tools.evaluation.episodes import checked_actions, stack_rows
from rl_tools.models.base import BaseAgent
from rl_tools.models.noise import TorchNoise
from rl_tools.models.rssm import Latent
from rl_tools.training.replay import LATENTS, Arrays, Replay
from rl_tools.training.write_back import WriteBack
from trainkeel.checkpoints import read_tree, write_tree
from trainkeel.errors import UserError
from trainkeel.ranks import Ranks
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)


def episode_seed(seed: int, environment: int, number: int) -> int:
    """Return the seed of one training episode of one environment."""
    return derive_seed(seed, "episode", environment, number) % 2**31


class _Episode:
    """The record from which an open episode can be played again, with a checksum to see that it came out the same."""

    def __init__(self, number: int) -> None:
        self.number, self.digest = number, b""
        self.actions: list[Any] = []

    def add_to_digest(self, row: Row) -> None:
        values = b"".join(np.asarray(x).tobytes() for name, x in row.items() if name != "episode")
        self.digest = hashlib.blake2b(self.digest + values, digest_size=16).digest()


class Collector:
    """Steps the training environments with the agent's policy, and adds their rows to the replay.

    Args:
        agent: The agent that acts.
        pool: This process's environments.
        replay: This process's replay.
        seed: This process's seed.
        ranks: The group of training processes.
    """

    def __init__(self, agent: BaseAgent, pool: Pool, replay: Replay, seed: int, ranks: Ranks) -> None:
        self.agent, self.pool, self.replay = agent, pool, replay
        self.seed, self.ranks = seed, ranks
        self.write_back = WriteBack(replay, agent.latent_classes, agent.device)
        self.latent: Latent | None = None
        self.mask: torch.Tensor | None = None  # The actions that each environment allows next.
        self.running = np.zeros(pool.count, bool)
        self._episodes = [_Episode(-1) for _ in range(pool.count)]
        self._restored = True
        self._warned: set[str] = set()

    @torch.inference_mode()
    def choose(self) -> NDArray[np.float32]:
        """Return the actions [environments, A] for the next `step`. They are zero where an environment will reset."""
        self._noise = TorchNoise(derive_seed(self.seed, "act", self.replay.end), self.agent.device)
        actions = np.zeros((self.pool.count, self.agent.actions.width), np.float32)
        if self.latent is not None:
            chosen = checked_actions(self.agent.policy(self.latent, self._noise, self.mask))
            actions[self.running] = chosen[self.running]
        self.write_back.flush()  # This is free here, because reading the actions has just waited for the device.
        return actions

    def step(self, actions: NDArray[np.float32]) -> list[dict[str, float]]:
        """Add one row from every environment, by a step or a reset, and return the summaries of the ended episodes.

        If an environment fails, the collector and the replay are left unchanged.
        """
        episodes = [e if self.running[i] else _Episode(e.number + 1) for i, e in enumerate(self._episodes)]
        calls = {i: ("step", actions[i]) if self.running[i] else self._reset(i, e) for i, e in enumerate(episodes)}
        rows = self.pool.call(calls)
        self._episodes = episodes
        if self.pool.info.replayable:
            for i, episode in enumerate(self._episodes):
                episode.add_to_digest(rows[i])
                if self.running[i]:
                    episode.actions.append(actions[i])
        arrays: Arrays = stack_rows(rows) | {"action": actions}
        with torch.inference_mode():  # The step above stays outside, since an environment may train its own network.
            self.latent = self.agent.follow(arrays, self.latent, self._noise)
        self.running, self.mask = ~arrays["is_last"], self.agent.mask_in(arrays)
        place = np.full(self.pool.count, self.replay.end % self.replay.size), np.arange(self.pool.count)
        self.replay.add(arrays | dict.fromkeys(LATENTS, 0))
        self.write_back.add(place, self.latent)
        ended = {i: row["episode"] for i, row in rows.items() if "episode" in row}
        self._warn_of_missing_info(ended)
        return list(ended.values())

    def _reset(self, i: int, episode: _Episode) -> tuple[str, int]:
        return "reset", episode_seed(self.seed, i, episode.number)

    def _warn_of_missing_info(self, ended: Mapping[int, Mapping[str, float]]) -> None:
        for i, summary in ended.items():
            missing = {key for key in self.pool.config.log_info if f"info/{key}" not in summary}
            if not missing <= self._warned:
                self._warned |= missing
                for line in self.pool.call({i: ("missing_info",)})[i]:
                    log.warning("env.log_info: an episode's info never held %s", line)

    def save_to(self, folder: Path) -> None:
        """Save the replay and the open episodes. They differ between ranks, so each rank has its own subfolder."""
        folder = folder / f"rank{self.ranks.rank}"
        folder.mkdir()
        self.write_back.flush()
        self.replay.save_to(folder)
        episodes = [
            {"number": e.number, "digest": e.digest, "actions": np.array(e.actions, np.float32)} for e in self._episodes
        ]
        assert self.latent is not None
        write_tree(folder, "collector", {"latent": tuple(self.latent), "running": self.running, "episodes": episodes})

    def load_from(self, folder: Path) -> None:
        saved_ranks = len(list(folder.glob("rank*")))
        if saved_ranks != self.ranks.size:
            advice = "continue with as many, or start a new run from it with run.init_from"
            raise UserError(f"this run has the environments and replay of {saved_ranks} processes; {advice}")
        folder = folder / f"rank{self.ranks.rank}"
        self.replay.load_from(folder)
        state = read_tree(folder, "collector")
        self.latent = Latent(*(x.to(self.agent.device) for x in state["latent"]))
        self.running = state["running"]
        self.mask = self.agent.mask_in(self.replay.last_rows())
        for episode, saved in zip(self._episodes, state["episodes"], strict=True):
            episode.number, episode.digest, episode.actions = saved["number"], saved["digest"], list(saved["actions"])
        self._restored = False

    def restore_environments(self) -> int:
        """Replay the open episodes of a loaded state. Return the number of environments that could not be restored."""
        if self._restored:
            return 0
        self._restored = True
        if not self.pool.info.replayable:
            self.running[:] = False
            return self.pool.count
        # An episode that has just ended is played too, because it shows whether the environment repeats itself.
        saved = self._episodes
        self._episodes = [_Episode(e.number) for e in saved]
        calls: dict[int, tuple[str, Any]] = {i: self._reset(i, e) for i, e in enumerate(self._episodes)}
        while calls:
            rows = self.pool.call(calls)
            calls = {}
            for i, row in rows.items():
                episode = self._episodes[i]
                episode.add_to_digest(row)
                if len(episode.actions) < len(saved[i].actions) and not row["is_last"]:
                    episode.actions.append(saved[i].actions[len(episode.actions)])
                    calls[i] = "step", episode.actions[-1]
        same = np.array([new.digest == old.digest for new, old in zip(self._episodes, saved, strict=True)])
        self.running = self.running & same
        return int((~same).sum())
