"""Crafter, an open-world survival game with 22 achievements."""

from typing import Any

import gymnasium as gym

from rl_tools.suites._base import Frame, Observation, SuiteEnv, check_count, check_name, image_space
from trainkeel.errors import import_extra

TILES = 9  # The number of tiles along each side of the picture.


def make(
    task: str = "reward", action_repeat: int = 1, size: int = 64, render_mode: str | None = None
) -> gym.Env[Observation, Any]:
    """Make Crafter. In `info`, `achievement_<name>` is 1 once the episode has unlocked it.

    Args:
        task: `reward` or `noreward`.
        action_repeat: The number of frames for which each action is held.
        size: The side of the image, in pixels.
        render_mode: `rgb_array` to allow `render`, or None.
    """
    check_name("Crafter task", task, ("reward", "noreward"))
    check_count("size", size, least=TILES)
    crafter = import_extra("crafter", "rl-tools", "crafter")
    env = crafter.Env(size=size, reward=task == "reward", seed=0)
    # Crafter picks a creature to remove from a set, whose order follows memory addresses. Sorting makes it repeat.
    balance = env._balance_chunk
    env._balance_chunk = lambda chunk, objects: balance(chunk, sorted(objects, key=lambda item: tuple(item.pos)))
    return _Crafter(env, crafter.constants.achievements, action_repeat, size, render_mode)


class _Crafter(SuiteEnv):
    def __init__(
        self, env: Any, achievements: list[str], action_repeat: int, size: int, render_mode: str | None
    ) -> None:
        super().__init__(action_repeat, render_mode, fps=5, scores=(f"achievement_{name}" for name in achievements))
        self._env, self._achievements = env, achievements
        self.observation_space, self.action_space = image_space(size), gym.spaces.Discrete(env.action_space.n)

    def _start(self, seed: int) -> None:
        self._env._seed, self._env._episode = seed, 0  # The world is generated from these two.
        self._image = self._env.reset()

    def _advance(self, action: Any) -> Frame:
        # `render` reuses this image, because drawing the night's noise again would consume the world's random numbers.
        self._image, reward, done, info = self._env.step(int(action))
        dead = info["discount"] == 0
        unlocked = tuple(info["achievements"][name] > 0 for name in self._achievements)
        return Frame(reward, dead, done and not dead, unlocked)
