import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest

import rl_tools
from rl_tools.catch import Catch
from rl_tools.commands import play
from trainkeel import UserError


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    out = tmp_path_factory.mktemp("catch")
    rl_tools.train(out, preset="tiny", overrides=["env.id=rl_tools.catch:Catch", "run.steps=2", "eval.open_loop=0"])
    return out


def test_frames_are_what_the_environment_drew(agent):
    drawn = []

    class Watched(Catch):
        def reset(self, **options):
            drawn.append((start := super().reset(**options))[0])
            return start

        def step(self, action):
            drawn.append((outcome := super().step(action))[0])
            return outcome

    recorded = rl_tools.record(agent, episodes=3, env=lambda: Watched(render_mode="rgb_array"))
    assert recorded["images"].dtype == np.uint8 and np.array_equal(recorded["images"], drawn[-30:])
    assert recorded["episode"].tolist() == [0] * 10 + [1] * 10 + [2] * 10
    assert recorded["returns"] == rl_tools.play(agent, episodes=3)["returns"]
    small = rl_tools.record(agent, episodes=3, image_size=(8, 16))["images"]
    assert small.shape == (30, 8, 16, 3) and small.mean() == pytest.approx(recorded["images"].mean(), rel=0.1)


def test_mistakes_are_named(agent, monkeypatch):
    for options in ({"episodes": 0}, {"image_size": (8, 0)}):
        with pytest.raises(UserError, match="at least 1"):
            rl_tools.record(agent, **options)
    monkeypatch.setattr(play, "MAX_RECORDED_BYTES", 10_000)
    with pytest.raises(UserError, match="lower episodes or image_size"):
        rl_tools.record(agent)


def test_frames_outside_the_range_of_pixels_are_reported_once(agent, caplog):
    class Signed(gym.Wrapper):
        def render(self):
            return np.linspace(-1, 1, 48).reshape(4, 4, 3)

    rl_tools.record(agent, env=lambda: Signed(Catch(render_mode="rgb_array")))
    assert caplog.text.count("values from -1 to 1, which are clipped") == 1


def test_a_video_replaces_nothing_that_the_run_owns_or_reads(agent, tmp_path):
    (maze := tmp_path / "maze.gif").write_bytes(b"mine")
    with pytest.raises(UserError, match="is an input"):
        rl_tools.play(agent, maze, overrides={"env.kwargs.maze": str(maze)}, env=lambda maze: Catch())
    with pytest.raises(UserError, match="belongs to the run"):
        rl_tools.play(agent, agent / "media/open_loop/00000002.gif")


def test_an_mp4_is_written_through_a_link(agent, tmp_path):
    (link := tmp_path / "latest.mp4").symlink_to("film.mp4")
    rl_tools.play(agent, link)
    assert link.is_symlink() and imageio_ffmpeg.count_frames_and_secs(tmp_path / "film.mp4")[0] == 10
