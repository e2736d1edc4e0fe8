"""Small environments of the kinds that users bring."""

import ctypes
import os
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Echo(gym.Env):
    """Observes [the last action, the step, a number of the episode's]; the reward is the step."""

    observation_space = spaces.Box(-99, 99, (3,))
    action_space = spaces.Discrete(5, start=-2)

    def __init__(self, ends=None, fails=None, replayable=True):
        self.ends, self.fails, self.metadata = ends, fails, {"replayable": replayable}
        self.steps = self.closed = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.number = 0, np.random.default_rng().random() if self.fails == "seed" else self.np_random.random()
        return np.float32([0, 0, self.number]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.t == 3 and self.fails == "raise":
            raise OSError("the arm is stuck")
        if self.t == 3 and self.fails == "exit":
            os._exit(7)
        obs = {"nan": [np.nan, 0, 0], "shape": [0, 0]}.get(self.fails, [action, self.t, self.number])
        reward = np.inf if self.fails == "reward" else self.t
        return np.float32(obs), reward, self.t == self.ends, False, {"t": self.t, "arm": {"force": -self.t}}

    def close(self):
        self.closed += 1


gym.register("Echo-v0", Echo, max_episode_steps=6)


class Hanging(Echo):
    """At step number `at` it starts a program, notes both processes, and hangs without releasing Python's lock."""

    def __init__(self, folder, at):
        super().__init__(ends=4)
        self.folder, self.at = Path(folder), at

    def step(self, action):
        if self.steps == self.at and not any(self.folder.glob("hung_*")):
            program = subprocess.Popen(["sleep", "600"])
            (self.folder / f"hung_{os.getpid()}_{program.pid}").touch()
            ctypes.PyDLL(None).sleep(600)
        return super().step(action)


class Robot(gym.Env):
    """Nested spaces of every kind, with a channels-first camera and a depth image of another size."""

    observation_space = spaces.Dict(
        {
            "cameras": spaces.Dict(
                {"rgb": spaces.Box(0, 255, (3, 30, 40), np.uint8), "depth": spaces.Box(0, np.inf, (20, 24))}
            ),
            "joints": spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=1)]),
            "policy": spaces.MultiDiscrete([2, 3]),
            "switches": spaces.MultiBinary(2),
            "log_time": spaces.Box(0, 1, ()),
        }
    )
    action_space = spaces.Dict(
        {
            "torque": spaces.Box(np.float32([-2, 0]), np.float32([2, 0.1])),
            "tools": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 5]), spaces.MultiBinary(2)]),
            "gear": spaces.Box(1, 4, (), np.int64),
        }
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self._observe(), np.array([action["torque"][0]]), False, False, {}

    def _observe(self):
        obs = self.observation_space.sample()
        obs["cameras"]["depth"][0, :2] = np.inf, np.nan
        return obs


class Fixed(gym.Env):
    """Draws from any observation space."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, True, False, {}


class Bandit(gym.Env):
    """One step, in which the action should match the observation."""

    observation_space = spaces.Discrete(2)

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        return self.side, 1 - abs(np.sum(action) - self.side), True, False, {}


class Doors(gym.Env):
    """Two of four doors are open, and which ones is observed. A closed door pays most, but trying one is an error."""

    action_space = spaces.Discrete(4)

    def __init__(self, where="info", strict=True):
        self.where, self.strict = where, strict
        seen = spaces.Box(0, 1, (4,))
        masked = spaces.Dict({"doors": seen, "action_mask": spaces.MultiBinary(4)})
        self.observation_space = masked if where == "observation" else seen
        self.resets = self.violations = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets = 0, self.resets + 1
        return self._observe()

    def step(self, action):
        assert self.open[action] or not self.strict, "a closed door was tried"
        self.violations += not self.open[action]
        reward = action if self.open[action] else 9
        self.t += 1
        obs, info = self._observe()
        return obs, reward, self.t == 8, False, info

    def _observe(self):
        self.open = np.int8([1, 0, 1, 0] if self.t % 2 else [0, 1, 0, 1])
        mask = self.open * (self.t < 8)  # As in many games, nothing is allowed at the end.
        if self.where == "observation":
            return {"doors": np.float32(self.open), "action_mask": mask}, {}
        return np.float32(self.open), {"action_mask": mask}


class Slider(gym.Env):
    """A point that each action moves along a line, in units of `unit`. The reward is its nearness to 0."""

    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, unit=1.0):
        self.unit, self.observation_space = unit, spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-3, 3), 0
        return np.float32([self.x * self.unit]), {}

    def step(self, action):
        self.x, self.t = self.x + 0.5 * action[0], self.t + 1
        return np.float32([self.x * self.unit]), -abs(self.x) * self.unit, False, self.t == 10, {}
