"""Episodes from the replay of another run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rl_tools.data.episodes import Arrays, Source, Spaces
from rl_tools.models.observations import FLAGS, Observations
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.masks import FLAT_MASK
from rl_tools.spaces.trees import build_space, describe_space, leaves
from trainkeel.checkpoints import open_checkpoint, read_tree
from trainkeel.errors import UserError


class RunReplay(Source):
    """The replay in a checkpoint, or in the last checkpoint of a run. It holds only the observations that run used."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._checkpoint = open_checkpoint(path, "last")
        self._info = self._checkpoint.about.get("info", {})
        if self._info.get("package") != "rl-tools" or "replay" not in self._checkpoint:
            raise UserError(f"{path} holds no replay; only a run of rl-tools that had an environment keeps one")
        self.action_repeat = self._checkpoint.about["config"]["env"]["action_repeat"]
        self.has_masks = bool(self._info.get("action_masks"))

    def spaces(self) -> Spaces:
        return build_space(self._info["spaces"]["observation"]), build_space(self._info["spaces"]["action"])

    def rows(self, observations: Observations, actions: Actions) -> Iterator[Arrays]:
        # Actions are stored relative to the bounds of their space, so they would mean something else in another.
        if describe_space(actions.space) != self._info["spaces"]["action"]:
            raise UserError(f"{self.name} acted in {self.spaces()[1]}, but this agent acts in {actions.space}")
        theirs = {route: _kind(leaf) for route, leaf in leaves(self.spaces()[0])}
        if other := [x for x in observations.inputs if theirs.get(x.route) != _kind(x.space)]:
            raise UserError(f"{self.name} did not observe {other[0].key} as this agent does, in {other[0].space}")
        needed = {x.name: x.shape for x in observations.inputs}
        if actions.masked:
            needed[FLAT_MASK] = (sum(actions.classes),)
        for folder in sorted((self._checkpoint.path / "replay").glob("rank*")):
            chunks = [read_tree(folder, file.stem) for file in sorted(folder.glob("rows_*.json"))]
            for name, shape in needed.items():
                if name not in chunks[0] or chunks[0][name].shape[2:] != shape:
                    raise UserError(
                        f"the replay of {self.name} lacks {name} of the shape {shape}, which this agent uses"
                    )
            for environment in range(chunks[0]["reward"].shape[1]):
                names = [*needed, *FLAGS, "action", "reward"]
                rows = {name: np.concatenate([chunk[name][:, environment] for chunk in chunks]) for name in names}
                # The ring may begin and end in the middle of an episode.
                rows["is_first"][0] = rows["is_last"][-1] = True
                yield rows | {"action": rows["action"].clip(-1, 1)}


def _kind(leaf: Space[Any]) -> dict[str, Any]:
    """Describe a leaf of an observation space by all that decides how it is stored. Its bounds do not."""
    return {key: value for key, value in describe_space(leaf).items() if key not in ("low", "high")}
