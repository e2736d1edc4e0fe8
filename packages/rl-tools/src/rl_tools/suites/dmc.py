"""The DeepMind Control Suite, with DMC-Subtle."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rl_tools.suites._base import Frame, Observation, SuiteEnv, check_name, image_space, vector_space
from rl_tools.suites._opengl import prepare_mujoco
from rl_tools.suites._subtle import SUBTLE, shrink
from trainkeel.errors import UserError, import_extra

CAMERAS = {"quadruped": 2, "fish": 3}  # All other domains use camera 0.
VIDEO_SIZE = 240


def make(
    task: str = "cartpole_swingup",
    pixels: bool = False,
    action_repeat: int = 1,
    size: int = 64,
    camera: int | None = None,
    render_mode: str | None = None,
) -> gym.Env[Observation, Any]:
    """Make a control task.

    Args:
        task: The domain and task, such as `walker_walk` or `reacher_subtle`.
        pixels: Whether to observe `image` instead of the state vectors.
        action_repeat: The number of frames for which each action is held.
        size: The side of the image, in pixels.
        camera: The number of the camera. The default depends on the domain.
        render_mode: `rgb_array` to allow `render`, or None.
    """
    # Escape sends its terrain to the graphics context at each reset, whether or not anything is drawn.
    prepare_mujoco("dm_control", "dmc", draws=pixels or render_mode is not None or task == "quadruped_escape")
    suite = import_extra("dm_control.suite", "rl-tools", "dmc")
    adapter = import_extra("shimmy.dm_control_compatibility", "rl-tools", "dmc")
    tasks = {f"{domain}_{name}": (domain, name) for domain, name in suite.ALL_TASKS}
    tasks |= {name: (subtle.domain, subtle.task) for name, subtle in SUBTLE.items()}
    check_name("DMC task", task, tasks)
    domain, name = tasks[task]
    env = suite.load(domain, name, task_kwargs={"random": 0})  # The LQR tasks sample their model here.
    if task in SUBTLE:
        shrink(env, SUBTLE[task])
    camera = CAMERAS.get(domain, 0) if camera is None else camera
    if camera not in range(-1, env.physics.model.ncam):
        raise UserError(f"camera={camera}: {task} has the cameras 0 to {env.physics.model.ncam - 1}")
    return _Control(adapter.DmControlCompatibilityV0(env), pixels, action_repeat, size, camera, render_mode)


class _Control(SuiteEnv):
    def __init__(
        self, env: Any, pixels: bool, action_repeat: int, size: int, camera: int, render_mode: str | None
    ) -> None:
        super().__init__(action_repeat, render_mode, fps=1 / env.dt)
        self._env, self._pixels, self._size, self._camera = env, pixels, size, camera
        self.physics, self._closed = env.physics, False
        shapes = {key: space.shape or (1,) for key, space in env.observation_space.items()}
        self.observation_space = image_space(size) if pixels else vector_space(shapes)
        self.action_space = gym.spaces.Box(np.float32(env.action_space.low), np.float32(env.action_space.high))
        buffer = self.physics.model.vis.global_
        buffer.offwidth, buffer.offheight = max(buffer.offwidth, size), max(buffer.offheight, size)

    def _start(self, seed: int) -> None:
        self._state, _ = self._env.reset(seed=seed)

    def _advance(self, action: Any) -> Frame:
        self._state, reward, terminated, truncated, _ = self._env.step(action)
        return Frame(reward, terminated, truncated)

    def _observe(self) -> Observation:
        if self._pixels:
            return {"image": self._draw(self._size)}
        return {key: np.array(self._state[key], np.float32, ndmin=1) for key in sorted(self._state)}

    def _draw(self, size: int = VIDEO_SIZE) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.physics.render(size, size, self._camera))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._env.close()
