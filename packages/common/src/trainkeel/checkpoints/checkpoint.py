"""Reads and verifies one checkpoint or export."""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trainkeel.checkpoints.atomic_folder import find_damage
from trainkeel.checkpoints.serialization import FolderState, State, load_part, read_tree
from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike

log = logging.getLogger(__name__)
ABOUT = "config.json"
Ranking = tuple[str, Literal["min", "max"]]  # A metric, and which way is better.


class Checkpoint:
    """One checkpoint or export, for reading. Use `open_checkpoint` to find and verify one.

    Args:
        path: Its folder.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    @cached_property
    def about(self) -> dict[str, Any]:
        """The metadata: `step`, `parts`, `metrics`, `config` and `info`. It is empty if it cannot be read."""
        try:
            return dict(json.loads((self.path / ABOUT).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def step(self) -> int:
        """The training step at which it was saved."""
        named = re.fullmatch(r"step_(\d+)", self.path.name)
        return int(named[1] if named else self.about["step"])

    def damage(self, unread: Collection[str] = ()) -> str | None:
        """Verify every file against its checksum.

        Args:
            unread: Parts with folders of their own that need not be checked.

        Returns:
            The first verification error, or None if there is none.
        """
        return find_damage(self.path, unread) or (None if "parts" in self.about else "it is not a checkpoint")

    def score(self, ranking: Ranking | None) -> float:
        """Turn a metric into a score for which higher is better.

        Args:
            ranking: The metric's name, and "min" or "max" for the better direction.

        Returns:
            The score, or −inf if there is no ranking or the metric was not measured at this step.
        """
        return score(self.about.get("metrics", {}), ranking)

    def __contains__(self, name: str) -> bool:
        return name in self.about["parts"]

    def read(self, name: str) -> Any:
        """Read one part.

        Args:
            name: The part's name, such as "model".

        Returns:
            Its state dict.

        Raises:
            UserError: If the checkpoint has no such part.
        """
        self._require([name])
        return read_tree(self.path, name)

    def load_into(self, state: State, sharded: bool = False) -> None:
        """Load the saved parts into live objects.

        Args:
            state: The objects to restore, by the names of their parts.
            sharded: Whether each rank reads only its own shards. Every rank must then call this.

        Raises:
            UserError: If the checkpoint lacks one of the parts.
        """
        self._require(state)
        for name, part in state.items():
            if isinstance(part, FolderState):
                part.load_from((self.path / name).absolute())
            elif isinstance(part, dict):
                saved = self.read(name)
                self._require((f"{name}.{key}" for key in part), [f"{name}.{key}" for key in saved])
                part.update(saved)
            else:
                load_part(self.path, name, part, sharded)

    def _require(self, names: Iterable[str], saved: Iterable[str] | None = None) -> None:
        if missing := sorted(set(names) - set(self.about["parts"] if saved is None else saved)):
            raise UserError(f"{self.path} holds no state for {', '.join(missing)}")


def score(metrics: Mapping[str, Any], ranking: Ranking | None) -> float:
    """Return the ranking metric as a score for which higher is better, or −inf if it is missing or not finite."""
    value = metrics.get(ranking[0]) if ranking else None
    if ranking is None or not isinstance(value, int | float) or not math.isfinite(value):
        return -math.inf
    return value if ranking[1] == "max" else -value


def first_intact(
    candidates: list[Checkpoint], folder: Path, verify: Callable[[Checkpoint], str | None]
) -> Checkpoint | None:
    """Return the first candidate that verifies, and warn about those before it. Raise if all of them are damaged."""
    skipped: list[str] = []
    for checkpoint in candidates:
        if (damage := verify(checkpoint)) is None:
            for line in skipped:
                log.warning("skipped the damaged checkpoint %s", line)
            return checkpoint
        skipped.append(f"{checkpoint.path.name} ({damage})")
    if skipped:
        raise UserError(f"no checkpoint in {folder} verifies: {'; '.join(skipped)}")
    return None
