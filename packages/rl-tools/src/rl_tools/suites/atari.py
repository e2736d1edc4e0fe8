"""Atari 2600 games, with the settings of the Atari 100k benchmark as the defaults."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from rl_tools.suites._base import Frame, Observation, SuiteEnv, check_count, check_name, image_space
from trainkeel.errors import import_extra

NOOP = 0


def make(
    task: str,
    action_repeat: int = 4,
    size: int = 64,
    noops: int = 30,
    sticky: bool = False,
    all_actions: bool = False,
    render_mode: str | None = None,
) -> gym.Env[Observation, Any]:
    """Make an Atari game. A lost life does not end the episode, and rewards are not clipped.

    Args:
        task: The game, such as `pong` or `bank_heist`.
        action_repeat: The number of frames for which each action is held.
        size: The side of the image, in pixels.
        noops: An episode starts after up to this many idle frames.
        sticky: Whether the console keeps the previous action in a quarter of the frames.
        all_actions: Whether to offer all 18 actions, instead of those that the game uses.
        render_mode: `rgb_array` to allow `render`, or None.
    """
    ale = import_extra("ale_py", "rl-tools", "atari")
    game = "jamesbond" if task == "james_bond" else task
    # The names come from the registry, because the folder of ROMs also holds two-player games that cannot be loaded.
    check_name("Atari game", game, {spec.kwargs["game"] for spec in gym.registry.values() if spec.namespace == "ALE"})
    check_count("noops", noops, least=0)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # Otherwise each environment prints a banner.
    env = ale.AtariEnv(game, frameskip=1, repeat_action_probability=0.25 * sticky, full_action_space=all_actions)
    return _Atari(env, action_repeat, size, noops, render_mode)


class _Atari(SuiteEnv):
    """Dreamer's preprocessing. Gymnasium's AtariPreprocessing needs OpenCV, and resizes with another filter."""

    def __init__(self, env: Any, action_repeat: int, size: int, noops: int, render_mode: str | None) -> None:
        super().__init__(action_repeat, render_mode, fps=60)
        self._env, self._size, self._noops = env, size, noops
        self._screens: deque[NDArray[np.uint8]] = deque(maxlen=2)
        self.observation_space, self.action_space = image_space(size), env.action_space

    def _start(self, seed: int) -> None:
        self._env.reset(seed=seed)
        for _ in range(self.np_random.integers(self._noops + 1)):
            self._env.ale.act(NOOP)
            if self._env.ale.game_over():
                self._env.reset()
        self._screens.extend([self._env.ale.getScreenRGB()] * 2)

    def _advance(self, action: Any) -> Frame:
        screen, reward, terminated, truncated, _ = self._env.step(int(action))
        self._screens.append(screen)
        return Frame(reward, terminated, truncated)

    def _observe(self) -> Observation:
        image = PIL.Image.fromarray(self._draw()).resize((self._size, self._size), PIL.Image.Resampling.BILINEAR)
        return {"image": np.array(image)}

    def _draw(self) -> NDArray[np.uint8]:
        # Games draw some objects in every other frame only.
        return np.asarray(np.maximum(self._screens[0], self._screens[1]))
