"""Caches rows that are costly to compute, such as tokens or latents, in a run folder."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trainkeel.checkpoints.atomic_folder import find_damage, write_atomic_folder
from trainkeel.io.array_writer import write_rows
from trainkeel.io.atomic import clear_temporaries
from trainkeel.ranks import Ranks


def cached_rows(
    folder: Path | None, key: object, count: int, make: Callable[[], Iterator[np.ndarray]], ranks: Ranks
) -> np.ndarray | Path:
    """Return a .npy file in `folder` with the rows that `make` yields, or the array itself if `folder` is None.

    The file is reused for as long as it verifies and `key` is the same. Every rank calls this.
    """
    if folder is None:
        return np.concatenate(list(make()))
    text = json.dumps(key)

    def usable() -> bool:
        clear_temporaries(folder.parent)
        return find_damage(folder) is None and (folder / "key.json").read_text() == text

    def fill(new: Path, rows: Iterator[np.ndarray]) -> None:
        (new / "key.json").write_text(text)
        with (new / "rows.npy").open("wb") as file:
            write_rows(file, count, rows)

    if not ranks.on_main(usable):
        ranks.stream_to_main(make(), lambda rows: write_atomic_folder(folder, "row-cache", lambda new: fill(new, rows)))
    return folder / "rows.npy"
