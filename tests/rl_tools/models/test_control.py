import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rl_tools
from rl_tools.models.control.actor_critic import Policy
from rl_tools.models.ensemble import exploration_bonus
from rl_tools.models.noise import NoNoise
from tests.rl_tools.worlds import Bandit, Robot, Slider
from trainkeel.errors import UserError

SMALL = ["model.kind=control", "model.units=32", "batch_size=48", "replay.train_ratio=96", "replay.capacity=2000"]


def control_agent(env, *overrides):
    torch.manual_seed(0)
    config = rl_tools.train_config("tiny", overrides=["model.kind=control", *overrides])
    return rl_tools.Agent(config, env.observation_space, env.action_space)


def windows(rewards, last=(), terminal=()):
    """One window for Slider, whose observation is its row's number. `last` lists the rows that end an episode."""
    rows = torch.arange(len(rewards))
    flags = {
        name: torch.isin(rows, torch.tensor(at, dtype=torch.long))[None]
        for name, at in [("is_last", last), ("is_terminal", terminal)]
    }
    first = torch.cat([torch.zeros(1, 1, dtype=torch.bool), flags["is_last"][:, :-1]], 1)
    values = {"observation": rows.float()[None, :, None], "action": torch.zeros(1, len(rows), 1)}
    return flags | values | {"is_first": first, "reward": torch.tensor([rewards])}


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({}, (1 + 0.5 * 2 + 0.25 * 4, 0.125, 3)),
        ({"last": [2]}, (1 + 0.5 * 2, 0.25, 2)),  # A time limit: the final observation still has a value.
        ({"last": [2], "terminal": [2]}, (1 + 0.5 * 2, 0, 2)),
        ({"last": [1, 3], "terminal": [3]}, (1, 0.5, 1)),  # The next episode's end does not count.
    ],
)
def test_returns_stop_at_the_end_of_an_episode(ends, expected):
    agent = control_agent(Slider(), "loss.horizon=2")
    returns = agent._real_returns(agent._windows(windows([9.0, 1, 2, 4], **ends)))
    assert (returns.rewards.item(), returns.discount.item(), returns.last.item()) == expected


def test_the_entropy_is_that_of_the_squashed_normal_plus_the_choices():
    mean, log_std, p = torch.full((40_000, 1), 0.7), torch.full((40_000, 1), -0.3), torch.tensor([0.2, 0.8])
    action, entropy = Policy(mean, log_std, [p.log()[:, None].expand(2, 40_000)]).relaxed(rl_tools.TorchNoise(0))
    squashed = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    expected = -squashed.log_prob(action[:, :1]).mean() + torch.distributions.Categorical(p).entropy()
    assert entropy.mean().item() == pytest.approx(expected.item(), abs=0.02)
    torch.testing.assert_close(action[0, 1:], p)


def test_the_actors_loss_does_not_train_the_critic():
    agent = control_agent(Slider())
    agent.losses(windows([0.0, 1, 2, 4]))["policy"].backward()
    trained = {name.partition(".")[0] for name, weight in agent.named_parameters() if weight.grad is not None}
    assert trained == {"actor"}


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_it_learns_a_task_and_its_dynamics_in_any_units(train, unit):
    agent = rl_tools.load_model(train(*SMALL, "run.steps=300", "run.save_every=0", env=lambda: Slider(unit)))
    # The best policy earns about -0.9, and standing still -15.
    assert rl_tools.evaluate(agent, env=Slider(unit), overrides=["eval.episodes=10"])["mean_return"] / unit > -3.5
    _, state = agent.act(np.float32([2 * unit]))
    future = agent.imagine(state, [[-2.0], [-1.0], [-0.5]], noise=rl_tools.TorchNoise(0))
    np.testing.assert_allclose(future.mean["observation"][:, 0] / unit, [1, 0.5, 0.25], atol=0.25)
    np.testing.assert_allclose(future.mean["reward"] / unit, [-1, -0.5, -0.25], atol=0.35)
    spread = future.std["observation"][:, 0] / unit
    assert 0 < spread[0] < spread[-1] < 0.5


def test_it_learns_from_imagined_steps_alone(train):
    run = train(*SMALL, "loss.imagined_share=1", "run.steps=300", "run.save_every=0", env=Slider)
    assert rl_tools.evaluate(run, env=Slider, overrides=["eval.episodes=10"])["mean_return"] > -3.5


def test_it_learns_discrete_choices(train):
    run = train(*SMALL, "run.steps=120", "run.save_every=0", env=Bandit)
    assert rl_tools.evaluate(run, env=Bandit, overrides=["eval.episodes=20"])["mean_return"] == 1


def test_it_takes_mixed_actions_and_refuses_images(train):
    with pytest.raises(UserError, match="takes only vectors, but cameras/depth is an image"):
        train("model.kind=control", "env.time_limit=5", "env.image_size=[16,16]", env=Robot)
    run = train(
        "model.kind=control",
        "env.time_limit=5",
        "model.encoder.cnn_keys=$^",
        "run.steps=5",
        "eval.open_loop=8",
        env=Robot,
    )
    assert rl_tools.evaluate(run, env=Robot)["mean_length"] == 5


def test_agent_makes_it_and_it_can_be_copied():
    agent = control_agent(gym.make("Pendulum-v1"))
    assert isinstance(agent, rl_tools.Agent)
    obs = np.float32([1, 0, 2])
    assert agent.act(obs, noise=NoNoise("cpu"))[0] == copy.deepcopy(agent).act(obs, greedy=True)[0]


@pytest.mark.parametrize(("preset", "key"), [("cpu-control", "model.deter=32"), ("cpu", "loss.imagined_share=0.1")])
def test_a_key_of_the_other_kind_is_refused(preset, key):
    with pytest.raises(UserError, match=f"{key.partition('=')[0]} has no effect with model.kind"):
        rl_tools.train_config(preset, overrides=[key])


def test_the_first_reward_after_none_does_not_saturate_the_actor():
    agent = control_agent(Slider(), "optimizer.lr=1e-2")
    learner, generator = rl_tools.Learner(agent), torch.Generator().manual_seed(0)
    batch = {name: x.repeat_interleave(32, 0) for name, x in windows([0.0, 0, 0, 0]).items()}
    entropies = []
    for update in range(500):
        batch["action"] = 2 * torch.rand(32, 4, 1, generator=generator) - 1
        batch["reward"] = (batch["action"][..., 0] > 0.5) * float(update >= 400)
        learner.update(batch, noise=rl_tools.TorchNoise(update))
        entropies.append(learner.statistics["entropy"].item())
    assert min(entropies) > -8  # A saturated tanh gives about -15.


def test_a_temperature_that_cannot_reach_its_target_stays_finite():
    agent = control_agent(Slider(), "loss.scales.policy=0")
    agent.log_temperature.detach().fill_(-50)
    learner = rl_tools.Learner(agent)
    assert learner.update(windows([0.0, 1, 2, 4]))["total"].isfinite()
    assert learner.statistics["temperature"].item() == pytest.approx(0.05)


@pytest.mark.parametrize("kind", ["dreamer", "control"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_last": None}, "needs is_last"),
        ({"reward": np.zeros((1, 4))}, "torch tensor"),
        ({"action": torch.zeros(1, 4)}, "one-hot"),
    ],
)
def test_a_bad_batch_is_named(kind, change, message):
    with pytest.raises(UserError, match=message):
        rl_tools.Learner(control_agent(Slider(), f"model.kind={kind}")).update(windows([0.0, 1, 2, 4]) | change)


def test_the_bonus_is_the_relative_disagreement():
    predictions = torch.tensor([[[0.0], [5], [1]], [[2.0], [5], [5]]])  # The members differ by 2, 0 and 4.
    torch.testing.assert_close(exploration_bonus(predictions), torch.tensor([0.0, -1, 1]))


@pytest.mark.parametrize("kind", ["dreamer", "control"])
def test_the_bonus_changes_the_critics_targets_but_not_the_reward_model(kind):
    def losses(weight):
        torch.manual_seed(0)
        config = rl_tools.train_config("tiny", overrides=[f"model.kind={kind}", f"loss.exploration={weight}"])
        agent = rl_tools.Agent(config, Slider().observation_space, Slider.action_space)
        learner, batch = rl_tools.Learner(agent), windows([0.0, 1, 2, 4])
        return [learner.update(batch, noise=rl_tools.TorchNoise(0)) for _ in range(2)]

    small, large = losses(0.1), losses(5)
    assert small[0]["rew"] == large[0]["rew"] and small[1]["value"] != large[1]["value"]
