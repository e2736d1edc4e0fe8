import numpy as np
import pytest

import rl_tools
from rl_tools import evaluation
from rl_tools.catch import Catch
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
    monkeypatch.setattr(evaluation, "MAX_RECORDED_BYTES", 10_000)
    with pytest.raises(UserError, match="lower episodes or image_size"):
        rl_tools.record(agent)
