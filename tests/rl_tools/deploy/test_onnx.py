import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import rl_tools
from rl_tools.deploy.preprocessing import ObservationIn
from rl_tools.models.config import ModelConfig
from rl_tools.models.observations import Observations
from rl_tools.spaces.trees import leaves, pick
from tests.rl_tools.worlds import Doors, Robot

CONTROL = ["model.kind=control"]
CASES = {
    "dreamer, nested spaces and resized images": (Robot, [], {"image_size": (16, 16)}),
    "dreamer, masks in info": (Doors, [], {"action_masks": True}),
    "control, continuous": (lambda: gym.make("Pendulum-v1"), CONTROL, {}),
    "control, masks in the observation": (lambda: Doors("observation"), CONTROL, {}),
    "control, nested spaces": (Robot, [*CONTROL, "model.encoder.cnn_keys=$^"], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_onnx_takes_the_actions_of_act(case, tmp_path):
    make, overrides, options = CASES[case]
    env = make()
    torch.manual_seed(0)
    agent = rl_tools.Agent(
        rl_tools.train_config("tiny", overrides=overrides), env.observation_space, env.action_space, **options
    )
    for weight in agent.parameters():  # A new actor hardly looks at its input.
        weight.detach().add_(0.3 * torch.randn_like(weight))
    file = rl_tools.export(agent, tmp_path / "out", onnx=True) / "policy.onnx"
    assert str(Path(rl_tools.__file__).parent).encode() not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    memory, state, taken = np.zeros(session.get_inputs()[-1].shape, np.float32), None, set()
    obs, info = env.reset(seed=0)
    for _ in range(7):
        action, state = agent.act(obs, state, deterministic=True, action_mask=info.get("action_mask"))
        inputs = {x.name: np.asarray(pick(obs, x.route, ""), x.space.dtype) for x in agent.observations.encoded}
        *values, memory = session.run(None, inputs | info | {"agent_state": memory})
        for value, (route, leaf) in zip(values, leaves(env.action_space), strict=True):
            assert (value.shape, value.dtype) == (leaf.shape, leaf.dtype)
            np.testing.assert_allclose(value, pick(action, route, ""), atol=1e-5)
        taken.add(str(action))
        obs, *_, info = env.step(action)
    assert len(taken) > 1


@pytest.mark.parametrize("shape", [(84, 84, 3), (210, 160, 3), (3, 17, 50), (4, 20, 20), (32, 33)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_are_resized_exactly_as_in_training(shape, dtype):
    space = spaces.Box(0, 255, shape, dtype, seed=0)
    (kind,) = Observations(space, ModelConfig(), (32, 48)).encoded
    image = space.sample()
    np.testing.assert_array_equal(ObservationIn(kind)(torch.from_numpy(image)), kind.convert(image[None])[0])


def test_the_documented_loop_earns_the_agents_return_without_torch(train, main, tmp_path):
    run = train("env.id=Pendulum-v1")
    for _ in range(2):  # An export replaces an earlier one, with its ONNX file.
        assert main(["export", str(run), "--out", str(tmp_path / "pendulum"), "--onnx"]) == 0
    page = (Path(__file__).parents[3] / "docs/rl-tools/using.md").read_text()
    (loop,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnxruntime" in code]
    script = f"import sys; sys.modules['torch'] = None\n{loop}\nprint(total)"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    agent, env = rl_tools.load_model(tmp_path / "pendulum"), gym.make("Pendulum-v1")
    obs, state, total = env.reset(seed=0)[0], None, 0
    for _ in range(200):
        action, state = agent.act(obs, state, deterministic=True)
        obs, reward, *_ = env.step(action)
        total += reward
    assert float(printed.stdout) == pytest.approx(total, rel=1e-4)
