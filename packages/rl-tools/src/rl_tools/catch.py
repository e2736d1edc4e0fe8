"""Catch, with the rules of bsuite (Osband et al., 2020). It is the example of a user's own environment.

Name it as `env.id=rl_tools.catch:Catch`. Stored configs hold that name, so this module must not move.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]


class Catch(gym.Env[Picture, np.int64]):
    """A ball falls from a random column. The reward is 1 if it lands on the paddle, and −1 otherwise."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, rows: int = 10, columns: int = 5, size: int = 32, render_mode: str | None = None) -> None:
        self.rows, self.columns, self.size, self.render_mode = rows, columns, size, render_mode
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(3)  # Left, stay, right.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Picture, dict[str, Any]]:
        super().reset(seed=seed)  # A run resumes bit for bit if all randomness comes from self.np_random.
        self.ball_row, self.ball_column = 0, int(self.np_random.integers(self.columns))
        self.paddle = self.columns // 2
        return self.render(), {}

    def step(self, action: np.int64) -> tuple[Picture, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.columns - 1)
        self.ball_row += 1
        landed, caught = self.ball_row == self.rows - 1, self.paddle == self.ball_column
        reward = (1.0 if caught else -1.0) if landed else 0.0
        return self.render(), reward, landed, False, {"caught": caught} if landed else {}

    def render(self) -> Picture:
        """Draw the ball and the paddle as white cells on black, as bsuite does."""
        picture = np.zeros((self.size, self.size, 3), np.uint8)
        height, width = self.size // self.rows, self.size // self.columns
        top, left = self.size % self.rows // 2, self.size % self.columns // 2
        for row, column in ((self.ball_row, self.ball_column), (self.rows - 1, self.paddle)):
            y, x = top + row * height, left + column * width
            picture[y : y + height, x : x + width] = 255
        return picture
