"""Episodes from Minari data sets, read by Minari itself."""

import os
from pathlib import Path
from typing import Any

from rl_tools.data.episodes import Episode, Episodes
from rl_tools.spaces.masks import find_mask
from trainkeel.errors import UserError, import_extra
from trainkeel.io import read_json, reading

METADATA = "metadata.json"


def minari_folder(name: str) -> Path | None:
    """Return the folder with the files of a data set, given its path or the id under which Minari has stored it."""
    store = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    root = Path(name) if Path(name).exists() else store / name
    return next((folder for folder in (root / "data", root) if (folder / METADATA).is_file()), None)


def read_minari(folder: Path) -> Episodes:
    """Read all episodes of the data set whose files are in `folder`."""
    metadata = read_json(folder / METADATA)
    # Without them, Minari would import and make the environment that the file names.
    if not (isinstance(metadata, dict) and metadata.get("observation_space") and metadata.get("action_space")):
        raise UserError(f"{folder / METADATA} does not describe the spaces of a Minari data set")
    minari = import_extra("minari", "rl-tools", "minari")
    with reading(folder, "a Minari data set"):
        return episodes_of(minari.MinariDataset(folder), str(folder))


def episodes_of(dataset: Any, name: str) -> Episodes:
    """Read all episodes of a `MinariDataset`."""
    episodes = [
        Episode(
            f"{name}, episode {e.id}",
            e.observations,
            e.actions,
            e.rewards,
            bool(e.terminations[-1]),
            find_mask(e.infos),
        )
        for e in dataset.iterate_episodes()
        if len(e.rewards)
    ]
    return Episodes(name, episodes, (dataset.observation_space, dataset.action_space))
