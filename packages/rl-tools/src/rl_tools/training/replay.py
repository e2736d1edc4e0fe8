"""The replay buffer: a ring of rows for each environment."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_tools.models.base import BaseAgent
from rl_tools.spaces.masks import FLAT_MASK
from trainkeel.checkpoints import read_tree, share_earlier, write_tree
from trainkeel.errors import UserError

Arrays = dict[str, NDArray[Any]]
Columns = Mapping[str, tuple[tuple[int, ...], str]]  # The shape and dtype of each entry of a row.
Place = tuple[NDArray[np.int64], NDArray[np.int64]]  # Indices into the ring's rows and environments.
LATENTS = ("stoch", "deter")  # The only columns that change once they are written.
CHUNK_BYTES = 2**26
VERSION = 1


def replay_columns(agent: BaseAgent) -> Columns:
    """Return the shape and dtype of each entry of a replay row. An agent that is not recurrent has empty latents."""
    model = agent.config.model
    return {
        **({FLAT_MASK: ((sum(agent.actions.classes),), "bool")} if agent.predicts_masks else {}),
        **{x.name: (x.shape, x.dtype) for x in agent.observations.inputs},
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), ((), "bool")),
        "reward": ((), "float32"),
        "action": ((agent.actions.width,), "float32"),
        "stoch": ((model.stoch if agent.is_recurrent else 0,), "uint8"),
        "deter": ((model.D if agent.is_recurrent else 0,), "float16"),
    }


class Replay:
    """A ring buffer in arrays [rows, environments, ...], to which all environments add a row at the same time.

    Rows are numbered from the start of the run. A full ring drops its oldest chunk as a whole, so a chunk's file never
    changes, and later checkpoints can share it.

    Args:
        columns: The shape and dtype of each entry of a row.
        environments: The number of environments.
        capacity: The number of rows of all environments together.
        folder: If given, the arrays are mapped to unnamed files there, which vanish with the process.
    """

    def __init__(self, columns: Columns, environments: int, capacity: int, folder: Path | None = None) -> None:
        self.columns, self.environments, self.folder = columns, environments, folder
        self.row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
        rows = capacity // environments
        self.chunk = max(1, min(rows // 64, CHUNK_BYTES // (self.row_bytes * environments)))
        self.size = rows // self.chunk * self.chunk
        self.end = 0
        self._arrays: Arrays = {}

    @property
    def start(self) -> int:
        """The number of the oldest row."""
        return max(0, math.ceil(self.end / self.chunk) * self.chunk - self.size)

    @property
    def bytes_when_full(self) -> int:
        return self.size * self.environments * self.row_bytes

    def __len__(self) -> int:
        """Return the number of rows that each environment has in the ring."""
        return self.end - self.start

    @property
    def arrays(self) -> Arrays:
        # They are allocated on first use, because nothing may be written to the run folder until it is locked.
        self._arrays = self._arrays or {name: self._allocate(*column) for name, column in self.columns.items()}
        return self._arrays

    def check_room(self, rows: float) -> None:
        """Raise `UserError` now if the memory or the disk could not hold that many rows later."""
        needed = min(self.bytes_when_full, rows * self.row_bytes)
        if self.folder is None:
            room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            advice = "memory; set replay.on_disk=true or"
            try:
                self.arrays  # noqa: B018  # This only reserves the memory.
            except MemoryError:
                needed = self.bytes_when_full
        else:
            existing = next(folder for folder in self.folder.absolute().parents if folder.exists())
            room, advice = shutil.disk_usage(existing).free, "free disk;"
        if needed > room:
            sizes = f"{needed / 1e9:,.1f} GB, but there are {room / 1e9:,.1f} GB"
            raise UserError(f"the replay needs {sizes} of {advice} lower replay.capacity")

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        shape = (self.size, self.environments, *shape)
        if self.folder is None or not math.prod(shape):  # An empty file cannot be mapped.
            return np.zeros(shape, dtype)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def add(self, rows: Mapping[str, Any]) -> None:
        """Append one row of each environment, given as arrays [environments, ...]."""
        for name, array in self.arrays.items():
            array[self.end % self.size] = rows[name]
        self.end += 1

    def last_rows(self) -> Arrays:
        """Return the newest row of each environment."""
        return {name: array[(self.end - 1) % self.size] for name, array in self.arrays.items()}

    def sample(self, count: int, length: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, Place]:
        """Return the `windows` at `count` uniformly sampled places."""
        firsts = rng.integers(self.start + 1, self.end - length + 1, count)
        return self.windows(firsts, rng.integers(self.environments, size=count), length)

    def windows(self, firsts: NDArray[Any], environments: NDArray[Any], length: int) -> tuple[Arrays, Arrays, Place]:
        """Return windows [count, length, ...], the latents of the row before each, and the windows' place."""
        place = (firsts[:, None] + np.arange(length)) % self.size, environments[:, None]
        batch = {name: array[place] for name, array in self.arrays.items() if name not in LATENTS}
        # An episode that a resume cut short has no last row of its own.
        batch["is_last"][:, :-1] |= batch["is_first"][:, 1:]
        return batch, {name: self.arrays[name][(firsts - 1) % self.size, environments] for name in LATENTS}, place

    def write_latents(self, place: Place, latents: Mapping[str, Any]) -> None:
        for name in LATENTS:
            self.arrays[name][place] = latents[name]

    def _chunks(self) -> Iterator[tuple[str, slice]]:
        """Yield the name of each chunk's files, and its slice of the ring."""
        for first in range(self.start, self.end, self.chunk):
            count, at = min(self.chunk, self.end - first), first % self.size
            yield f"{first:012d}_{count}", slice(at, at + count)

    def save_to(self, folder: Path) -> None:
        write_tree(folder, "ring", {"version": VERSION, "end": self.end, "chunk": self.chunk, "size": self.size})
        for name, rows in self._chunks():
            if not share_earlier(folder / f"rows_{name}.json", folder / f"rows_{name}.safetensors"):
                write_tree(folder, f"rows_{name}", {k: x[rows] for k, x in self.arrays.items() if k not in LATENTS})
            write_tree(folder, f"latents_{name}", {key: self.arrays[key][rows] for key in LATENTS})

    def load_from(self, folder: Path) -> None:
        ring = read_tree(folder, "ring")
        if ring["version"] > VERSION:
            raise UserError(f"{folder} has format version {ring['version']}; upgrade rl-tools to read it")
        self.end, self.chunk, self.size = ring["end"], ring["chunk"], ring["size"]
        for name, rows in self._chunks():
            for key, x in (read_tree(folder, f"rows_{name}") | read_tree(folder, f"latents_{name}")).items():
                self.arrays[key][rows] = x
