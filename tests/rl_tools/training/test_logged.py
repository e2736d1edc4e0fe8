import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl_tools
from rl_tools.data.sources import open_source
from tests.rl_tools.worlds import Bandit, Doors, Fixed, Robot, Slider
from trainkeel import open_checkpoint
from trainkeel.errors import UserError

KINDS = ["dreamer", "control"]


def lean(obs):
    """A user's policy for CartPole."""
    return int(obs[2] + obs[3] > 0)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "demos.npz"
    rl_tools.collect(out=out, policy=lean, episodes=2, overrides=["env.id=CartPole-v1", "env.time_limit=30"])
    return out


def test_collect_writes_what_the_environment_did(main, capsys, tmp_path):
    out = tmp_path / "x.npz"
    arguments = ["--policy", f"{__name__}:lean", "--episodes", "2", "--out", str(out), "env.time_limit=9"]
    assert main(["collect", "env.id=CartPole-v1", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [9, 9]
    file, env = np.load(out), gym.make("CartPole-v1").unwrapped
    assert file["truncations"].nonzero()[0].tolist() == [8, 17] and not file["terminations"].any()
    env.reset()
    for observed, actions in zip(file["observations"].reshape(2, 10, 4), file["actions"].reshape(2, 9), strict=True):
        env.state = np.float64(observed[0])
        assert actions.tolist() == list(map(lean, observed[:-1]))
        np.testing.assert_allclose([env.step(action)[0] for action in actions], observed[1:], atol=1e-5)


def test_collect_keeps_complete_episodes_and_replaces_no_file(tmp_path):
    steps = iter(range(25))
    arguments = {
        "out": tmp_path / "x.npz",
        "env": Slider,
        "policy": lambda obs: 0.0 if next(steps, None) is not None else (obs, {}),
    }
    with pytest.raises(UserError, match="the policy must return one action"):
        rl_tools.collect(**arguments)
    assert np.load(tmp_path / "x.npz")["actions"].shape == (20, 1)
    with pytest.raises(UserError, match="never replaced"):
        rl_tools.collect(**arguments)


def test_keys_with_slashes_and_digits_survive_the_file(train, tmp_path):
    box = gym.spaces.Box(-1, 1, (2,))
    space = gym.spaces.Dict({"arm/position": box, "legs": gym.spaces.Dict({"0": box, "1": box})})
    rl_tools.collect(out=tmp_path / "x.npz", policy="random", env=lambda: Fixed(space))
    assert (
        rl_tools.load_model(train("data.offline=true", "run.steps=1", data=tmp_path / "x.npz")).observations.space
        == space
    )


def test_a_guessed_range_of_actions_keeps_its_units(train):
    data = {"observations": np.float32([[0]] * 7), "actions": np.float32([0.2, 0.6] * 3), "rewards": np.ones(6)}
    run = train("model.kind=control", "data.offline=true", "run.steps=1", data=data)

    class Watched(Slider):
        def step(self, action):
            assert 0.2 <= action[0] <= 0.6
            return super().step(action)

    assert rl_tools.evaluate(run, env=Watched)["mean_length"] == 10
    with pytest.raises(UserError, match=r"acted in Box.*train it offline with this env.id"):
        train("model.kind=control", f"run.init_from={run}", env=Slider, name="online")


def test_a_loaded_agent_does_not_import_code_unasked(train):
    agent = rl_tools.load_model(train("env.id=tests.rl_tools.worlds:Slider", "run.steps=1"))
    with pytest.raises(UserError, match="allow_code=True"):
        rl_tools.evaluate(agent)
    assert rl_tools.evaluate(agent, allow_code=True)["mean_length"] == 10


def test_nested_spaces_and_masks_survive_the_file(train, tmp_path):
    rl_tools.collect(out=tmp_path / "robot.npz", policy="random", env=Robot, episodes=2, overrides=["env.time_limit=4"])
    assert open_source(tmp_path / "robot.npz").spaces() == (Robot.observation_space, Robot.action_space)
    train("data.offline=true", "run.steps=2", "env.image_size=[16,16]", data=tmp_path / "robot.npz", name="robot")
    rl_tools.collect(out=tmp_path / "doors.npz", policy="random", env=Doors)
    run = train("data.offline=true", "run.steps=2", data=tmp_path / "doors.npz")
    assert rl_tools.collect(run, tmp_path / "again.npz", env=Doors, overrides=["eval.greedy=false"])["mean_length"] == 8


@pytest.mark.parametrize("kind", KINDS)
def test_the_actor_imitates_demonstrations_that_no_reward_favours(train, kind, tmp_path):
    class Unpaid(Bandit):
        def step(self, action):
            return self.side, 0, True, False, {}

    rl_tools.collect(out=tmp_path / "x.npz", policy=lambda side: side, env=Unpaid, episodes=20)
    keys = (
        f"model.kind={kind}",
        "model.units=32",
        "run.steps=150",
        "run.save_every=0",
        "data.share=0.5",
        "loss.cloning=10",
    )
    agent = rl_tools.load_model(train(*keys, "optimizer.lr=1e-2", env=Unpaid, data=tmp_path / "x.npz"))
    assert [agent.act(side, deterministic=True)[0] for side in (0, 1)] == [0, 1]


def test_offline_learning_improves_on_random_data_without_an_environment(train, tmp_path):
    data = rl_tools.collect(out=tmp_path / "x.npz", policy="random", env=Slider, episodes=40)
    keys = "model.kind=control", "model.units=32", "batch_size=48", "run.steps=250", "run.save_every=0"
    run = train(*keys, "data.offline=true", "loss.cloning=0.1", f"data.source={data['path']}")
    with pytest.raises(UserError, match=r"trained without an environment; name one with env.id="):
        rl_tools.evaluate(run)
    assert (
        data["mean_return"]
        < -12
        < -4
        < rl_tools.evaluate(run, env=Slider, overrides=["eval.episodes=10"])["mean_return"]
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offline", [False, True])
def test_a_continued_run_equals_a_straight_one(train, demos, kind, offline):
    keys = f"model.kind={kind}", f"data.source={demos}", f"data.offline={offline}", "loss.exploration=0.1"
    keys += ("loss.imagined_share=0.5",) * (kind == "control")
    train(*keys, "run.steps=7")
    resumed, straight = train(*keys, "run.steps=14"), train(*keys, "run.steps=14", name="straight")
    torch.testing.assert_close(
        *(open_checkpoint(run, "last").read("agent") for run in (resumed, straight)), rtol=0, atol=0
    )


def test_a_run_continues_only_on_its_own_data(train, demos, cartpole):
    train("run.steps=2", data=demos)
    with pytest.raises(UserError, match=r"data.source is not what this run was trained on"):
        train("run.steps=4", data=cartpole)
    with pytest.raises(UserError, match=r"trained with data.source"):
        train("run.steps=4")


def test_the_action_repeat_follows_the_data_unless_it_was_asked_for(demos, tmp_path):
    keys = ["env.id=CartPole-v1", f"data.source={demos}", "run.steps=1", "eval.episodes=1", "eval.open_loop=0"]
    with pytest.raises(UserError, match=r"env.action_repeat=2, but .*demos.npz was logged with an action repeat of 1"):
        rl_tools.train(tmp_path / "run", preset="cpu-control", overrides=[*keys, "env.action_repeat=2"])
    rl_tools.train(tmp_path / "run", preset="cpu-control", overrides=keys)
    assert rl_tools.load_model(tmp_path / "run").config.env.action_repeat == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.offline=true"], "data.offline needs logged episodes"),
        (["loss.cloning=2"], "loss.cloning has no effect without data.source"),
        (["data.source=DEMOS", "data.offline=true", "env.steps=500"], "env.steps has no effect with data.offline"),
        (["data.source=DEMOS", "data.share=0"], "gives 0 of a process's 12 windows"),
        (["data.source=DEMOS", "env.id=Acrobot-v1"], r"demos.npz, episode 0: the observation .* shape \(4,\)"),
        (["env.id=null"], "env.id is null"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(train, demos, keys, message):
    with pytest.raises(UserError, match=message):
        train(*(key.replace("DEMOS", str(demos)) for key in keys))
    assert not train.folder.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_from_a_loop_of_ones_own_is_evaluated_exported_and_continued(train, kind, tmp_path):
    env, tiny = gym.make("CartPole-v1"), rl_tools.train_config("tiny", overrides=[f"model.kind={kind}"])
    agent = rl_tools.Agent(
        rl_tools.AgentConfig(model=tiny.model, loss=tiny.loss), env.observation_space, env.action_space
    )
    batch = {"observation": torch.randn(2, 5, 4), "action": torch.zeros(2, 5, 2), "reward": torch.ones(2, 5)}
    rl_tools.Learner(agent).update(
        batch | dict.fromkeys(["is_first", "is_last", "is_terminal"], torch.zeros(2, 5).bool())
    )
    out, keys = rl_tools.export(agent, tmp_path / "export"), ["env.id=CartPole-v1", "eval.greedy=false"]
    assert rl_tools.evaluate(agent, overrides=keys)["returns"] == rl_tools.evaluate(out, overrides=keys)["returns"]
    run = train(f"model.kind={kind}", f"run.init_from={out}", "run.steps=1", "optimizer.lr=1e-12")
    torch.testing.assert_close(list(rl_tools.load_model(run).parameters()), list(agent.parameters()), rtol=0, atol=1e-5)


def test_an_agent_with_other_modules_is_not_exported_as_a_plain_one(cartpole, tmp_path):
    agent = rl_tools.load_model(cartpole)
    agent.rssm.__class__ = type("Mine", (type(agent.rssm),), {})
    with pytest.raises(UserError, match="modules of your own"):
        rl_tools.export(agent, tmp_path / "export")


def test_the_manuals_loop_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs/rl-tools/using.md").read_text()
    (loop,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Learner" in code]
    exec(loop, {"gym": gym, "rl_tools": rl_tools})
    assert rl_tools.load_model("mine").scales.batches == 1
