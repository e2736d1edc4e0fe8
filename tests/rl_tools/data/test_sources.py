import json
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest

import rl_tools
from rl_tools.data.sources import open_source
from rl_tools.models.config import ModelConfig
from rl_tools.models.observations import Observations
from rl_tools.spaces.actions import Actions
from tests.rl_tools.worlds import Echo
from trainkeel.errors import UserError

# Two episodes: two steps to a terminal state, and three steps to a time limit.
OBSERVED = np.float32([[0], [1], [2], [10], [11], [12], [13]])
STEPS = {"actions": np.float32([[-1], [1], [0], [0.5], [-0.5]]), "rewards": np.float32([1, 2, 3, 4, 5])}
ENDS = {"terminations": np.array([0, 1, 0, 0, 0], bool), "truncations": np.array([0, 0, 0, 0, 1], bool)}
CLEAN = {"observations": OBSERVED, **STEPS, **ENDS}
BEFORE, AFTER = OBSERVED[[0, 1, 3, 4, 5]], OBSERVED[[1, 2, 4, 5, 6]]


def rows_of(data):
    source = open_source(data)
    observed, acted = source.spaces()
    runs = list(source.rows(Observations(observed, ModelConfig()), Actions(acted)))
    return {name: np.concatenate([run[name] for run in runs]).squeeze().tolist() for name in runs[0]}


def test_each_row_holds_the_action_and_reward_that_led_to_it():
    assert rows_of(CLEAN) == {
        "observation": [0, 1, 2, 10, 11, 12, 13],
        "action": [0, -1, 1, 0, 0, 0.5, -0.5],
        "reward": [0, 1, 2, 0, 3, 4, 5],
        "is_first": [1, 0, 0, 1, 0, 0, 0],
        "is_last": [0, 0, 1, 0, 0, 0, 1],
        "is_terminal": [0, 0, 1, 0, 0, 0, 0],
    }


LAYOUTS = {
    "D4RL": {
        "observations": BEFORE,
        "next_observations": AFTER,
        **STEPS,
        "terminals": [0.0, 1, 0, 0, 0],
        "timeouts": [0, 0, 0, 0, 1],
    },
    "no time limits marked": {"obs": BEFORE, "next_obs": AFTER, **STEPS, "terminated": ENDS["terminations"]},
    "columns and doubles": {key: np.float64(x).reshape(len(x), 1) for key, x in CLEAN.items()},
    "capitals": {key.title(): x for key, x in CLEAN.items()},
    "other arrays beside them": CLEAN | {"infos": np.array([{}], object), "qpos": np.ones(5)},
    "dones and time limits": {"obs": OBSERVED, **STEPS, "dones": [0, 1, 0, 0, 1], "truncateds": ENDS["truncations"]},
    "dones and terminals": {"obs": OBSERVED, **STEPS, "dones": [0, 1, 0, 0, 1], "terminal": ENDS["terminations"]},
    "two precisions": CLEAN | {"observations": BEFORE, "next_observations": np.float64(AFTER) + 1e-9},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_as_people_save_them(layout, tmp_path):
    np.savez(tmp_path / "x.npz", **LAYOUTS[layout])
    assert rows_of(tmp_path / "x.npz") == rows_of(CLEAN)


def test_a_folder_or_a_pattern_with_one_episode_in_each_file(tmp_path):
    for name, seen, steps in [("a.npz", slice(3), slice(2)), ("b.npz", slice(3, 7), slice(2, 5))]:
        np.savez(tmp_path / name, observations=OBSERVED[seen], **{key: x[steps] for key, x in (STEPS | ENDS).items()})
    (tmp_path / "._a.npz").write_bytes(b"\0\5\26\7")
    assert rows_of(tmp_path) == rows_of(tmp_path / "*.npz") == rows_of(CLEAN)


def test_a_missing_final_observation_costs_only_a_truncated_episodes_last_step(caplog):
    rows = rows_of(CLEAN | {"observations": BEFORE})
    assert (rows["observation"], rows["reward"]) == ([0, 1, 1, 10, 11, 12], [0, 1, 2, 0, 3, 4])
    assert "1 terminal steps are taken to change nothing, and the last steps of 1 other" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, "has no array named rewards; it holds observations, actions"),
        ({"terminations": None, "truncations": None, "dones": np.ones(5)}, "dones does not say how the episodes ended"),
        ({"terminations": None, "truncations": None, "episode_starts": np.ones(5)}, "episode_starts does not say"),
        ({"rewards": np.ones((5, 3))}, "the steps of all episodes follow each other"),
        ({"observations/arm": OBSERVED}, "has both observations and arrays within it"),
        ({"observations": OBSERVED[:6]}, "has 6 observations for 5 steps; expected 7"),
        ({"actions": STEPS["actions"][:4]}, "has 4 actions but 5 rewards"),
        ({"rewards": [1, 2, 3, np.nan, 5]}, "episode 1: the reward of step 1 is not finite"),
        (
            {"observations": OBSERVED + np.inf},
            "episode 0: the observation observation holds a value that is not finite",
        ),
        ({"truncations": [0, 0, 0, 0, 2]}, "truncations must hold only 0 and 1"),
        ({"obs": OBSERVED}, "has both observations and obs"),
        ({"actions": np.array([{}] * 5, object)}, "pickled Python objects"),
        ({"about": json.dumps({"version": 2, "spaces": {"observation": 0, "action": 0}})}, "format version 2"),
    ],
)
def test_bad_files_are_named(change, message, tmp_path):
    np.savez(tmp_path / "x.npz", **{key: x for key, x in (CLEAN | change).items() if x is not None})
    with pytest.raises(UserError, match=f"x.npz.*{message}"):
        rows_of(tmp_path / "x.npz")


def test_minari_by_id_by_path_and_as_an_object(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, plain = gym.make("CartPole-v1"), {key: [] for key in ("observations", "actions", "rewards", "terminations")}
    buffers = []
    for seed in range(2):
        episode = {"observations": [env.reset(seed=seed)[0]], "actions": [], "rewards": [], "terminations": []}
        while not any(episode["terminations"]):
            obs, reward, terminated, *_ = env.step(seed)
            for values, value in zip(episode.values(), (obs, seed, reward, terminated), strict=True):
                values.append(value)
        plain = {key: plain[key] + episode[key] for key in plain}
        buffers.append(minari.data_collector.EpisodeBuffer(**episode, truncations=[False] * len(episode["rewards"])))
    with warnings.catch_warnings(action="ignore"):
        dataset = minari.create_dataset_from_buffers("ours/cartpole-v0", buffers, env)
    assert rows_of("ours/cartpole-v0") == rows_of(tmp_path / "ours/cartpole-v0") == rows_of(dataset) == rows_of(plain)
    with pytest.raises(UserError, match="minari download"):
        rows_of("ours/cartpole-v1")


def test_a_replay_gives_its_rows_environment_by_environment(train):
    rows = rows_of(train("env.time_limit=4", "run.steps=10", "replay.capacity=1000", env=Echo))
    observed, first = np.array(rows["observation"]), np.array(rows["is_first"])
    assert len(first) > 40 and (observed[first, 1] == 0).all() and (np.diff(observed[:, 1])[~first[1:]] == 1).all()
    np.testing.assert_array_equal(np.argmax(rows["action"], 1)[~first] - 2, observed[~first, 0])


def test_repeated_episodes_and_forbidden_actions_are_counted(caplog):
    data = CLEAN | {"actions": np.array([0, 1, 1, 0, 1]), "action_mask": np.tile([1, 0], (7, 1))}
    source = open_source([data, data])
    actions = Actions(source.spaces()[1])
    actions.masked = True
    list(source.rows(Observations(source.spaces()[0], ModelConfig()), actions))
    assert "6 of 10 actions are forbidden" in caplog.text and "2 episodes repeat another" in caplog.text


def test_an_export_has_no_replay(cartpole, tmp_path):
    with pytest.raises(UserError, match="holds no replay"):
        open_source(rl_tools.export(cartpole, tmp_path / "export"))
