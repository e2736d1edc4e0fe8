"""The tests that step a suite skip unless its extra is installed; the others always run."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import PIL.Image
import pytest

from rl_tools.suites import _opengl
from rl_tools.suites._base import Frame, SuiteEnv
from trainkeel import UserError

SUITES = {  # The package that it needs, its extra, and a task.
    "atari": ("ale_py", "atari", "pong"),
    "crafter": ("crafter", "crafter", "reward"),
    "dmc": ("dm_control", "dmc", "walker_walk"),
    "memory_maze": ("memory_maze", "memory-maze", "9x9"),
    "metaworld": ("metaworld", "metaworld", "reach"),
}
linux = pytest.mark.skipif(sys.platform != "linux", reason="the backend is chosen on Linux only")


def factory(suite):
    return import_module(f"rl_tools.suites.{suite}").make


def need(suite):
    # Not `importorskip`: importing a suite before its factory does would settle MuJoCo's backend.
    if find_spec(SUITES[suite][0]) is None:
        pytest.skip(f"needs the extra {SUITES[suite][1]}")


@pytest.fixture
def make(request):
    def make(suite, task=None, **kwargs):
        need(suite)
        env = factory(suite)(task or SUITES[suite][2], **kwargs)
        request.addfinalizer(env.close)
        return env

    return make


def play(env, seed, steps, render=False):
    """The reset's result, then each step's, under random actions."""
    env.action_space.seed(seed)
    results = [env.reset(seed=seed)]
    for _ in range(steps):
        results.append(env.step(env.action_space.sample()))
        if render:
            env.render()
        if any(results[-1][2:4]):
            break
    return results


class Countdown(SuiteEnv):
    """Five frames that pay 1 to 5, with a success in the first."""

    observed = 0

    def _start(self, seed):
        self.frame = 0

    def _advance(self, action):
        self.frame += 1
        return Frame(self.frame, self.frame == 5, False, (self.frame == 1,))

    def _observe(self):
        self.observed += 1
        return {"frame": self.frame}

    def _draw(self):
        raise AssertionError("nothing asked for a picture")


def test_a_repeat_sums_rewards_keeps_a_success_and_stops_at_the_end():
    env = Countdown(3, None, fps=30, scores=["success"])
    assert env.reset(seed=2**62) == ({"frame": 0}, {"success": 0})
    assert env.step(0) == ({"frame": 3}, 6, False, False, {"success": 1})
    assert env.step(0) == ({"frame": 5}, 9, True, False, {"success": 0})
    assert (env.observed, env.render()) == (3, None)


@pytest.mark.parametrize(("repeat", "mode", "key"), [(0, None, "repeat=0"), (1.5, None, "1.5"), (1, "human", "human")])
def test_bad_keywords_are_named(repeat, mode, key):
    with pytest.raises(UserError, match=key):
        Countdown(repeat, mode, fps=30)


@pytest.mark.parametrize("suite", SUITES)
def test_a_missing_suite_names_its_extra(suite, monkeypatch):
    package, extra, task = SUITES[suite]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"^{package} is not installed; for the extra {extra}, run: pip install "):
        factory(suite)(task)


@pytest.mark.parametrize(
    ("suite", "typed", "meant"),
    [
        ("atari", "bankheist", "bank_heist"),
        ("crafter", "no_reward", "noreward"),
        ("dmc", "walker-walk", "walker_walk"),
        ("memory_maze", "9X9", "9x9"),
        ("metaworld", "door_open", "door-open"),
    ],
)
def test_an_unknown_task_gets_a_suggestion(suite, typed, meant):
    if suite not in ("crafter", "memory_maze"):  # These two have a fixed list.
        need(suite)
    with pytest.raises(UserError, match=f"{typed}; did you mean {meant}"):
        factory(suite)(typed)


@pytest.fixture
def mujoco_with(tmp_path, monkeypatch):
    """Installs a stand-in for MuJoCo that can draw with the given backends only."""

    def install(*backends):
        source = f"import os\nassert os.environ['MUJOCO_GL'] in {backends}\n"
        (tmp_path / "mujoco.py").write_text(source + "from unittest.mock import Mock\nGLContext = lambda *_: Mock()\n")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("MUJOCO_GL", "")
    monkeypatch.setitem(sys.modules, "triton", None)
    _opengl._works.cache_clear()
    yield install
    _opengl._works.cache_clear()


@linux
@pytest.mark.parametrize(("asked", "chosen"), [("", "osmesa"), ("glfw", "glfw")])
def test_the_first_backend_that_works_is_chosen_unless_one_is_set(mujoco_with, asked, chosen):
    mujoco_with("osmesa", "glfw")
    os.environ["MUJOCO_GL"] = asked
    _opengl.prepare_mujoco("mujoco", "dmc", draws=True)
    assert os.environ["MUJOCO_GL"] == chosen


@linux
def test_without_a_backend_only_drawing_is_refused(mujoco_with):
    mujoco_with()
    _opengl.prepare_mujoco("mujoco", "dmc", draws=False)
    assert os.environ["MUJOCO_GL"] == "disable"
    with pytest.raises(UserError, match=r"cannot draw.*libosmesa6"):
        _opengl.prepare_mujoco("mujoco", "dmc", draws=True)


@pytest.mark.parametrize(
    ("suite", "kwargs", "steps"),
    [
        ("atari", {"sticky": True}, 60),
        ("crafter", {}, 300),
        ("dmc", {"pixels": True}, 2),
        ("memory_maze", {}, 2),
        ("metaworld", {}, 1),
    ],
)
def test_a_seed_repeats_an_episode_whatever_happened_before_or_beside(make, suite, kwargs, steps):
    env, other = (make(suite, render_mode="rgb_array", **kwargs) for _ in range(2))
    first, different = play(env, 2**62, steps), play(other, 1, steps)
    np.testing.assert_equal(play(other, 2**62, steps, render=True), first)
    other.close()
    np.testing.assert_equal(play(env, 1, steps), different)
    assert env.metadata["replayable"] and not np.array_equal(first[-1][0]["image"], different[-1][0]["image"])
    assert all(result[0] in env.observation_space for result in first)
    assert {key: space.shape for key, space in env.observation_space.items()} == {"image": (64, 64, 3)}
    assert env.render().dtype == np.uint8 and env.render().shape[2] == 3 and env.render().std() > 0


def test_dmc_state_follows_dm_control_to_its_time_limit(make):
    env = make("dmc", action_repeat=2)
    env.reset(seed=0)
    plain = import_module("dm_control.suite").load("walker", "walk")
    plain.reset()
    plain.physics.set_state(env.physics.get_state())
    plain.physics.forward()
    action = np.full(6, 0.5, np.float32)
    (observation, reward, *_), frames = env.step(action), [plain.step(action) for _ in range(2)]
    assert list(observation) == list(env.observation_space) == ["height", "orientations", "velocity"]
    assert observation in env.observation_space and reward == pytest.approx(frames[0].reward + frames[1].reward)
    np.testing.assert_allclose(observation["velocity"], frames[1].observation["velocity"], atol=1e-3)
    episode = play(env, 0, 600)
    assert (len(episode), episode[-1][2:4]) == (501, (False, True))


@pytest.mark.parametrize(
    ("task", "table", "name", "size"),
    [
        ("ball_in_cup_catch_subtle", "geom_size", "ball", 0.025 / 12),
        ("cartpole_swingup_subtle", "geom_size", "pole_1", 0.045 / 20),
        ("finger_turn_subtle", "site_size", "target", 0.03 / 2),
        ("point_mass_subtle", "geom_size", "target", 0.015 / 6),
        ("reacher_subtle", "geom_size", "target", 0.015 / 3),
    ],
)
def test_subtle_tasks_shrink_their_object(make, task, table, name, size):
    env = make("dmc", task)
    play(env, 0, 1)
    assert getattr(env.physics.named.model, table)[name, 0] == pytest.approx(size)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(("backend", "pixels"), [("disable", False), ("osmesa", True)])
def test_an_optimizer_can_be_built_after_dmc(backend, pixels):
    need("dmc")
    code = (
        f"from rl_tools.suites.dmc import make; make('cartpole_swingup', pixels={pixels}).reset();"
        "import torch; torch.optim.Adam([torch.zeros(1)])"
    )
    clean = {key: value for key, value in os.environ.items() if key != "PYOPENGL_PLATFORM"}
    done = subprocess.run([sys.executable, "-c", code], env=clean | {"MUJOCO_GL": backend}, capture_output=True)
    if b"cannot draw" in done.stderr and pixels:
        pytest.skip("needs OSMesa")
    assert done.returncode == 0, done.stderr.decode()


def test_atari_pools_the_last_two_frames_and_ends_with_the_last_life(make):
    env = make("atari", "breakout", noops=0)
    plain = import_module("ale_py").AtariEnv("breakout", frameskip=1, repeat_action_probability=0)
    env.reset(seed=0)
    plain.reset(seed=0)
    over = False
    while not over:
        observation, reward, over, truncated, _ = env.step(1)
        frames = [plain.step(1) for _ in range(4)]
        assert (reward, over, truncated) == (sum(frame[1] for frame in frames), frames[-1][2], False)
        if not over:
            screen = PIL.Image.fromarray(np.maximum(frames[2][0], frames[3][0]))
            assert np.array_equal(observation["image"], screen.resize((64, 64), PIL.Image.Resampling.BILINEAR))
    assert plain.ale.lives() == 0


def test_crafter_reports_achievements_and_death(make):
    episode = play(make("crafter"), 0, 2000)
    *_, terminated, truncated, info = episode[-1]
    assert (terminated, truncated, len(info)) == (True, False, 22)
    assert set(info.values()) == {0, 1} and "achievement_collect_wood" in info


def test_metaworld_shows_its_goal_and_goes_on_after_a_success(make):
    env = make("metaworld", pixels=False, action_repeat=2)
    state = env.reset(seed=3)[0]["state"]
    assert not np.array_equal(state[-3:], make("metaworld", pixels=False).reset(seed=4)[0]["state"][-3:])
    rows = []
    for _ in range(250):
        observation, _, *ends, info = env.step(np.append(5 * (state[-3:] - state[:3]), 0).clip(-1, 1))
        state = observation["state"]
        rows.append((*ends, info["success"]))
    assert (rows[0], rows[-2], rows[-1]) == ((False, False, 0), (False, False, 1), (False, True, 1))
