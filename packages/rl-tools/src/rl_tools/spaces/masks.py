"""Action masks: which classes of each discrete choice an environment allows at present.

A mask is a flat boolean vector with one entry for each class, in the order of the one-hot part of an action.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rl_tools.spaces.actions import Actions
from rl_tools.spaces.trees import leaves
from trainkeel.errors import UserError

MASK = "action_mask"  # The key in an observation, in `info` and in a user's batch.
# The key in a replay row. It differs because the agent may also observe the mask, in another shape.
FLAT_MASK = "flat_action_mask"


def find_mask(*places: Any) -> Any:
    """Return the mask in the first of these observations or infos that has one, or None."""
    found = (place.get(MASK) for place in places if isinstance(place, Mapping))
    return next((mask for mask in found if mask is not None), None)


def observes_mask(space: Space[Any], actions: Actions) -> bool:
    """Say whether an observation space holds a mask of the right size for these actions."""
    if not (actions.classes and isinstance(space, spaces.Dict) and MASK in space.spaces):
        return False
    return sum(int(np.prod(leaf.shape or ())) for _, leaf in leaves(space[MASK])) == sum(actions.classes)


def read_mask(value: Any, actions: Actions, count: int = 1, ended: Any = False) -> NDArray[np.bool_]:
    """Convert the masks of `count` states, as an environment gives them, to an array [count, classes].

    Args:
        value: An array, a tuple with one array for each choice, or a mapping with the keys of the action space.
        actions: The layout of the actions.
        count: The number of states. With more than one, each array has them on its first axis.
        ended: Which states end an episode. No action follows them, so their masks may be empty.

    Raises:
        UserError: If a mask has the wrong size, holds anything but 0 and 1, or allows no class of a choice.
    """
    parts, classes = _arrays(value, actions.space), sum(actions.classes)
    size = sum(part.size for part in parts)
    if size != count * classes or any(part.size % count for part in parts):
        raise UserError(f"{MASK} has {size / count:g} entries, but {actions.space} has {classes} discrete values")
    flat = np.concatenate([part.reshape(count, -1) for part in parts], 1)
    if flat.dtype.kind not in "biuf" or ((flat != 0) & (flat != 1)).any():
        raise UserError(f"{MASK} must hold only 0 and 1, or False and True")
    mask = flat.astype(bool)
    is_stuck = ~np.logical_or.reduceat(mask, np.cumsum([0, *actions.classes[:-1]]), 1).all(1)
    if (is_stuck & ~np.asarray(ended)).any():
        raise UserError(f"{MASK} allows no action, although the episode goes on; env.action_masks=false ignores masks")
    mask[is_stuck] = True
    return mask


def _arrays(value: Any, space: Space[Any]) -> list[NDArray[Any]]:
    """Return the arrays of a nested mask, in the order of the action space."""
    if isinstance(value, Mapping) and isinstance(space, spaces.Dict):
        return [part for key, child in space.spaces.items() for part in _arrays(value.get(key), child)]
    is_ragged = isinstance(value, list) and len({np.shape(item) for item in value}) > 1
    if isinstance(value, tuple) or is_ragged:
        return [part for item in value for part in _arrays(item, space)]
    return [] if value is None else [np.asarray(value.cpu() if hasattr(value, "cpu") else value)]
