"""Converting the networks' action vectors to values of any action space."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rl_tools.spaces.trees import SUPPORTED, assemble, choices, leaves
from trainkeel.errors import UserError


class Actions:
    """The layout of an action vector: the continuous entries in ±1, followed by the one-hot choices.

    Attributes:
        continuous: The number of entries in all Box leaves.
        classes: The number of classes of each choice in the other leaves.
        width: The length A of the vector.
        unbounded: Whether a continuous entry lacks a bound.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space, self._leaves = space, [leaf for _, leaf in leaves(space)]
        for leaf in self._leaves:
            if not isinstance(leaf, SUPPORTED):
                raise UserError(f"{type(leaf).__name__} actions are not supported; convert them in a wrapper")
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, spaces.Box)]
        self.continuous = sum(box.low.size for box in boxes)
        self.classes = [n for leaf in self._leaves if not isinstance(leaf, spaces.Box) for n in choices(leaf)[0]]
        self.width = self.continuous + sum(self.classes)
        self.unbounded = not all(_bounded(box).all() for box in boxes)
        if not self.width:
            raise UserError("the action space is empty")

    def for_env(self, action: NDArray[Any]) -> Any:
        """Convert an action [A] to a value of the space, or actions [N, A] to N values stacked leaf by leaf."""
        values, lead = [], action.shape[:-1]
        box_at, choice_at = 0, self.continuous  # Where the next leaf of each kind starts in the vector.
        for leaf in self._leaves:
            if isinstance(leaf, spaces.Box):
                value = _scale(action[..., box_at : box_at + leaf.low.size].reshape((*lead, *leaf.shape)), leaf)
                box_at += leaf.low.size
            else:
                picks = []
                for n, first in zip(*choices(leaf), strict=True):
                    picks.append(action[..., choice_at : choice_at + n].argmax(-1) + first)
                    choice_at += n
                value = np.stack(picks, -1).reshape((*lead, *(leaf.shape or ()))).astype(leaf.dtype)
            values.append(value.item() if isinstance(leaf, spaces.Discrete) and not lead else value)
        return assemble(self.space, iter(values))


def _bounded(box: spaces.Box) -> NDArray[np.bool_]:
    """Say which entries have both bounds. Some environments write float32's largest number to mean no bound."""
    return (np.abs(box.low.astype(np.float64)) < 1e30) & (np.abs(box.high.astype(np.float64)) < 1e30)


def _scale(x: NDArray[Any], box: spaces.Box) -> NDArray[Any]:
    """Map x from ±1 to the bounds. An entry with one bound spans 2 from it, and an entry with none stays in ±1."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    low = np.where(low > -1e30, low, np.where(high < 1e30, high - 2, -1))
    high = np.where(high < 1e30, high, low + 2)
    x = low + (x.clip(-1, 1) + 1) / 2 * (high - low)
    return np.asarray((x if box.low.dtype.kind == "f" else x.round()).clip(low, high), box.dtype)
