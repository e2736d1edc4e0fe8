"""What the suites share: seeding, action repeat and checks of their keywords."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from trainkeel.errors import UserError, suggestion

Observation = dict[str, NDArray[Any]]


class Frame(NamedTuple):
    """The outcome of one step of a simulator."""

    reward: float
    terminated: bool
    truncated: bool
    scores: tuple[float, ...] = ()


class SuiteEnv(gym.Env[Observation, Any], ABC):
    """Repeats each action and then observes once. Episodes depend only on the seed and the actions."""

    _image: NDArray[np.uint8]

    def __init__(self, action_repeat: int, render_mode: str | None, fps: float, scores: Iterable[str] = ()) -> None:
        check_count("action_repeat", action_repeat)
        if render_mode not in (None, "rgb_array"):
            raise UserError(f"render_mode={render_mode}: the suites only have rgb_array")
        self.action_repeat, self.render_mode, self._score_names = action_repeat, render_mode, tuple(scores)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps / action_repeat, "replayable": True}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._start(int(self.np_random.integers(2**31)))  # Most simulators take no larger seed.
        return self._observe(), dict.fromkeys(self._score_names, 0.0)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Repeat the action. The rewards add up, and each score in `info` is its largest value over the repeats."""
        reward, info = 0.0, dict.fromkeys(self._score_names, 0.0)
        for _ in range(self.action_repeat):
            frame = self._advance(action)
            reward += float(frame.reward)
            info = {name: max(info[name], float(score)) for name, score in zip(info, frame.scores, strict=True)}
            if frame.terminated or frame.truncated:
                break
        return self._observe(), reward, bool(frame.terminated), bool(frame.truncated), info

    def render(self) -> Any:
        return self._draw() if self.render_mode else None

    @abstractmethod
    def _start(self, seed: int) -> None:
        """Start an episode that depends only on the seed."""

    @abstractmethod
    def _advance(self, action: Any) -> Frame:
        """Simulate one frame."""

    def _observe(self) -> Observation:
        return {"image": self._draw()}

    def _draw(self) -> NDArray[np.uint8]:
        """Return a picture of the present state, without changing the episode.

        By default it is a copy of `_image`, the last one that the simulator drew.
        """
        return np.array(self._image, order="C")


def image_space(size: int) -> gym.Space[Any]:
    check_count("size", size)
    return gym.spaces.Dict({"image": gym.spaces.Box(0, 255, (size, size, 3), np.uint8)})


def vector_space(shapes: dict[str, tuple[int, ...]]) -> gym.Space[Any]:
    """Return a space of float vectors, sorted by key, which is the order that an encoder's weights expect."""
    return gym.spaces.Dict({key: gym.spaces.Box(-np.inf, np.inf, shapes[key], np.float32) for key in sorted(shapes)})


def check_count(key: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UserError(f"{key}={value!r}: expected a whole number of at least {least}")


def check_name(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise UserError(f"unknown {what} {name}; {suggestion(str(name), sorted(known))}")
