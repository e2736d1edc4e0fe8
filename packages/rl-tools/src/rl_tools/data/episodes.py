"""Episodes in an environment's own terms, and their conversion to the rows that an agent learns from."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import BOUND_TOLERANCE, Actions
from rl_tools.spaces.masks import FLAT_MASK, MASK, find_mask, read_mask
from rl_tools.spaces.trees import assemble, leaves
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
Arrays = dict[str, NDArray[Any]]
Spaces = tuple[Space[Any], Space[Any]]  # The observation space and the action space.
MAX_GUESSED_CLASSES = 256
MAX_GUESSED_STATES = 4096


class Episode(NamedTuple):
    """An episode of n actions. Observations and actions are arrays, or nested as their spaces are."""

    name: str  # Where it comes from, for messages.
    observations: Any  # [n + 1, ...], from the reset to the final one.
    actions: Any  # [n, ...]
    rewards: NDArray[Any]  # [n]
    terminated: bool  # Whether it ended in a terminal state, and not at a time limit.
    masks: Any = None  # [n + 1, ...]: the action masks from `info`, if there were any.


class Source(ABC):
    """Logged episodes.

    Attributes:
        name: Where they come from, for messages.
        action_repeat: The number of frames for which each action was held.
        has_masks: Whether they come with action masks.
    """

    name: str
    action_repeat: int
    has_masks: bool

    @abstractmethod
    def spaces(self) -> Spaces:
        """Return the spaces of the environment in which they were logged."""

    @abstractmethod
    def rows(self, observations: Observations, actions: Actions) -> Iterator[Arrays]:
        """Yield them as runs of replay rows, [rows, ...] by name. Each run starts an episode and ends one."""


class Episodes(Source):
    """Episodes in memory. If their spaces are not given, they are guessed from the values."""

    def __init__(
        self, name: str, episodes: Sequence[Episode], spaces: Spaces | None = None, action_repeat: int = 1
    ) -> None:
        if not episodes:
            raise UserError(f"{name} holds no episode with an action")
        self.name, self.episodes, self.known_spaces, self.action_repeat = name, episodes, spaces, action_repeat
        self.has_masks = _masks_of(episodes[0]) is not None

    def spaces(self) -> Spaces:
        if self.known_spaces:
            return self.known_spaces
        try:
            observed = _guess_space([episode.observations for episode in self.episodes], _observation_leaf)
            acted = _guess_space([episode.actions for episode in self.episodes], _action_leaf)
        except (LookupError, TypeError, ValueError):
            raise UserError(
                f"the episodes of {self.name} differ in their names or shapes, or are not numbers"
            ) from None
        guess = f"observations in {observed} and actions in {acted}"
        log.warning("%s names no spaces, so it is taken to hold %s; set env.id to use its spaces", self.name, guess)
        return observed, acted

    def rows(self, observations: Observations, actions: Actions) -> Iterator[Arrays]:
        clipped = forbidden = total = 0
        digests = set()
        for episode in self.episodes:
            try:
                rows = _rows(episode, observations, actions)
            except UserError as error:
                raise UserError(f"{episode.name}: {error}") from None
            clipped += int((np.abs(rows["action"]) > 1 + BOUND_TOLERANCE).any(1).sum())
            if actions.masked:
                forbidden += int((rows["action"][1:, actions.continuous :] > rows[FLAT_MASK][:-1]).any(1).sum())
            total += len(episode.rewards)
            digests.add(hashlib.blake2b(b"".join(x.tobytes() for x in rows.values())).digest())
            yield rows | {"action": rows["action"].clip(-1, 1)}
        if clipped:
            log.warning("%s: %d of %d actions are clipped to the range of %s", self.name, clipped, total, actions.space)
        if forbidden:
            log.warning("%s: %d of %d actions are forbidden by their own %s", self.name, forbidden, total, MASK)
        if repeated := len(self.episodes) - len(digests):
            log.warning(
                "%s: %d episodes repeat another; `collect` plays new ones with another eval.seed", self.name, repeated
            )


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the matching arrays of values that are nested alike, in mappings and tuples."""
    if isinstance(trees[0], Mapping):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each array of a nested value with its path, such as `observations/arm/0`."""
    if isinstance(tree, Mapping | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_leaves(child, f"{name}/{key}")
    else:
        yield name, tree


def _nested_as(space: Space[Any], tree: Any) -> Any:
    """Nest a value as its space is, where their paths agree. A file cannot tell the key `a/b` from `b` within `a`."""
    found = dict(named_leaves(tree, ""))
    paths = ["".join(f"/{key}" for key in route) for route, _ in leaves(space)]
    return assemble(space, map(found.get, paths)) if found.keys() >= set(paths) else tree


def _masks_of(episode: Episode) -> Any:
    return find_mask(episode.observations, {MASK: episode.masks})


def _rows(episode: Episode, observations: Observations, actions: Actions) -> Arrays:
    """Return the n + 1 replay rows of an episode. Each holds the action that led to its observation."""
    count = len(episode.rewards) + 1
    rows = observations.convert(_nested_as(observations.space, episode.observations), observations.inputs, batched=True)
    action = actions.from_env(_nested_as(actions.space, episode.actions))
    if len(action) != count - 1 or any(len(x) != count for x in rows.values()):
        raise UserError(f"its {count - 1} rewards need as many actions, and {count} observations")
    with np.errstate(over="ignore"):
        reward = np.asarray(episode.rewards, np.float32)
    if not np.isfinite(reward).all():
        raise UserError(f"the reward of step {np.flatnonzero(~np.isfinite(reward))[0]} is not finite in float32")
    is_last = np.arange(count) == count - 1
    if actions.masked:
        masks = _masks_of(episode)
        if masks is None:
            raise UserError(f"it has no {MASK}; log the masks too, or set env.action_masks=false")
        rows[FLAT_MASK] = read_mask(masks, actions, count, is_last)
    flags = {"is_first": np.arange(count) == 0, "is_last": is_last, "is_terminal": is_last & episode.terminated}
    return rows | flags | {"action": np.pad(action, ((1, 0), (0, 0))), "reward": np.pad(reward, (1, 0))}


def _guess_space(values: Sequence[Any], leaf: Callable[[NDArray[Any]], Space[Any]]) -> Space[Any]:
    """Return a space for the values of several episodes. `leaf` gets the values of one leaf in all of them."""
    if isinstance(values[0], Mapping):
        return spaces.Dict({key: _guess_space([value[key] for value in values], leaf) for key in sorted(values[0])})
    if isinstance(values[0], tuple):
        return spaces.Tuple([_guess_space(parts, leaf) for parts in zip(*values, strict=True)])
    return leaf(np.concatenate(values))


def _observation_leaf(x: NDArray[Any]) -> Space[Any]:
    if x.dtype == np.uint8:
        return spaces.Box(0, 255, x.shape[1:], np.uint8)
    if x.dtype.kind in "iu" and x.ndim == 1 and 0 <= x.min() <= x.max() < MAX_GUESSED_STATES:
        return spaces.Discrete(int(x.max()) + 1)
    return spaces.Box(-np.inf, np.inf, x.shape[1:], np.float32)


def _action_leaf(x: NDArray[Any]) -> Space[Any]:
    """Take an array of integers for discrete choices, and one of floats for a box that just holds the values."""
    if x.dtype.kind == "f":
        finite = np.nan_to_num(x, posinf=0, neginf=0).astype(np.float32)  # The conversion to rows names the episode.
        return spaces.Box(np.atleast_1d(finite.min(0)), np.atleast_1d(finite.max(0)))
    first = np.minimum(x.min(0).astype(np.int64), 0)
    classes = x.max(0).astype(np.int64) - first + 1
    if classes.max() > MAX_GUESSED_CLASSES:
        advice = "save them as floats if they are continuous, or name the task with env.id"
        raise UserError(f"the logged actions are integers with over {MAX_GUESSED_CLASSES} values; {advice}")
    if classes.size == 1:
        return spaces.Discrete(classes.item(), start=first.item())
    return spaces.MultiDiscrete(classes, start=first)
