"""Episodes as named arrays, one step after another: the .npz files that `collect` writes, and those of other tools."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_tools.data.episodes import Episode, Episodes, Spaces, map_leaves, named_leaves
from rl_tools.spaces.masks import MASK
from rl_tools.spaces.trees import build_space, describe_space
from trainkeel.errors import UserError
from trainkeel.io import open_npz, parse_json, to_json, write_npz

log = logging.getLogger(__name__)
VERSION = 1
FLAT = "the steps of all episodes follow each other on the first axis"
# Our name for each array, and the names that other tools give it.
NAMES = {
    "observations": ("obs",),
    "next_observations": ("next_obs",),
    "actions": ("acts",),
    "rewards": ("rews",),
    "terminations": ("terminals", "terminal", "terminated", "terminateds"),
    "truncations": ("timeouts", "timeout", "truncated", "truncateds"),
    "dones": ("done",),
    MASK: ("action_masks",),
    "action_repeat": (),
    "about": (),
}
OUR_NAME = {other: ours for ours, others in NAMES.items() for other in (ours, *others)}
# These mark where episodes end, but not whether they end in a terminal state.
AMBIGUOUS = ("dones", "done", "episode_starts", "episode_ends", "is_first", "is_last")


def write_episodes(path: Path, episodes: Sequence[Episode], spaces: Spaces, action_repeat: int) -> None:
    """Write episodes to one .npz file, together with their spaces."""

    def joined(values: Sequence[Any], name: str) -> dict[str, NDArray[Any]]:
        return dict(named_leaves(map_leaves(lambda *parts: np.concatenate(parts), *values), name))

    lengths = [len(episode.rewards) for episode in episodes]
    is_end = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    terminated = np.repeat([episode.terminated for episode in episodes], lengths)
    arrays: dict[str, Any] = {"terminations": is_end & terminated, "truncations": is_end & ~terminated}
    arrays |= joined([episode.observations for episode in episodes], "observations")
    arrays |= joined([episode.actions for episode in episodes], "actions")
    if episodes[0].masks is not None:
        arrays |= joined([episode.masks for episode in episodes], MASK)
    described = {"observation": describe_space(spaces[0]), "action": describe_space(spaces[1])}
    arrays |= {"action_repeat": action_repeat, "about": to_json({"version": VERSION, "spaces": described})}
    write_npz(path, "rewards", sum(lengths), (episode.rewards for episode in episodes), arrays, compress=True)


def read_episodes(path: Path) -> Episodes:
    """Read the episodes of an .npz file. Arrays with other names than those in `NAMES` are not read."""
    with open_npz(path) as npz:
        wanted = [key for key in npz.members if key.lower().partition("/")[0] in OUR_NAME]
        npz.check_size(sum(npz.header(key).nbytes for key in wanted), "its episodes", "; split it into several files")
        arrays = dict.fromkeys(npz.members) | {key: npz.read(key) for key in wanted}
    return episodes_from(arrays, str(path))


def episodes_from(given: Mapping[str, Any], name: str) -> Episodes:
    """Split named arrays into episodes. A nested value is a mapping or a tuple, or has names such as `obs/arm`."""
    arrays = _by_our_names(given, name)
    rewards = _column(arrays, "rewards", name, None)
    steps = len(rewards)
    if (count := _length(arrays["actions"], "actions", name)) != steps:
        raise UserError(f"{name} has {count} actions but {steps} rewards")
    terminal, truncated, done = (_flags(arrays, key, name, steps) for key in ("terminations", "truncations", "dones"))
    if "terminations" not in arrays:
        terminal = done & ~truncated
    is_end = terminal | truncated | done | (np.arange(steps) == steps - 1)
    observed = {"observations": arrays["observations"]} | ({MASK: arrays[MASK]} if MASK in arrays else {})
    count = _length(observed, f"observations and {MASK}" if MASK in arrays else "observations", name)
    following = arrays.get("next_observations")
    if count == steps and following is not None:
        breaks = _is_break(arrays["observations"], following, name) & ~is_end
        if breaks.any():
            why = "the next row does not continue from next_observations"
            log.warning("%s: episodes are also ended after %d of %d steps, where %s", name, breaks.sum(), steps, why)
        is_end |= breaks
    if count not in (steps, steps + is_end.sum()):
        expected = (
            f"{steps + is_end.sum()}, one more for each episode that terminations or truncations ends, or {steps}"
        )
        raise UserError(f"{name} has {count} observations for {steps} steps; expected {expected}")
    episodes = []
    for number, (first, end) in enumerate(pairwise([0, *(np.flatnonzero(is_end) + 1)])):
        terminated = bool(terminal[end - 1])
        if count > steps:
            seen = _take(observed, slice(first + number, end + number + 1))
        elif following is not None or terminated:
            # The last row stands in for what the file lacks: a terminal state has no value, and needs no mask.
            seen = _take(observed, np.arange(first, end + 1).clip(max=end - 1))
            if following is not None:
                map_leaves(_set_last, seen["observations"], _take(following, end - 1))
        else:
            seen = _take(observed, slice(first, end))
            end -= 1
        if end > first:
            taken = _take(arrays["actions"], slice(first, end))
            label = f"{name}, episode {number}"
            episodes.append(Episode(label, seen["observations"], taken, rewards[first:end], terminated, seen.get(MASK)))
    if count == steps and following is None:
        kept = f"{terminal.sum()} terminal steps are taken to change nothing"
        lost = f"the last steps of {(is_end & ~terminal).sum()} other episodes are left out"
        log.warning("%s lacks each episode's final observation, so %s, and %s", name, kept, lost)
    return Episodes(name, episodes, _spaces(arrays, name), _action_repeat(arrays, name))


def _by_our_names(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for key, value in given.items():
        first, *route = key.split("/")
        if ours := OUR_NAME.get(first.lower()):
            if spellings.setdefault(ours, first) != first:
                raise UserError(f"{name} has both {spellings[ours]} and {first}; keep one of them")
            if any(other.startswith(f"{key}/") for other in given):
                raise UserError(f"{name} has both {key} and arrays within it; keep one or the other")
            *parents, last = ours, *route
            branch = arrays
            for parent in parents:
                branch = branch.setdefault(parent, {})
            try:
                branch[last] = map_leaves(np.asarray, value)
            except ValueError:
                raise UserError(f"{name}: the rows of {key} differ in shape; {FLAT}") from None
    if missing := [key for key in ("observations", "actions", "rewards") if key not in arrays]:
        raise UserError(f"{name} has no array named {missing[0]}; it holds {', '.join(list(given)[:10]) or 'nothing'}")
    done = [key for key in given if key.lower() in AMBIGUOUS]
    if done and not {"terminations", "truncations"} & arrays.keys():
        advice = "mark the steps into terminal states as terminations, and those that reach a time limit as truncations"
        raise UserError(f"{name}: {done[0]} does not say how the episodes ended; {advice}")
    if unread := [key for key in given if key.lower().partition("/")[0] not in OUR_NAME]:
        _report_unread(", ".join(unread))
    return {key: _with_tuples(value) for key, value in arrays.items()}


@cache
def _report_unread(names: str) -> None:
    """Name the arrays that are not read, once for all the files of a folder."""
    log.warning("data.source: these arrays are not read: %s", names)


def _with_tuples(tree: Any) -> Any:
    """Turn each mapping whose keys count from "0" into the tuple that it was written from."""
    if not isinstance(tree, dict):
        return tree
    if set(tree) == {str(i) for i in range(len(tree))}:
        return tuple(_with_tuples(tree[str(i)]) for i in range(len(tree)))
    return {key: _with_tuples(child) for key, child in tree.items()}


def _length(tree: Any, key: str, name: str) -> int:
    lengths = {len(x) if x.ndim else 0 for _, x in named_leaves(tree, key)}
    if len(lengths) != 1:
        raise UserError(f"{name}: the arrays of {key} differ in length, from {min(lengths)} to {max(lengths)}")
    return lengths.pop()


def _column(arrays: Mapping[str, Any], key: str, name: str, steps: int | None) -> NDArray[Any]:
    """Return an array with one number for each step, [steps]."""
    x = np.asarray(arrays[key])
    if x.dtype.kind not in "biuf" or not x.ndim or x.size != len(x) or steps not in (None, len(x)):
        expected = "each step" if steps is None else f"each of {steps} steps"
        raise UserError(
            f"{name}: {key} is {x.dtype} of the shape {x.shape}; expected one number for {expected}; {FLAT}"
        )
    return x.reshape(-1)


def _flags(arrays: Mapping[str, Any], key: str, name: str, steps: int) -> NDArray[np.bool_]:
    flags = _column(arrays, key, name, steps) if key in arrays else np.zeros(steps)
    if ((flags != 0) & (flags != 1)).any():
        raise UserError(f"{name}: {key} must hold only 0 and 1, or False and True")
    return flags.astype(bool)


def _is_break(observations: Any, following: Any, name: str) -> NDArray[np.bool_]:
    """Say after which steps the next row does not continue from `next_observations`, so that an episode ends there."""
    now, then = (dict(named_leaves(tree, "")) for tree in (observations, following))
    if {key: x.shape for key, x in now.items()} != {key: x.shape for key, x in then.items()}:
        raise UserError(f"{name}: observations and next_observations differ in their names or shapes")
    # The two arrays may have been saved at different precisions.
    same = [np.isclose(now[key][1:], then[key][:-1], rtol=1e-3, atol=1e-6) for key in now]
    differs = [~x.all(tuple(range(1, x.ndim))) for x in same]
    return np.append(np.any(differs, 0), True)


def _take(tree: Any, rows: Any) -> Any:
    return map_leaves(lambda x: x[rows], tree)


def _set_last(rows: NDArray[Any], value: Any) -> None:
    rows[-1] = value


def _spaces(arrays: Mapping[str, Any], name: str) -> Spaces | None:
    if "about" not in arrays:
        return None
    about = parse_json(str(arrays["about"]), f"{name}: about")
    try:
        version, described = int(about["version"]), [about["spaces"][key] for key in ("observation", "action")]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{name}: about is not the description that rl-tools writes; rename that array") from None
    if version > VERSION:
        raise UserError(f"{name} has format version {version}; upgrade rl-tools to read it")
    return build_space(described[0]), build_space(described[1])


def _action_repeat(arrays: Mapping[str, Any], name: str) -> int:
    repeat = np.asarray(arrays.get("action_repeat", 1))
    if repeat.size != 1 or repeat.dtype.kind not in "iuf" or not repeat.item() >= 1 or repeat.item() % 1 != 0:
        raise UserError(f"{name}: action_repeat must be one whole number of at least 1")
    return int(repeat.item())
