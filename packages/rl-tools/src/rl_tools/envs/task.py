"""One environment as a source of rows."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import Space

from rl_tools.config import EnvConfig
from rl_tools.envs.making import EnvSource, make_env
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from trainkeel.errors import UserError, suggestion

Row = dict[str, Any]  # Observations, reward and flags; on a last row also `episode`, its summary.
MAX_REWARD = float(np.finfo(np.float32).max)
REDUCE: dict[str, Callable[[list[float]], float]] = {
    "last": itemgetter(-1),
    "sum": sum,
    "mean": fmean,
    "max": max,
    "min": min,
}


@dataclass(frozen=True)
class About:
    observation_space: Space[Any]
    action_space: Space[Any]
    replayable: bool
    has_time_limit: bool
    fps: float


class Task:
    """An episode of n actions is n + 1 rows. Nothing resets by itself, so the last holds the true final observation."""

    def __init__(self, config: EnvConfig, source: EnvSource = None, render: bool = False) -> None:
        self.config, self._borrowed = config, source is not None and not callable(source)
        self.env, repeats = make_env(config, source, render)
        self._calls = 1 if repeats else config.action_repeat

    def about(self) -> About:
        env, config = self.env, self.config
        says = not config.single and env.metadata.get("replayable", True)
        limited = bool(config.time_limit or (env.spec and env.spec.max_episode_steps))
        fps = (env.metadata.get("render_fps") or 30) / self._calls
        replayable = says if config.replayable is None else config.replayable
        return About(env.observation_space, env.action_space, replayable, limited, fps)

    def connect(self, observations: Observations, actions: Actions) -> None:
        self._observations, self._actions = observations, actions

    def reset(self, seed: int) -> Row:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise UserError("reset() must return (observation, info)")
        self._return, self._length = 0.0, 0
        self._info: dict[str, list[float]] = {key: [] for key in self.config.log_info}
        return self._row(result[0], 0.0, True, False, False)

    def step(self, action: Any) -> Row:
        """Take the networks' action [A], `action_repeat` times."""
        total, config = 0.0, self.config
        for _ in range(self._calls):
            result = self.env.step(self._actions.for_env(action))
            if len(result) != 5:
                raise UserError("step() must return (observation, reward, terminated, truncated, info)")
            obs, reward, terminated, truncated, self._last_info = result
            total += _number(reward, "the reward")
            self._note(self._last_info)
            if terminated or truncated:
                break
        if not abs(total) <= MAX_REWARD:
            raise UserError(f"the reward is {total}; it must be finite in float32")
        self._return, self._length = self._return + total, self._length + config.action_repeat
        last = bool(terminated or truncated) or self._length >= (config.time_limit or math.inf)
        row = self._row(obs, total, False, last, bool(terminated))
        return row | {"episode": self.summary()} if last else row

    def summary(self) -> dict[str, float]:
        """Of the episode so far."""
        chosen = self.config.log_info
        info = {f"info/{key}": float(REDUCE[chosen[key]](values)) for key, values in self._info.items() if values}
        return {"score": self._return, "length": self._length, **info}

    def missing_info(self) -> list[str]:
        """A line about each key of `env.log_info` that the episode so far did not give."""
        known = [str(key) for key in self._last_info]
        return [f"{key}; {suggestion(key, known)}" for key, values in self._info.items() if not values]

    def frame(self) -> Any:
        """An RGB picture of the present state, or None if the environment draws none."""
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Else pygame looks for a screen, and prints an error.
        return self.env.render() if self.env.render_mode == "rgb_array" else None

    def close(self) -> None:
        if not self._borrowed:
            self.env.close()

    def _note(self, info: Mapping[str, Any]) -> None:
        for key, values in self._info.items():
            value: Any = info
            for part in [key] if key in info else key.split("/"):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                values.append(_number(value, f"env.log_info: {key}"))

    def _row(self, obs: Any, reward: float, first: bool, last: bool, terminal: bool) -> Row:
        arrays = self._observations.convert(obs, self._observations.inputs)
        flags = {"is_first": np.bool_(first), "is_last": np.bool_(last), "is_terminal": np.bool_(terminal)}
        return {**{name: x[0] for name, x in arrays.items()}, "reward": np.float32(reward), **flags}


def _number(value: Any, what: str) -> float:
    if np.ma.is_masked(value):
        raise UserError(f"{what} is masked, and so is no number")
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{what} is {str(value)[:40]!r}, not one number") from None
