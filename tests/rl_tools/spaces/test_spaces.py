import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rl_tools.models.coders import _scaled
from rl_tools.models.config import CoderConfig, ModelConfig
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.trees import build_space, describe_space
from tests.rl_tools.worlds import Robot
from trainkeel import UserError

ROBOT = Actions(Robot.action_space)


@given(arrays(np.float32, ROBOT.width, elements=st.floats(-9, 9, width=32)))
def test_every_action_lies_in_the_space(action):
    assert Robot.action_space.contains(ROBOT.for_env(action))


def test_actions_reach_their_bounds_and_their_classes():
    # gear, torque; then the choices, of 2, 3, 2 and 2 classes.
    action = np.float32([[1, -1, 0, 0, 1, 0, 0, 1, 1, 0, 0, 1]])
    value = ROBOT.for_env(action)
    assert value["gear"].tolist() == [4] and value["torque"][0] == pytest.approx([-2, 0.05])
    assert [x.tolist() for x in value["tools"]] == [[[2, 7]], [[0, 1]]]


def test_missing_bounds():
    actions = Actions(spaces.Box(np.float32([-np.inf, 3, -np.inf]), np.float32([np.inf, np.inf, -5])))
    assert actions.unbounded and actions.for_env(np.float32([[-4] * 3, [4] * 3])).tolist() == [[-1, 3, -7], [1, 5, -5]]


@pytest.mark.parametrize(
    "space",
    [Robot.observation_space, Robot.action_space, spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))])],
)
def test_spaces_survive_json(space):
    again = build_space(json.loads(json.dumps(describe_space(space), allow_nan=False)))
    assert again == space and list(again) == list(space)


def test_a_robots_observations():
    observations = Observations(Robot.observation_space, ModelConfig(), (16, 32))
    obs = Robot().reset(seed=0)[0] | {"joints": (np.arange(4.0).reshape(2, 2), 3), "policy": np.array([1, 0])}
    obs["cameras"]["rgb"][:] = np.uint8([10, 20, 30])[:, None, None]
    obs["cameras"]["depth"][:, :12], obs["cameras"]["depth"][:, 12:] = np.nan, 2.5
    rows = {name: x[0] for name, x in observations.read(obs)[0].items()}
    assert rows["cameras/rgb"].shape == (16, 32, 3) and (rows["cameras/rgb"] == [10, 20, 30]).all()
    assert (rows["cameras/depth"][..., 0] == [0] * 16 + [2.5] * 16).all()
    assert [rows[name].tolist() for name in ("joints/0", "joints/1")] == [[0, 1, 2, 3], [0, 0, 1]]
    assert rows["obs_policy"].tolist() == [0, 1, 1, 0, 0] and "log_time" not in rows


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_small_grid_is_no_picture(dtype):
    observations = Observations(spaces.Box(0, 9, (5, 5, 5), dtype), ModelConfig())
    (row,) = observations.read(np.full((5, 5, 5), 9, dtype))[0].values()
    assert row.tolist() == [[9] * 125] and not observations.inputs[0].is_image


@pytest.mark.parametrize(("dtype", "scaled"), [(np.uint8, 0.2), (np.uint16, np.log(52)), (np.float32, np.log(52))])
def test_only_uint8_is_divided_by_255(dtype, scaled):
    observations = Observations(spaces.Dict({"wrist": spaces.Box(0, 99, (16, 16, 1), dtype)}), ModelConfig())
    row = observations.read({"wrist": np.full((16, 16, 1), 51, dtype)})[0]["wrist"]
    assert _scaled(torch.from_numpy(row), observations.inputs[0]).mean().item() == pytest.approx(scaled)


def camera(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("leaves", "keys", "message"),
    [
        ({"front": camera(84, 84, 3)}, {}, r"front is 84×84.*env.image_size"),
        ({"a": camera(32, 32, 3), "b": camera(16, 16, 3)}, {}, r"b is 16×16.*one size"),
        ({"mission": spaces.Text(9), "x": spaces.Discrete(2)}, {}, r"mission is a Text.*\(\?!mission\$\)"),
        ({"scan": camera(110_592)}, {}, "scan has 110,592 entries"),
        ({"x": spaces.Discrete(2)}, {"mlp_keys": "state"}, r"match no observation; there are: x \(vector\)"),
        ({"reward": spaces.Box(0, 1)}, {}, "match no observation"),
    ],
)
def test_what_the_networks_cannot_take_is_refused_by_key(leaves, keys, message):
    with pytest.raises(UserError, match=message):
        Observations(spaces.Dict(leaves), ModelConfig(encoder=CoderConfig(**keys)))


@pytest.mark.parametrize(
    ("shape", "axes"), [((4, 16, 32, 3), (1, 2)), ((4, 3, 16, 32), (2, 3)), ((16, 32, 48), (1, 2))]
)
def test_stacked_frames_become_channels(shape, axes):
    obs = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    image = Observations(camera(*shape), ModelConfig()).read(obs)[0]["image"][0]
    assert (image[3, 5] == obs.take(5, axes[1]).take(3, axes[0]).ravel()).all()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (camera(2), [1, 0.75], "holds 0.75, but its space says uint8"),
        (camera(2), [1, -2], "holds -2, but"),
        (camera(16, 16), np.full((16, 16), 300), "holds 300, but"),
        (camera(16, 16), np.full((16, 16), np.nan), "holds nan, but"),
        (camera(2), np.ma.masked_equal(np.uint8([1, 255]), 255), "holds nan, but"),
        (spaces.MultiBinary(2), [1, 0.5], "holds 0.5, but"),
        (spaces.Discrete(3), 1.5, "holds 1.5, but its space says int64"),
        (spaces.Box(0, 1, (2,)), np.ma.masked_equal([1, -999], -999), "not finite"),
        (spaces.Box(0, 1, (16, 16)), np.full((16, 16), 1e300), "too large for float32"),
    ],
)
def test_a_value_that_the_replay_would_change_is_refused(space, value, message):
    with pytest.raises(UserError, match=message):
        Observations(space, ModelConfig()).read(value)


def test_whole_floats_are_kept_and_a_masked_depth_is_no_reading():
    assert Observations(camera(2), ModelConfig()).read([0.0, 255.0])[0]["observation"].tolist() == [[0, 255]]
    depth = np.ma.masked_equal(np.where(np.eye(16), -999, 2.0), -999)
    image = Observations(spaces.Box(0, 9, (16, 16)), ModelConfig()).read(depth)[0]["image"]
    assert np.array_equal(image[0, ..., 0], 2 - 2 * np.eye(16))


def test_a_table_can_be_kept_from_the_convolutions():
    space = spaces.Dict({"history": spaces.Box(0, 1, (32, 17)), "episode": spaces.Discrete(2)})
    assert str(Observations(space, ModelConfig(flatten_keys="hist"))) == "observes obs_episode (2), history (544)"


def test_the_advice_leaves_text_out():
    space = spaces.Dict({"mission": spaces.Text(9), "x": spaces.Discrete(2)})
    observations = Observations(space, ModelConfig(encoder=CoderConfig(mlp_keys="(?!mission$)")))
    assert str(observations) == "observes x (2); ignores mission"
