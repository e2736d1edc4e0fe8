"""Memory Maze: finding coloured targets again in a random maze, seen in the first person."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

import gymnasium as gym

from rl_tools.suites._base import Frame, Observation, SuiteEnv, check_name, image_space
from rl_tools.suites._opengl import prepare_mujoco
from trainkeel.errors import import_extra

SIZE = 64
ACTIONS = 6
FRAME_RATE = 4


def make(task: str = "9x9", action_repeat: int = 1, render_mode: str | None = None) -> gym.Env[Observation, Any]:
    """Make a maze. The border of `image` has the colour of the target to find.

    Args:
        task: `9x9`, `11x11`, `13x13` or `15x15`.
        action_repeat: The number of frames for which each action is held.
        render_mode: `rgb_array` to allow `render`, or None.
    """
    check_name("Memory Maze task", task, ("9x9", "11x11", "13x13", "15x15"))
    prepare_mujoco("memory_maze", "memory-maze", draws=True)
    logging.getLogger("absl").addFilter(_is_worth_logging)
    return _Maze(partial(getattr(_tasks(), f"memory_maze_{task}"), image_only_obs=True), action_repeat, render_mode)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out the warning that dm_control gives at every reset, about a ball that is at rest anyway."""
    return "Cannot set velocity on Entity with no free joint" not in str(record.msg)


@cache
def _tasks() -> ModuleType:
    """Import `memory_maze.tasks` without running the package's `__init__`, which needs the old `gym`."""
    if "memory_maze" in sys.modules or (spec := find_spec("memory_maze")) is None:
        return import_extra("memory_maze.tasks", "rl-tools", "memory-maze")
    sys.modules["memory_maze"] = module_from_spec(spec)
    try:
        return import_extra("memory_maze.tasks", "rl-tools", "memory-maze")
    finally:  # A later import by other code must get the whole package.
        for name in [name for name in sys.modules if name.partition(".")[0] == "memory_maze"]:
            del sys.modules[name]


class _Maze(SuiteEnv):
    def __init__(self, build: Callable[..., Any], action_repeat: int, render_mode: str | None) -> None:
        super().__init__(action_repeat, render_mode, fps=FRAME_RATE)
        self._build = build
        self._env: Any = None
        self.observation_space, self.action_space = image_space(SIZE), gym.spaces.Discrete(ACTIONS)

    def _start(self, seed: int) -> None:
        self.close()
        self._env = self._build(seed=seed)  # The generator of layouts takes a seed only when it is built.
        self._image = self._env.reset().observation

    def _advance(self, action: Any) -> Frame:
        step = self._env.step(int(action))
        self._image = step.observation
        return Frame(step.reward, step.last() and step.discount == 0, step.last() and step.discount > 0)

    def close(self) -> None:
        if self._env is not None:
            self._env.physics.free()
            self._env = None
