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
from rl_tools.models.agent import Agent
from rl_tools.models.noise import TorchNoise
from rl_tools.models.rssm import Latent
from rl_tools.training.replay import LATENTS, Arrays, Columns, Replay
from rl_tools.training.write_back import WriteBack
from trainkeel.checkpoints import read_tree, write_tree
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)


def replay_columns(agent: Agent) -> Columns:
    return {
        **{x.name: (x.shape, x.dtype) for x in agent.observations.inputs},
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), ((), "bool")),
        "reward": ((), "float32"),
        "action": ((agent.actions.width,), "float32"),
        "stoch": ((agent.rssm.S,), "uint8"),
        "deter": ((agent.rssm.D,), "float16"),
    }


class _Episode:
    """What it takes to play an open episode again, and to see that it came out the same."""

    def __init__(self, number: int) -> None:
        self.number, self.digest = number, b""
        self.actions: list[Any] = []

    def note(self, row: Row) -> None:
        values = b"".join(np.asarray(x).tobytes() for name, x in row.items() if name != "episode")
        self.digest = hashlib.blake2b(self.digest + values, digest_size=16).digest()


class Collector:
    """Each `tick` adds one row of every environment: a step, or a reset if its episode is over.

    Args:
        seed: Of this rank.
    """

    def __init__(self, agent: Agent, pool: Pool, replay: Replay, seed: int) -> None:
        self.agent, self.pool, self.replay, self.seed = agent, pool, replay, seed
        self.write_back = WriteBack(replay, agent.rssm.K, agent.device)
        self.latent: Latent | None = None
        self.running = np.zeros(pool.count, bool)
        self._episodes = [_Episode(-1) for _ in range(pool.count)]
        self._replayed = True
        self._warned: set[str] = set()

    @torch.inference_mode()
    def choose(self) -> NDArray[np.float32]:
        """The actions [environments, A] of the next tick; zero for those that will reset."""
        self._noise = TorchNoise(derive_seed(self.seed, "act", self.replay.end), self.agent.device)
        actions = np.zeros((self.pool.count, self.agent.actions.width), np.float32)
        if self.latent is not None:
            actions[self.running] = checked_actions(self.agent.policy(self.latent, self._noise))[self.running]
        self.write_back.flush()  # The environments need the actions, so the device has just been waited for.
        return actions

    def tick(self, actions: NDArray[np.float32]) -> list[dict[str, float]]:
        """Returns the summaries of the episodes that ended. If an environment fails, nothing here has changed."""
        episodes = [
            e if running else _Episode(e.number + 1) for e, running in zip(self._episodes, self.running, strict=True)
        ]
        calls = {i: ("step", actions[i]) if self.running[i] else self._reset(i, e) for i, e in enumerate(episodes)}
        rows, self._episodes = self.pool.call(calls), episodes
        if self.pool.about.replayable:
            for i, episode in enumerate(self._episodes):
                episode.note(rows[i])
                episode.actions += [actions[i]] if self.running[i] else []
        arrays: Arrays = stack_rows(rows.values()) | {"action": actions}
        with torch.inference_mode():  # Only here: an environment may have a network of its own to train.
            self.latent, self.running = self.agent.follow(arrays, self.latent, self._noise), ~arrays["is_last"]
        place = np.full(self.pool.count, self.replay.end % self.replay.size), np.arange(self.pool.count)
        self.replay.add(arrays | dict.fromkeys(LATENTS, 0))
        self.write_back.add(place, self.latent)
        ended = {i: row["episode"] for i, row in rows.items() if "episode" in row}
        self._warn_of_missing_info(ended)
        return list(ended.values())

    def _reset(self, i: int, episode: _Episode) -> tuple[str, int]:
        return "reset", derive_seed(self.seed, "episode", i, episode.number) % 2**31

    def _warn_of_missing_info(self, ended: Mapping[int, Mapping[str, float]]) -> None:
        for i, summary in ended.items():
            if missing := {key for key in self.pool.config.log_info if f"info/{key}" not in summary} - self._warned:
                self._warned |= missing
                for line in self.pool.call({i: ("missing_info",)})[i]:
                    log.warning("env.log_info: an episode's info never held %s", line)

    def save_to(self, folder: Path) -> None:
        episodes = [
            {"number": e.number, "digest": e.digest, "actions": np.array(e.actions, np.float32)} for e in self._episodes
        ]
        assert self.latent is not None
        write_tree(folder, "collector", {"latent": tuple(self.latent), "running": self.running, "episodes": episodes})

    def load_from(self, folder: Path) -> None:
        state = read_tree(folder, "collector")
        self.latent, self.running = Latent(*(x.to(self.agent.device) for x in state["latent"])), state["running"]
        for episode, saved in zip(self._episodes, state["episodes"], strict=True):
            episode.number, episode.digest, episode.actions = saved["number"], saved["digest"], list(saved["actions"])
        self._replayed = False

    def restore_environments(self) -> int:
        """Bring them to where the loaded state left them. Returns how many are not known to be there."""
        if self._replayed:
            return 0
        if not self.pool.about.replayable:
            self.running[:], self._replayed = False, True
            return self.pool.count
        # An episode that has just ended is played too: it shows whether the environment repeats itself.
        saved, self._episodes, self._replayed = self._episodes, [_Episode(e.number) for e in self._episodes], True
        calls: dict[int, tuple[str, Any]] = {i: self._reset(i, e) for i, e in enumerate(self._episodes)}
        while calls:
            rows, calls = self.pool.call(calls), {}
            for i, row in rows.items():
                episode = self._episodes[i]
                episode.note(row)
                if len(episode.actions) < len(saved[i].actions) and not row["is_last"]:
                    episode.actions.append(saved[i].actions[len(episode.actions)])
                    calls[i] = "step", episode.actions[-1]
        same = np.array([new.digest == old.digest for new, old in zip(self._episodes, saved, strict=True)])
        self.running = self.running & same
        return int((~same).sum())
