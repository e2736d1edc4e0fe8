"""The environments of one process, whose resets and steps are checked and turned into rows for the replay."""

import copy
import logging
import math
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rl_tools.config import EnvConfig
from rl_tools.envs.making import EnvSource, make_env
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.masks import FLAT_MASK, MASK, find_mask, read_mask
from trainkeel.errors import UserError, suggestion
from trainkeel.scopes import default_variable
from trainkeel.training import WorkerLost

log = logging.getLogger(__name__)
Calls = Mapping[int, tuple[Any, ...]]  # By an environment's number, the name of a method of Task and its arguments.
Row = dict[str, Any]  # Observations, the reward and the flags. A last row also has its summary as `episode`.
MAX_REWARD = float(np.finfo(np.float32).max)
REDUCE: dict[str, Any] = {"last": itemgetter(-1), "sum": sum, "mean": fmean, "max": max, "min": min}


@dataclass(frozen=True)
class EnvInfo:
    """What the trainer needs to know about an environment, which may live in another process."""

    observation_space: Space[Any]
    action_space: Space[Any]
    replayable: bool
    has_time_limit: bool
    fps: float


class Task:
    """An environment that returns rows.

    An episode of n actions has n + 1 rows. Nothing resets by itself, so the last row holds the true final observation.
    """

    def __init__(self, config: EnvConfig, source: EnvSource = None, render: bool = False) -> None:
        self.config = config
        self._borrowed = source is not None and not callable(source)  # The caller's own instance stays open.
        self.env, repeats = make_env(config, source, render)
        self._steps_per_action = 1 if repeats else config.action_repeat
        self._ahead: dict[int, tuple[Any, Any]] = {}  # The result of a reset that was made early, by its seed.
        self._may_warn_of_masks = config.action_masks

    def info(self) -> EnvInfo:
        env, config = self.env, self.config
        by_default = not config.single and env.metadata.get("replayable", True)
        limited = bool(config.time_limit or (env.spec and env.spec.max_episode_steps))
        fps = (env.metadata.get("render_fps") or 30) / self._steps_per_action
        replayable = by_default if config.replayable is None else config.replayable
        return EnvInfo(env.observation_space, env.action_space, replayable, limited, fps)

    def connect(self, observations: Observations | None, actions: Actions) -> None:
        """Say how to convert observations and actions. Without `observations`, rows hold none."""
        self._observations, self._actions = observations, actions

    def offers_masks(self, actions: Actions, seed: int) -> bool:
        """Say whether the episode with this seed starts with a usable action mask. The next `reset` continues it."""
        self._ahead = {seed: self._reset(seed)}
        if (mask := find_mask(*self._ahead[seed])) is None:
            return False
        try:
            read_mask(mask, actions)
        except UserError as error:
            self._may_warn_of_masks = False
            log.warning("%s, so it is ignored; fix it, or set env.action_masks=false", error)
            return False
        return True

    def _reset(self, seed: int) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise UserError("reset() must return (observation, info)")
        return result

    def reset(self, seed: int) -> Row:
        ahead, self._ahead = self._ahead, {}
        obs, self._last_info = ahead.get(seed) or self._reset(seed)
        self._return, self._length = 0.0, 0
        self._info_values: dict[str, list[float]] = {key: [] for key in self.config.log_info}
        return self._row(obs, 0.0, first=True, last=False, terminal=False)

    def step(self, action: Any) -> Row:
        """Repeat the networks' action [A] `action_repeat` times, and return the resulting row."""
        return self.apply(self._actions.for_env(action))

    def apply(self, action: Any) -> Row:
        """Repeat a value of the action space `action_repeat` times, and return the resulting row."""
        total, config = 0.0, self.config
        for repeat in range(self._steps_per_action):
            result = self.env.step(copy.deepcopy(action))  # An environment may change its argument.
            if len(result) != 5:
                raise UserError("step() must return (observation, reward, terminated, truncated, info)")
            obs, reward, terminated, truncated, self._last_info = result
            total += _number(reward, "the reward")
            self._record_info(self._last_info)
            if terminated or truncated:
                break
            if self._actions.masked and repeat + 1 < self._steps_per_action and not self._is_allowed(action, obs):
                break
        if not abs(total) <= MAX_REWARD:
            raise UserError(f"the reward is {total}; it must be finite in float32")
        self._return += total
        self._length += config.action_repeat
        last = bool(terminated or truncated) or self._length >= (config.time_limit or math.inf)
        row = self._row(obs, total, first=False, last=last, terminal=bool(terminated))
        return row | {"episode": self.summary()} if last else row

    def observed(self) -> tuple[Any, Any]:
        """Return the last observation as the environment gave it, and the action mask of its `info` or None."""
        return self._last_obs, find_mask(self._last_info)

    def summary(self) -> dict[str, float]:
        """Return the score, the length and the `env.log_info` values of the episode so far."""
        how = self.config.log_info
        info = {f"info/{key}": float(REDUCE[how[key]](values)) for key, values in self._info_values.items() if values}
        return {"score": self._return, "length": self._length, **info}

    def missing_info(self) -> list[str]:
        """Return a message for each key of `env.log_info` that the episode has not given so far."""
        known = [str(key) for key in self._last_info]
        return [f"{key}; {suggestion(key, known)}" for key, values in self._info_values.items() if not values]

    def frame(self) -> Any:
        """Return an RGB picture of the present state, or None if the environment draws none."""
        headless = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        # Without a driver, pygame prints that it finds no screen.
        with default_variable("SDL_VIDEODRIVER", "dummy") if headless else nullcontext():
            return self.env.render() if self.env.render_mode == "rgb_array" else None

    def close(self) -> None:
        if not self._borrowed:
            self.env.close()

    def _record_info(self, info: Mapping[str, Any]) -> None:
        for key, values in self._info_values.items():
            value: Any = info
            for part in [key] if key in info else key.split("/"):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                values.append(_number(value, f"env.log_info: {key}"))

    def _row(self, obs: Any, reward: float, first: bool, last: bool, terminal: bool) -> Row:
        self._last_obs = obs
        arrays = self._observations.convert(obs, self._observations.inputs) if self._observations else {}
        if self._actions.masked:
            arrays[FLAT_MASK] = self._mask(obs, last)
        elif self._may_warn_of_masks and self._actions.classes and find_mask(obs, self._last_info) is not None:
            self._may_warn_of_masks = False
            _warn_of_ignored_masks()
        flags = {"is_first": np.bool_(first), "is_last": np.bool_(last), "is_terminal": np.bool_(terminal)}
        return {**{name: x[0] for name, x in arrays.items()}, "reward": np.float32(reward), **flags}

    def _mask(self, obs: Any, last: bool) -> NDArray[np.bool_]:
        """Return the present action mask, [1, discrete values]. An episode's last step need not give one."""
        mask = find_mask(obs, self._last_info)
        if mask is None and not last:
            raise UserError(f"the agent obeys {MASK}, but neither the observation nor info has one at this step")
        return (
            np.ones((1, sum(self._actions.classes)), bool) if mask is None else read_mask(mask, self._actions, 1, last)
        )

    def _is_allowed(self, action: Any, obs: Any) -> bool:
        """Say whether an action may be repeated in the state that it has led to."""
        chosen = self._actions.from_one(action)[self._actions.continuous :] > 0
        return bool(self._mask(obs, last=False)[0, chosen].all())


@cache
def _warn_of_ignored_masks() -> None:
    why = "this agent was trained without them, or the first reset gave none that fits"
    log.warning("the environment gives %s, which is ignored: %s; env.action_masks=false silences this", MASK, why)


class TaskGroup:
    """The numbered environments of one process. An error from one of them is raised again with its name."""

    def __init__(self, config: EnvConfig, source: EnvSource, render: bool, role: str) -> None:
        self.config, self.source, self.render, self.role = config, source, render, role
        self.tasks: dict[int, Task] = {}

    def name(self, numbers: Iterable[int]) -> str:
        return f"{self.role}environment {', '.join(map(str, numbers))} ({self.config.id})"

    def call(self, calls: Calls) -> dict[int, Any]:
        return {number: self._call(number, *call) for number, call in calls.items()}

    def _call(self, number: int, method: str, *arguments: Any) -> Any:
        name = self.name([number])
        try:
            if number not in self.tasks:
                self.tasks[number] = Task(self.config, self.source, self.render)
            return getattr(self.tasks[number], method)(*arguments)
        except UserError as error:
            if number not in self.tasks:  # The config is at fault, not this one environment.
                raise
            raise UserError(f"{name}: {error}") from None
        except Exception as error:
            is_copy = number not in self.tasks and (number or self.role)
            hint = "; if there can be only one, set env.single=true" if is_copy else ""
            # The agent is intact, and the loop saves it before it raises a WorkerLost, even during an evaluation.
            failure = WorkerLost(f"{name} raised {type(error).__name__}: {error}{hint}")
            failure.add_note(traceback.format_exc().rstrip())  # Unlike a cause, a note survives the pipe.
            raise failure from None

    def close(self) -> None:
        while self.tasks:
            number, task = self.tasks.popitem()
            try:
                task.close()
            except Exception as error:  # The others must still be closed, and the first failure must stay visible.
                log.warning("environment %d did not close: %s", number, error)


def _number(value: Any, what: str) -> float:
    if np.ma.is_masked(value):
        raise UserError(f"{what} is masked, so it is not a number")
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{what} is {str(value)[:40]!r}, not one number") from None
