"""Logged episodes as a replay that never changes."""

import hashlib
from pathlib import Path

import numpy as np

from rl_tools.data.episodes import Source
from rl_tools.models.base import BaseAgent
from rl_tools.training.replay import LATENTS, Arrays, Place, Replay, replay_columns
from rl_tools.training.write_back import WriteBack
from trainkeel.checkpoints import read_tree, write_tree
from trainkeel.errors import UserError
from trainkeel.ranks import Ranks


class LoggedReplay(Replay):
    """All rows of a source, as the ring of one environment. Every rank holds them, and samples its own windows.

    A checkpoint stores only their latent states. The rows are read from the source again, and `checksum` shows
    whether they are the same.
    """

    def __init__(self, source: Source, agent: BaseAgent, length: int, ranks: Ranks) -> None:
        columns, self.ranks = replay_columns(agent), ranks
        runs = list(source.rows(agent.observations, agent.actions))
        count = sum(len(run["reward"]) for run in runs)
        if count < length:
            raise UserError(f"{source.name} has only {count} rows, fewer than replay.length={length}")
        super().__init__(columns, 1, count)
        self.chunk = self.size = self.end = count
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            if name not in LATENTS:
                np.concatenate([run.pop(name) for run in runs], out=array[:, 0], casting="same_kind")
                digest.update(array.data)
        self.checksum = digest.hexdigest()[:32]
        self.write_back = WriteBack(self, agent.latent_classes, agent.device)

    def __str__(self) -> str:
        is_first = self.arrays["is_first"][:, 0]
        episodes, total = int(is_first.sum()), self.arrays["reward"][~is_first].sum(dtype=np.float64)
        return (
            f"{episodes:,} episodes with {self.size - episodes:,} actions and a mean return of {total / episodes:.4g}"
        )

    def sample(self, count: int, length: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, Place]:
        """Return uniformly sampled `windows`. One that passes the last row goes on with the first episode."""
        return self.windows(rng.integers(self.size, size=count), np.zeros(count, np.int64), length)

    def save_to(self, folder: Path) -> None:
        self.write_back.flush()
        write_tree(folder, f"rank{self.ranks.rank}", {name: self.arrays[name] for name in LATENTS})

    def load_from(self, folder: Path) -> None:
        # An offline run may continue on more processes than it had. The new ones start from a copy.
        saved_ranks = len(list(folder.glob("rank*.json")))
        for name, x in read_tree(folder, f"rank{self.ranks.rank % saved_ranks}").items():
            self.arrays[name][:] = x
