import json
import os
import shutil
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import PIL.Image
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import rl_tools
from rl_tools.catch import Catch
from tests.rl_tools import worlds
from tests.rl_tools.original.test_recorded import DATA, Recording
from trainkeel import UserError, read_metrics

ROBOT = "env.id=tests.rl_tools.worlds:Robot", "env.image_size=[16,32]", "env.time_limit=5"


def test_eval_and_export_need_no_replay(cartpole, command, tmp_path):
    scores = command("eval", cartpole, "eval.episodes=12")
    best = max(reversed(read_metrics(cartpole)), key=lambda row: row.get("eval/mean_return", 0))
    assert (scores["step"], scores["env_steps"]) == (best["step"], best["env_steps"])
    assert scores["mean_return"] == pytest.approx(np.mean(scores["returns"])) and len(scores["returns"]) == 12
    copy = shutil.copytree(cartpole, tmp_path / "copy", ignore=shutil.ignore_patterns("replay"))
    command("export", copy, "--out", tmp_path / "export")
    assert sorted(os.listdir(tmp_path / "export")) == [
        "agent.json",
        "agent.safetensors",
        "config.json",
        "manifest.json",
    ]
    assert (
        command("eval", copy, "eval.episodes=12") == scores == command("eval", tmp_path / "export", "eval.episodes=12")
    )


def test_the_best_checkpoint_outlives_a_decay(train):
    class Fading(worlds.Echo):
        def step(self, action):
            return self.observation_space.sample(), -self.steps - (super().step(action)[1] > 0), True, False, {}

    out = train("run.eval_every=10", "run.save_every=10", "run.keep=1", env=Fading)
    assert sorted(os.listdir(out / "checkpoints")) == ["step_00000010", "step_00000040"]
    assert [rl_tools.evaluate(out, env=Fading, checkpoint=which)["step"] for which in ("best", "last")] == [10, 40]


def test_a_loaded_agent_acts_alone_and_resizes_as_in_training(train, caplog):
    agent, env = rl_tools.load_model(train(*ROBOT, "run.steps=3")), worlds.Robot()
    assert "observes cameras/depth (16×32×1), cameras/rgb (16×32×3), joints/0 (4)" in caplog.text
    assert agent.config.env.time_limit == 5
    (obs, _), state = env.reset(seed=0), None
    for _ in range(3):
        action, state = agent.act(obs, state)
        obs = env.step(action)[0]
    many = gym.vector.SyncVectorEnv([worlds.Robot] * 3)
    assert many.action_space.contains(agent.act(many.reset(seed=0)[0], greedy=True)[0])
    with pytest.raises(UserError, match="lacks switches"):
        agent.act({key: x for key, x in obs.items() if key != "switches"})


def test_is_first_resets_one_of_several(cartpole):
    agent, obs = rl_tools.load_model(cartpole), np.ones((2, 4), np.float32)
    fresh = agent.act(obs)[1]
    later = agent.act({"observation": obs, "is_first": [True, False]}, fresh)[1]
    assert [torch.equal(*pair) for pair in zip(fresh.latent.deter, later.latent.deter, strict=True)] == [True, False]


def test_play_films_every_row(cartpole, command, tmp_path):
    result = command("play", cartpole, "--video", tmp_path / "new" / "a b.MP4", "--episodes", 2)
    assert imageio_ffmpeg.count_frames_and_secs(result["path"])[0] == sum(result["returns"]) + 2
    assert os.listdir(tmp_path / "new") == ["a b.MP4"]


def test_the_report_shows_returns_and_predictions(tmp_path, command):
    out = tmp_path / "run"
    command("train", "--preset", "tiny", "--out", out, "env.id=rl_tools.catch:Catch", "run.steps=10")
    page = (out / "report.html").read_text()
    assert all(f'alt="{name}' in page for name in ("eval/mean_return", "episode/score", "open_loop", "open_loop/image"))
    command("play", out, "--video", tmp_path / "catch.gif")
    assert PIL.Image.open(tmp_path / "catch.gif").n_frames == 10


def test_code_that_a_run_names_needs_permission(train, command, refused, tmp_path):
    wrappers = "env.wrappers=[{'gymnasium.wrappers:ClipReward': {max_reward: 2}}]"
    out = train("env.id=tests.rl_tools.worlds:Echo-v0", wrappers, "run.steps=1")
    assert "--allow-code" in refused("eval", out)
    assert command("eval", out, "--allow-code")["mean_return"] == 11
    assert "nothing to film" in refused("play", out, "--video", tmp_path / "x.gif", "--allow-code")
    assert not (tmp_path / "x.gif").exists()


def test_a_module_in_the_current_folder(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr("sys.path", list(sys.path))
    code = "import gymnasium; print('hello'); gymnasium.register('Mine-v0', 'rl_tools.catch:Catch')"
    (tmp_path / "my_module.py").write_text(code)
    for name in ("Mine", "Mine-v0"):
        results = command(
            "train", "--preset", "tiny", "--out", name, f"env.id=my_module:{name}", "run.steps=1", "eval.open_loop=0"
        )
        assert results["metrics"]["eval/mean_length"] == 9


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("env.id=CartPol-v1", "CartPole"),
        ("env.id=nowhere:Thing-v0", "nowhere"),
        ("env.id=json:JSONDecoder", "not a gymnasium.Env"),
        ("env.kwargs.gravity=3", "env.kwargs: "),
        ("env.wrappers=[ClipAction]", "env.wrappers: expected module:Wrapper"),
        ("env.wrappers=[gymnasium.wrappers:ClipActoin]", "ClipActoin"),
        ("env.image_size=[64,64]", "no observation in use is an image"),
        ("env.wrappers=[gymnasium.wrappers:NormalizeObservation]", "leave out the wrapper NormalizeObservation"),
        ("env.steps=5", "before the first update"),
        ("model.rep_loss=dreamerpro", "shifts images"),
        ("model.encoder.mlp_keys=(", "not a regular expression"),
        ("model.blocks=3", "model.blocks"),
        ("replay.capacity=10", "replay.capacity"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(refused, tmp_path, overrides, cause):
    assert cause in refused("train", "--preset", "tiny", "--out", tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_replay_that_cannot_fit_is_refused(refused, tmp_path, where):
    huge = "replay.capacity=1e9", "run.steps=1e9", "env.id=rl_tools.catch:Catch", "env.kwargs.size=128"
    assert where in refused(
        "train", "--preset", "tiny", "--out", tmp_path / "run", *huge, f"replay.on_disk={where == 'disk'}"
    )
    assert not (tmp_path / "run").exists()


def test_mistakes_with_a_trained_agent(cartpole, refused):
    assert "but in env.id=Acrobot-v1" in refused("eval", cartpole, "env.id=Acrobot-v1")
    assert "model.deter cannot change" in refused("eval", cartpole, "model.deter=32")
    assert ".gif or .mp4" in refused("play", cartpole, "--video", "x.avi")


@pytest.mark.parametrize(
    ("overrides", "lengths"),
    [([], (2502, 20_000)), (["run.steps=9000"], (9000, None)), (["env.steps=800", "run.steps=7"], (7, 800))],
)
def test_the_length_that_was_set_last_counts(overrides, lengths):
    config = rl_tools.train_config("cpu", overrides=overrides)
    assert (config.run.steps, config.env.steps) == lengths and rl_tools.train_config(config=config) == config


def test_import(command, tmp_path):
    run = tmp_path / "run"
    (run / ".hydra").mkdir(parents=True)
    shutil.copy(DATA / "r2dreamer" / "latest.pt", run)
    text = (DATA / "r2dreamer" / "config.yaml").read_text().replace("logdir/tiny", "logdir/${now:%Y-%m-%d}")
    (run / ".hydra" / "config.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command("import", run, "--out", tmp_path / "export", "--spaces", DATA / "r2dreamer" / "spaces.json")
    imported, recorded = rl_tools.load_model(tmp_path / "export"), Recording("r2dreamer")
    recorded.check("loss", imported.losses(recorded.batch, recorded.start, noise=recorded), 1e-4)
    env = json.loads((tmp_path / "export" / "config.json").read_text())["config"]["env"]
    assert (env["id"], env["kwargs"]) == ("rl_tools.suites.dmc:make", {"task": "walker_walk", "pixels": True})


class Unsafe:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("pickle", "not safe"), ("cut", "damaged"), ("spaces", "are the config and the spaces"), ("act", "only SiLU")],
)
def test_import_refuses(refused, tmp_path, fault, cause):
    run = shutil.copytree(DATA / "vector", tmp_path / "run")
    if fault == "pickle":
        torch.save({"agent_state_dict": Unsafe()}, run / "latest.pt")
    if fault == "cut":
        os.truncate(run / "latest.pt", 5000)
    if fault == "act":
        (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("act: SiLU", "act: ELU"))
    spaces = DATA / ("dreamer" if fault == "spaces" else "vector") / "spaces.json"
    assert cause in refused("import", run, "--out", tmp_path / "export", "--spaces", spaces)
    assert not (tmp_path / "export").exists()


def test_catch_follows_bsuite():
    check_env(Catch(), skip_render_check=True)
    env = Catch()
    for seed in range(10):
        for follows in (True, False):
            env.reset(seed=seed)
            steps = [env.step(1 + follows * np.sign(env.ball_column - env.paddle)) for _ in range(9)]
            last = (1 if follows or env.ball_column == 2 else -1, True)
            assert [step[1:3] for step in steps] == [(0, False)] * 8 + [last]


def test_keys_that_a_command_would_not_read_are_refused(cartpole, refused):
    assert "--episodes" in refused("play", cartpole, "eval.episodes=5")
    assert "eval.open_loop cannot change" in refused("eval", cartpole, "eval.open_loop=3")
