"""Meta-World v3: 50 tasks for a robot arm."""

from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rl_tools.suites._base import Frame, Observation, SuiteEnv, check_count, check_name, image_space, vector_space
from rl_tools.suites._opengl import prepare_mujoco
from trainkeel.errors import import_extra

CLOSE_UP = (0.75, 0.075, 0.7)  # Where published results from pixels put the camera `corner2`.


def make(
    task: str,
    pixels: bool = True,
    action_repeat: int = 1,
    size: int = 64,
    camera: str = "corner2",
    render_mode: str | None = None,
) -> gym.Env[Observation, Any]:
    """Make a Meta-World task.

    Each episode has a new goal, and continues after a success. `info["success"]` is 1 if any repeat of the action
    succeeded.

    Args:
        task: The task, such as `reach` or `door-open`.
        pixels: Whether to observe `image`. Otherwise the observation is `state`, which includes the goal.
        action_repeat: The number of frames for which each action is held.
        size: The side of the image, in pixels.
        camera: The name of the camera.
        render_mode: `rgb_array` to allow `render`, or None.
    """
    check_count("size", size)
    prepare_mujoco("metaworld", "metaworld", draws=pixels or render_mode is not None)
    classes = import_extra("metaworld.env_dict", "rl-tools", "metaworld").ALL_V3_ENVIRONMENTS
    name = str(task).removesuffix("-v3")
    check_name("Meta-World task", name, [key.removesuffix("-v3") for key in classes])
    env = classes[f"{name}-v3"](render_mode="rgb_array", camera_name=camera, width=size, height=size)
    check_name("camera", camera, [env.model.camera(i).name for i in range(env.model.ncam)])
    env.model.camera("corner2").pos = CLOSE_UP
    # Goals come from the environment's own generator and are observed. `set_task` would fix a single one.
    env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
    env._partially_observable = False
    del env.sawyer_observation_space  # It was cached with the goal clipped to zero.
    return _MetaWorld(env, pixels, action_repeat, size, camera == "corner2", render_mode)


class _MetaWorld(SuiteEnv):
    def __init__(
        self, env: Any, pixels: bool, action_repeat: int, size: int, upside_down: bool, render_mode: str | None
    ) -> None:
        super().__init__(action_repeat, render_mode, fps=1 / env.dt, scores=["success"])
        self._env, self._pixels, self._upside_down = env, pixels, upside_down
        self.observation_space = image_space(size) if pixels else vector_space({"state": env.observation_space.shape})
        self.action_space = env.action_space

    def _start(self, seed: int) -> None:
        self._env.seed(seed)  # Its `reset` ignores a seed.
        # `reset` places the goal's marker before it clears the last episode's state, which would shift the marker.
        import_module("mujoco").mj_resetData(self._env.model, self._env.data)
        self._state, _ = self._env.reset()

    def _advance(self, action: Any) -> Frame:
        self._state, reward, terminated, truncated, info = self._env.step(action)
        return Frame(reward, terminated, truncated, (info["success"],))

    def _observe(self) -> Observation:
        return {"image": self._draw()} if self._pixels else {"state": self._state.astype(np.float32)}

    def _draw(self) -> NDArray[np.uint8]:
        # Gymnasium draws in whichever context is current, which may be another environment's.
        if viewer := self._env.mujoco_renderer.viewer:
            viewer.make_context_current()
        image = self._env.render()
        return np.ascontiguousarray(image[::-1] if self._upside_down else image)

    def close(self) -> None:
        renderer = self._env.mujoco_renderer
        if viewer := renderer.viewer:
            # Left to the garbage collector, this would delete the textures of whichever context is current then.
            viewer.make_context_current()
            viewer.con.free()
            self._env.close()
            renderer.viewer = None
