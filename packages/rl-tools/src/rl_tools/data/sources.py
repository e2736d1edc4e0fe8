"""Finding the episodes that `data.source` names, or that a Python call passes."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_tools.data.arrays import episodes_from, read_episodes
from rl_tools.data.episodes import Episodes, Source
from rl_tools.data.minari_sets import episodes_of, minari_folder, read_minari
from rl_tools.data.replays import RunReplay
from trainkeel.checkpoints import MANIFEST
from trainkeel.errors import UserError
from trainkeel.io import refuse_url


def open_source(data: Any) -> Source:
    """Open a path, a pattern, a Minari id, a `MinariDataset`, a mapping of arrays, or a list of such mappings."""
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(refuse_url(data)).expanduser())
    if hasattr(data, "iterate_episodes"):
        return episodes_of(data, "data")
    if isinstance(data, Mapping):
        return episodes_from(data, "data")
    if isinstance(data, Sequence) and all(isinstance(part, Mapping) for part in data):
        return _joined("data", [episodes_from(part, f"data[{i}]") for i, part in enumerate(data)])
    raise UserError(f"data is a {type(data).__name__}; expected a path, a MinariDataset, or mappings of arrays")


def _open_path(path: Path) -> Source:
    if path.suffix in (".hdf5", ".h5", ".arrow"):
        raise UserError(f"data.source={path} is no .npz file; for a Minari data set, name its folder")
    if path.is_file():
        return read_episodes(path)
    if (path / "checkpoints").is_dir() or (path / MANIFEST).is_file():
        return RunReplay(path)
    if folder := minari_folder(str(path)):
        return read_minari(folder)
    if path.is_dir():
        # Hidden files, such as the ._ companions that macOS writes, are not data.
        found = [file for file in path.rglob("*") if file.suffix.lower() == ".npz"]
        files = [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        if not files:
            raise UserError(f"data.source={path} holds no .npz file, and is neither a run nor a Minari data set")
    elif not (files := [Path(name) for name in glob.glob(str(path))]):  # noqa: PTH207
        is_id = re.search(r"-v\d+$", path.name)
        advice = "get it with `minari download`" if is_id else "name one file, a folder, or a pattern such as 'a*.npz'"
        raise UserError(f"data.source={path} does not exist; {advice}")
    return _joined(str(path), [read_episodes(file) for file in sorted(files)])


def _joined(name: str, parts: Sequence[Episodes]) -> Episodes:
    """Return the episodes of all parts, which must come from the same kind of environment."""
    spaces = next((part.known_spaces for part in parts if part.known_spaces), None)
    for part in parts:
        if part.action_repeat != parts[0].action_repeat:
            repeats = f"{part.action_repeat} frames, but {parts[0].name} for {parts[0].action_repeat}"
            raise UserError(f"{part.name} holds each action for {repeats}")
        if part.known_spaces not in (None, spaces):
            raise UserError(f"{part.name} was logged in other spaces than the files before it")
    episodes = [episode for part in parts for episode in part.episodes]
    return Episodes(name, episodes, spaces, parts[0].action_repeat if parts else 1)
