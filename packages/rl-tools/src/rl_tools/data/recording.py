"""Playing one episode with any policy, and keeping it in the environment's own terms."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_tools.data.episodes import Episode, map_leaves
from rl_tools.envs.pool import Pool
from rl_tools.spaces.actions import BOUND_TOLERANCE, Actions
from rl_tools.spaces.masks import FLAT_MASK, MASK, find_mask
from rl_tools.spaces.trees import assemble, leaves, pick_numbers
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
Policy = Callable[[Any, Any], Any]  # From an observation and its action mask, or None, to an action.


def play_and_record(pool: Pool, policy: Policy, seed: int, limit: float) -> tuple[Episode, dict[str, float]]:
    """Play one episode of at most `limit` actions in environment 0. Return it and its summary."""

    def call(*arguments: Any) -> Any:
        return pool.call({0: arguments})[0]

    row, layout = call("reset", seed), Actions(pool.info.action_space)
    observations, rewards, masks = [], [], []
    actions: list[Any] = []
    outside = 0  # The number of actions beyond their bounds, or against their mask.
    while True:
        obs, info_mask = call("observed")
        observations.append(_as_arrays(obs, pool.info.observation_space, "the observation"))
        if FLAT_MASK in row and find_mask(obs) is None:
            masks.append(row[FLAT_MASK])
        if row["is_last"] or len(actions) >= limit:
            break
        action = policy(copy.deepcopy(obs), find_mask(obs, {MASK: info_mask}))
        try:
            vector = layout.from_one(action)
        except UserError as error:
            raise UserError(f"the policy must return one action for env.step, but {error}") from None
        is_masked = FLAT_MASK in row and (vector[layout.continuous :] > row[FLAT_MASK]).any()
        outside += bool(is_masked or (np.abs(vector).max() > 1 + BOUND_TOLERANCE and not layout.unbounded))
        actions.append(_as_arrays(action, layout.space, "the action"))
        row = call("apply", _for_step(actions[-1], layout.space))
        rewards.append(row["reward"])
    if outside:
        log.warning(
            "%d of an episode's %d actions were beyond their bounds or against their mask", outside, len(actions)
        )
    if not row["is_last"]:
        log.warning("an episode was cut at eval.max_actions=%d; consider env.time_limit", len(actions))
    recorded = _stacked(observations), _stacked(actions), np.array(rewards), bool(row["is_terminal"])
    return Episode("", *recorded, np.stack(masks) if masks else None), call("summary")


def _as_arrays(value: Any, space: Space[Any], what: str) -> Any:
    """Copy a value of a space, with an array for each leaf. An environment may reuse its own arrays."""
    arrays = []
    for route, leaf in leaves(space):
        x, shape = pick_numbers(value, route, what), leaf.shape or ()
        if x.shape != shape and not x.size == np.prod(shape) == 1:
            raise UserError(f"{'/'.join([what, *map(str, route)])} has the shape {x.shape}, but its space says {shape}")
        arrays.append(x.reshape(shape).copy())
    return assemble(space, iter(arrays))


def _for_step(action: Any, space: Space[Any]) -> Any:
    """Give a result of `_as_arrays` the types of its space. A `Discrete` value is a plain integer."""
    typed = [(leaf, pick_numbers(action, route, "the action").astype(leaf.dtype)) for route, leaf in leaves(space)]
    return assemble(space, (x.item() if isinstance(leaf, spaces.Discrete) else x for leaf, x in typed))


def _stacked(values: Sequence[Any]) -> Any:
    return map_leaves(lambda *parts: np.stack(parts), *values)
