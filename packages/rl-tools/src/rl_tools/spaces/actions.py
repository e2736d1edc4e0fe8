"""Converting between the networks' action vectors and the values of any action space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rl_tools.spaces.trees import SUPPORTED, assemble, choices, leaves, pick_numbers
from trainkeel.errors import UserError

BOUND_TOLERANCE = 1e-4  # An action this far beyond ±1 is put down to rounding.


class Actions:
    """The layout of an action vector: the continuous entries in ±1, followed by the one-hot choices.

    Attributes:
        continuous: The number of entries in all Box leaves.
        classes: The number of classes of each choice in the other leaves.
        width: The length A of the vector.
        unbounded: Whether a continuous entry lacks a bound.
        masked: Whether the environment's action masks are read and obeyed.
    """

    masked = False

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

    def lies_within(self, other: "Actions") -> bool:
        """Say whether every value of this space is a value of the other one."""

        def fits(ours: Space[Any], theirs: Space[Any]) -> bool:
            if not (isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box)):
                return ours == theirs
            return ours.shape == theirs.shape and bool(((ours.low >= theirs.low) & (ours.high <= theirs.high)).all())

        return len(self._leaves) == len(other._leaves) and all(map(fits, self._leaves, other._leaves))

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

    def from_env(self, value: Any) -> NDArray[np.float32]:
        """Convert N values of the space, stacked leaf by leaf, to actions [N, A]. This undoes `for_env`.

        A continuous entry beyond its bounds comes out beyond ±1.

        Raises:
            UserError: If a leaf has another shape, is not finite, or is not one of its discrete values.
        """
        continuous, chosen = [], []
        for route, leaf in leaves(self.space):
            x, shape = pick_numbers(value, route, "the action"), leaf.shape or ()
            name = "/".join(["the action", *map(str, route)])
            is_one_number = x.size == len(x) and np.prod(shape) == 1
            if x.shape[1:] != shape and not is_one_number:
                raise UserError(f"{name} has the shape {x.shape[1:]}, but its space says {shape}")
            if not np.isfinite(x).all():
                raise UserError(f"{name} holds a value that is not a finite number")
            x = x.reshape(len(x), -1).astype(np.float64)
            if isinstance(leaf, spaces.Box):
                low, high = (end.ravel() for end in box_range(leaf))
                continuous.append((2 * x - low - high) / np.where(high > low, high - low, 1))
                continue
            for column, n, first in zip(x.T, *choices(leaf), strict=True):
                chosen.append(column[:, None] == first + np.arange(n))
                if not (found := chosen[-1].any(1)).all():
                    raise UserError(f"{name} holds {column[~found][0]:g}, which is outside its space, {leaf}")
        if len({len(part) for part in continuous + chosen}) > 1:
            raise UserError("the parts of the action differ in length")
        return np.concatenate(continuous + chosen, 1, dtype=np.float32)

    def from_one(self, value: Any) -> NDArray[np.float32]:
        """Convert one value of the space to an action [A], as `from_env` does."""
        arrays = (pick_numbers(value, route, "the action")[None] for route, _ in leaves(self.space))
        return self.from_env(assemble(self.space, arrays))[0]  # type: ignore[no-any-return]

    def read_plan(self, steps: Any) -> tuple[NDArray[np.float32], bool]:
        """Convert a sequence of actions, or of stacks of N, to [steps, N, A]. Also say whether they were stacks."""
        if isinstance(steps, Mapping) or not hasattr(steps, "__len__") or not len(steps):
            raise UserError("actions must be a sequence with one action for each step")
        arrays = [[pick_numbers(step, route, "the action") for route, _ in leaves(self.space)] for step in steps]
        stacked = arrays[0][0].ndim > len(self._leaves[0].shape or ())
        plan = [self.from_env(assemble(self.space, (x if stacked else x[None] for x in step))) for step in arrays]
        if len({len(step) for step in plan}) > 1:
            raise UserError("the steps of actions hold different numbers of actions")
        if outside := [t for t, step in enumerate(plan) if np.abs(step).max() > 1 + BOUND_TOLERANCE]:
            raise UserError(f"actions[{outside[0]}] is outside the range in which this agent acts, {self.space}")
        return np.stack(plan), stacked


def _bounded(box: spaces.Box) -> NDArray[np.bool_]:
    """Say which entries have both bounds. Some environments write float32's largest number to mean no bound."""
    return (np.abs(box.low.astype(np.float64)) < 1e30) & (np.abs(box.high.astype(np.float64)) < 1e30)


def box_range(box: spaces.Box) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the values for which −1 and 1 stand. An entry with one bound spans 2 from it, and one with none is ±1."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    low = np.where(low > -1e30, low, np.where(high < 1e30, high - 2, -1))
    return low, np.where(high < 1e30, high, low + 2)


def _scale(x: NDArray[Any], box: spaces.Box) -> NDArray[Any]:
    """Map x from ±1 to the range of the box."""
    low, high = box_range(box)
    x = low + (x.clip(-1, 1) + 1) / 2 * (high - low)
    return np.asarray((x if box.low.dtype.kind == "f" else x.round()).clip(low, high), box.dtype)
