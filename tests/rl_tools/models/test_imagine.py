import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

import rl_tools
from tests.rl_tools.worlds import Robot
from trainkeel.errors import UserError


def new_agent(env, *overrides, **options):
    torch.manual_seed(0)
    return rl_tools.Agent(
        rl_tools.train_config("tiny", overrides=overrides), env.observation_space, env.action_space, **options
    )


@pytest.mark.parametrize("kind", ["dreamer", "control"])
def test_alternatives_for_one_state_are_the_plans_one_by_one(kind):
    env = gym.make("Pendulum-v1")
    agent = new_agent(env, f"model.kind={kind}")
    _, state = agent.act(env.reset(seed=0)[0])
    plans = np.float32([[[2], [-2]]] * 3)  # [steps, N, 1]
    together = agent.imagine(state, plans, samples=3000, noise=rl_tools.TorchNoise(0))
    assert together.mean.keys() == together.std.keys() == {"observation", "reward", "continue"}
    assert together.mean["observation"].shape == (3, 2, 3)
    for i in range(2):
        alone = agent.imagine(state, plans[:, i], samples=3000, noise=rl_tools.TorchNoise(1))
        error = np.abs(alone.mean["observation"] - together.mean["observation"][:, i])
        assert (error < 0.15 * alone.std["observation"]).all()


@pytest.mark.parametrize("kind", ["dreamer", "control"])
def test_equal_plans_get_equal_predictions(kind):
    env = gym.make("Pendulum-v1")
    agent = new_agent(env, f"model.kind={kind}")
    found = agent.imagine(agent.act(env.reset(seed=0)[0])[1], np.ones((2, 5, 1))).mean["observation"]
    np.testing.assert_allclose(found, found[:, [0] * 5], atol=1e-4)


def test_nested_actions_and_images():
    env = Robot()
    agent = new_agent(env, image_size=(16, 16))
    action, state = agent.act(env.reset(seed=0)[0])
    assert agent.imagine(state, [action, action], samples=2).mean["cameras/rgb"].shape == (2, 16, 16, 3)


def test_actions_convert_there_and_back():
    agent = new_agent(Robot(), image_size=(16, 16))
    Robot.action_space.seed(0)
    for action in (Robot.action_space.sample() for _ in range(20)):
        assert data_equivalence(agent.actions.for_env(agent.actions.from_one(action))["tools"], action["tools"])
        np.testing.assert_allclose(
            agent.actions.for_env(agent.actions.from_one(action))["torque"], action["torque"], atol=1e-6
        )


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([], "one action for each step"),
        ([[0.0], [2.5]], r"actions\[1\] is outside the range"),
        ([[[0.0], [0.0, 1.0]]], "not numbers"),
        ([[np.nan]], "not a finite number"),
        ([[0.0, 1.0]], r"has the shape \(2,\)"),
    ],
)
def test_bad_plans_are_named(actions, message):
    env = gym.make("Pendulum-v1")
    agent = new_agent(env)
    with pytest.raises(UserError, match=message):
        agent.imagine(agent.act(env.reset(seed=0)[0])[1], actions)


def test_deterministic_acting_draws_nothing():
    env = gym.make("Pendulum-v1")
    agent, obs = new_agent(env), env.reset(seed=0)[0]
    before = torch.get_rng_state()
    assert len({agent.act(obs, deterministic=True)[0].item() for _ in range(20)}) == 1
    assert torch.equal(before, torch.get_rng_state())
    assert len({agent.act(obs, greedy=True)[0].item() for _ in range(20)}) > 1
