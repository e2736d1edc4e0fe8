import json
import multiprocessing
import shutil

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import rl_tools
from rl_tools.evaluation.episodes import episode_seeds
from rl_tools.training.replay import Replay
from tests.processes import kill_during_saves, outcome, python, run
from tests.rl_tools import worlds
from trainkeel import RunError, UserError, open_checkpoint, read_metrics
from trainkeel.checkpoints import read_tree

ECHO = "env.id=tests.rl_tools.worlds:Echo-v0"
CATCH = "env.id=rl_tools.catch:Catch", "env.kwargs.size=16"


def stored_rows(out, rank=0):
    """The last checkpoint's replay, as arrays [rows, environments, ...]."""
    folder = open_checkpoint(out, "last").path / "replay" / f"rank{rank}"
    chunks = [read_tree(folder, path.stem) for path in sorted(folder.glob("rows_*.json"))]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_to_act_on_what_it_sees(train, continuous):
    quick = (
        "run.steps=220",
        "run.save_every=0",
        "optimizer.lr=1e-2",
        "loss.imag_horizon=1",
        "loss.kl_free=3",
        "loss.scales.recon=10",
    )
    bandit = "env.id=tests.rl_tools.worlds:Bandit", f"env.kwargs.continuous={continuous}", "replay.capacity=1000"
    out = train(*bandit, *quick, "model.units=16", "loss.entropy=0.02")
    assert rl_tools.evaluate(out, overrides=["eval.episodes=40"], allow_code=True)["mean_return"] > 0.85  # Blind: 0.5.


@pytest.mark.parametrize("ends", [None, 4])
def test_rows_line_up_and_hold_the_true_last_observation(train, ends):
    out = train(ECHO, f"env.kwargs.ends={ends or 'null'}", "run.steps=8")
    rows, length = stored_rows(out), ends or 6
    t = np.arange(len(rows["reward"]))[:, None].repeat(2, 1) % (length + 1)
    assert (rows["observation"][..., 1] == t).all() and (rows["reward"] == t).all()
    assert (rows["is_first"] == (t == 0)).all() and (rows["is_last"] == (t == length)).all()
    assert (rows["is_terminal"] == (t == ends)).all()  # A time limit is no termination.
    assert (rows["action"] @ np.arange(-2, 3) == rows["observation"][..., 0]).all() and rows["action"][t > 0].any(
        0
    ).all()
    assert read_metrics(out)[-1]["env_steps"] == (t > 0).sum()  # Resets are no steps.


def test_repeats_add_rewards_and_count_as_steps(train):
    info = "env.log_info={t: sum, arm/force: min}"
    out = train(ECHO, "env.action_repeat=2", "env.time_limit=10", info, "env.steps=101")  # Past the registered 6.
    assert stored_rows(out)["reward"][:7, 0].tolist() == [0, 3, 7, 11, 15, 19, 0]
    row = read_metrics(out)[-1]
    assert (row["eval/mean_return"], row["eval/mean_length"], row["env_steps"]) == (55, 10, 100)
    assert (row["eval/info/t"], row["eval/info/arm/force"]) == (55, -10)
    assert {row.get("episode/info/t", 55) for row in read_metrics(out)} == {55} and read_metrics(out)[0]["time/fps"] > 0


def test_a_misspelt_info_key_is_named(train, caplog):
    train(ECHO, "env.log_info.arms=last", "run.steps=3")
    assert caplog.text.count("never held arms; did you mean arm?") == 1


@pytest.mark.parametrize("ratio", [3, 48])
def test_updates_follow_the_train_ratio(train, ratio):
    out = train(ECHO, f"replay.train_ratio={ratio}", "env.steps=60")
    row = read_metrics(out)[-1]
    assert row["step"] == 1 + (row["env_steps"] - 10) * ratio // 48  # The first comes after 6 rows of 2.


@pytest.mark.parametrize(
    "overrides",
    [(), ("replay.on_disk=true", "env.id=Pendulum-v1"), (*CATCH, "model.rep_loss=dreamerpro", "replay.train_ratio=48")],
    ids=["cartpole", "on disk", "dreamerpro"],
)
def test_a_continued_run_equals_a_straight_one(train, overrides):
    straight = outcome(train(*overrides, "run.eval_every=10", name="straight"))
    for steps in (10, 30, 40):
        out = train(*overrides, "run.eval_every=10", f"run.steps={steps}")
    assert outcome(out) == straight


def test_an_older_checkpoint_resumes_after_the_ring_has_wrapped(train):
    out = train("run.steps=60", "run.keep=3", "run.best_metric=null")
    straight = outcome(out)
    assert not list(out.glob("checkpoints/step_00000060/replay/rank0/rows_000000000040*"))
    for step in (40, 60):
        shutil.rmtree(out / "checkpoints" / f"step_{step:08d}")
    assert outcome(train("run.steps=60", "run.keep=3", "run.best_metric=null")) == straight


def test_a_larger_budget_extends_a_run(train):
    straight = train("env.steps=150", name="straight")
    for steps in (61, 62, 63, 150):
        out = train(f"env.steps={steps}")
        assert read_metrics(out)[-1]["env_steps"] <= steps
    weights = (rl_tools.load_model(path, checkpoint="last").state_dict() for path in (straight, out))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_metrics(out)[-1]["step"] == read_metrics(straight)[-1]["step"]


@pytest.mark.slow
def test_kill_9(tmp_path):
    def command(name):
        words = ["train", "--preset", "tiny", "run.steps=60", "run.save_every=5", "eval.open_loop=0", "--out"]
        return python("-m", "rl_tools", *words, tmp_path / name)

    run(command("straight"))
    kill_during_saves(command("killed"), tmp_path / "killed", kills=2)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")


@pytest.mark.parametrize(
    ("override", "why"),
    [("env.kwargs.fails=seed", "did not repeat"), ("env.kwargs.replayable=false", "cannot be replayed")],
)
def test_other_environments_start_new_episodes_and_keep_their_replay(train, caplog, override, why):
    before = stored_rows(train(ECHO, override, "run.steps=2"))
    after = stored_rows(train(ECHO, override, "run.steps=4"))
    assert f"2 environments {why}" in caplog.text and not before["is_last"][-1].any()
    count = len(before["reward"])
    assert all((after[name][:count] == x).all() for name, x in before.items()) and after["is_first"][count].all()


def test_a_single_instance_is_never_copied_replayed_or_closed(train):
    robot = worlds.Echo(ends=5)
    for steps in (7, 12):
        out = train(f"run.steps={steps}", env=robot)
        row = read_metrics(out)[-1]
        assert (row["env_steps"], row["eval/mean_return"]) == (robot.steps, 15)
    assert rl_tools.evaluate(out, env=robot)["returns"] == [15, 15] and not robot.closed


@pytest.mark.slow
def test_workers_change_nothing(train):
    here, there = (outcome(train(ECHO, "run.steps=10", f"env.workers={n}", name=str(n))) for n in (0, 1))
    assert here == there and not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, r"environment 0 \(.*Echo-v0\) raised OSError: the arm is stuck"),
        pytest.param(
            "raise", 1, r"environment 0 \(.*Echo-v0\) raised OSError: the arm is stuck", marks=pytest.mark.slow
        ),
        pytest.param("exit", 2, r"environment 0 \(.*Echo-v0\) ended with exit code 7", marks=pytest.mark.slow),
    ],
)
def test_a_dying_environment_is_named(train, caplog, fault, workers, message):
    with pytest.raises(RunError, match=message):
        train(ECHO, f"env.kwargs.fails={fault}", f"env.workers={workers}")
    assert ('worlds.py", line' in caplog.text) == (fault == "raise") and not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "not finite"), ("shape", r"shape \(2,\)"), ("reward", "the reward is inf")]
)
def test_bad_values_are_named_and_all_environments_closed(train, fault, message):
    made = []
    with pytest.raises(UserError, match=f"environment 0 .*{message}"):
        train(env=lambda: made.append(worlds.Echo(fails=fault)) or made[-1])
    assert [env.closed for env in made] == [1] * 4


@pytest.mark.parametrize(("reward", "message"), [(1e39, "finite in float32"), (np.ma.masked, "is masked")])
def test_a_reward_that_the_replay_would_change_is_refused(train, reward, message):
    with pytest.raises(UserError, match=message):
        train(env=lambda: TransformReward(worlds.Echo(), lambda _: reward))


def test_a_key_cannot_be_added_to_the_keywords_of_a_runs_environment(train):
    train(ECHO, "run.steps=1")
    with pytest.raises(UserError, match=r"env\.kwargs\.ends"):
        train(ECHO, "run.steps=2", "env.kwargs.ends=2")


def test_a_fault_loses_nothing(train):
    class Flaky(worlds.Echo):
        trips = True

        def step(self, action):
            if self.steps == 23 and Flaky.trips:
                Flaky.trips = False
                raise TimeoutError("no answer")
            return super().step(action)

    arguments = "run.steps=15", "run.log_every=100"
    with pytest.raises(RunError, match="no answer"):
        train(*arguments, env=lambda: Flaky(ends=4))
    assert (~stored_rows(train.folder)["is_first"]).sum(0).tolist() == [23, 23]
    resumed, straight = (train(*arguments, env=lambda: Flaky(ends=4), name=name) for name in ("run", "straight"))
    assert outcome(resumed) == outcome(straight)


def test_an_environment_that_cannot_be_copied_is_found_out_at_once(train):
    ports = [worlds.Echo()]
    with pytest.raises(RunError, match=r"evaluation environment 0 .*IndexError.*env.single=true"):
        train("env.count=1", env=ports.pop)
    assert not train.folder.exists()


def test_an_environment_may_train_a_network_of_its_own(train, caplog):
    weight = torch.zeros((), requires_grad=True)

    class Learning(worlds.Echo):
        def step(self, action):
            weight.exp().backward()
            return self.observation_space.sample(), 1e3, True, False, {}

    out = train("run.steps=2", env=Learning)
    assert weight.grad == read_metrics(out)[-1]["env_steps"] + 2 and "returns pass ±53.6" in caplog.text


def test_ratio_and_length_can_change_on_resume(train):
    before = read_metrics(train(ECHO, "env.steps=40", "replay.train_ratio=48"))[-1]
    after = read_metrics(train(ECHO, "env.steps=120", "replay.length=25", "replay.train_ratio=30"))[-1]
    assert (before["step"], after["step"], after["env_steps"]) == (31, 39, 120)


def test_a_diverged_action_is_never_taken(train, monkeypatch):
    monkeypatch.setattr(Replay, "write_latents", lambda *arguments: None)
    with pytest.raises(RunError, match="action is not finite"):
        train("env.id=Pendulum-v1", "optimizer.lr=1e30", "run.log_every=40")


def test_evaluation_has_seeds_of_its_own(train):
    seeds = []

    class Noting(worlds.Echo):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    out = train("run.steps=10", env=lambda: Noting(ends=2))
    rl_tools.evaluate(out, env=lambda: Noting(ends=2))
    config = rl_tools.train_config("tiny").eval
    assert seeds[-4:] == episode_seeds(config, "validation") + episode_seeds(config, "test")
    assert len(set(seeds)) == len(seeds) > 20


def test_an_endless_episode_ends_in_evaluation(train, caplog):
    out = train("env.id=tests.rl_tools.worlds:Echo", "eval.max_actions=9", "run.steps=1")
    assert read_metrics(out)[-1]["eval/mean_length"] == 9 and "consider env.time_limit" in caplog.text


def test_init_from_takes_what_fits(train, cartpole, caplog):
    out = train(
        "env.id=Acrobot-v1", "env.time_limit=5", f"run.init_from={cartpole}", "run.steps=1", "optimizer.lr=1e-9"
    )
    old, new = rl_tools.load_model(cartpole), rl_tools.load_model(out)
    torch.testing.assert_close(new.rssm.prior.state_dict(), old.rssm.prior.state_dict())
    assert "initialised anew: encoder.mlp.0.weight" in caplog.text


@pytest.mark.slow
def test_ranks_keep_their_own_experience_and_equal_weights(tmp_path, train):
    out = tmp_path / "run"
    results = run(python("-m", "tests.rl_tools.training.two_ranks", out, ranks=2)).stdout
    assert outcome(out) == outcome(tmp_path / "run-straight")
    rows = [stored_rows(out, rank) for rank in (0, 1)]
    assert not np.array_equal(rows[0]["observation"], rows[1]["observation"])
    assert json.loads(results) == {"replicas": 1, "env_steps": sum((~x["is_first"]).sum() for x in rows)}
    with pytest.raises(UserError, match="replay of 2 processes"):
        train("run.steps=30")


@pytest.mark.slow
def test_ranks_keep_a_control_agents_statistics_equal_with_demonstrations(tmp_path, cartpole):
    out, keys = tmp_path / "run", ["model.kind=control", f"data.source={cartpole}"]
    results = run(python("-m", "tests.rl_tools.training.two_ranks", out, *keys, ranks=2)).stdout
    assert outcome(out) == outcome(tmp_path / "run-straight")
    assert json.loads(results)["replicas"] == 1


def test_a_profile_counts_sampling_and_collection_as_data_wait(train):
    events = json.loads((train("run.steps=2", "run.profile=1") / "profile/1/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "data wait" for event in events) == 2
