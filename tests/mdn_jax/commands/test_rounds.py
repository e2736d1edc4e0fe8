import dataclasses
import os
import shutil
import signal

import numpy as np
import pytest

import mdn_jax
from mdn_jax.data import folders
from mdn_jax.models.links import Link, Links
from mdn_jax.training.truncation import draw_within
from tests.mdn_jax.conftest import SMALL, small_fit
from tests.mdn_jax.simulators import triangle
from tests.processes import kill_during_saves, outcome, python, run, start, wait_until
from trainkeel import UserError

TASK = "tests.mdn_jax.simulators:triangle"
KEYS = SMALL | {"data.task": TASK, "data.simulations": 3000, "rounds.count": 3, "eval.draws": 100}


def observation(folder, values="0.3,0.6"):
    (folder / "seen.csv").write_text(f"x_0,x_1\n{values}\n")
    return folder / "seen.csv"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    keys = KEYS | {"rounds.observation": observation(folder)}
    return folder / "run", keys, mdn_jax.train(folder / "run", overrides=keys)


def simulated(folder):
    return folders.join(list(folders.read_chunks(folder)), "")[0]


def test_rounds_close_in_stay_inside_the_prior_and_do_not_narrow_the_posterior(finished):
    out, keys, results = finished
    thetas = [simulated(out / "rounds" / name) for name in "123"]
    assert [len(theta) for theta in thetas] == [1000] * 3 and thetas[2].std(0).max() < 0.1 < thetas[0].std(0).min()
    assert all((theta[:, 0] < theta[:, 1]).all() for theta in thetas)
    draws = mdn_jax.infer(out, keys["rounds.observation"]).values[0]
    assert draws.mean(0) == pytest.approx([0.3, 0.6], abs=0.008) and draws.std(0) == pytest.approx([0.03] * 2, rel=0.12)
    assert results["verdict"].endswith("in the regions that the rounds have simulated")
    tested = mdn_jax.evaluate(out, allow_code=True, overrides={"eval.simulations": 600})
    assert tested["simulations"] == 600 and tested["coverage_90"] == pytest.approx(0.9, abs=0.04)


def test_the_model_and_its_folder_serve_no_other_observation(finished, tmp_path):
    out, keys, _ = finished
    with pytest.raises(UserError, match="holds for its own observation only"):
        mdn_jax.load_model(mdn_jax.export(out, tmp_path / "model")).sample(0, [0.3, 0.61], 5)
    with pytest.raises(UserError, match="planned for another observation"):
        mdn_jax.train(out, overrides=keys | {"rounds.observation": observation(tmp_path, "0.1,0.2")})
    with pytest.raises(UserError, match=r"planned with another rounds\.count \(3\)"):
        mdn_jax.train(out, overrides=keys | {"rounds.count": 4})
    with pytest.raises(UserError, match="not from the prior"):
        mdn_jax.train(tmp_path / "other", overrides={"data.source": out / "rounds" / "2"})


def test_array_jobs_can_simulate_a_round(finished, tmp_path):
    folder = finished[0] / "rounds" / "3"
    (tmp_path / "3").mkdir()
    shutil.copy(folder / "proposals.npz", tmp_path / "3")
    made = [mdn_jax.simulate(tmp_path / "3", overrides={"data.task": TASK}, shard=f"{i}/2") for i in (1, 0)]
    assert [job["missing"] for job in made] == [500, 0]
    np.testing.assert_array_equal(*(next(folders.read_chunks(place))["x"] for place in (folder, tmp_path / "3")))


def test_a_folder_of_simulations_is_the_first_round_and_a_stop_between_rounds_continues(tmp_path):
    mdn_jax.simulate(tmp_path / "sims", overrides={"data.task": TASK, "data.simulations": 300, "run.seed": 1})
    keys = {"data.task": TASK, "data.source": tmp_path / "sims", "rounds.count": 2, "run.steps": 3}
    keys["rounds.observation"] = observation(tmp_path)
    stopped = mdn_jax.train(tmp_path / "run", preset="tiny", overrides=keys | {"run.max_minutes": 0})
    assert (stopped["status"], stopped["round"]) == ("out of time", 1)
    assert mdn_jax.train(tmp_path / "run", preset="tiny", overrides=keys)["status"] == "finished"
    assert len(simulated(tmp_path / "run" / "rounds" / "2")) == 100


def test_a_region_that_the_prior_never_reaches_is_widened_and_not_waited_for():
    task = triangle()
    links = Links((Link(mdn_jax.draw_simulations(task, 1).supports[0], "gaussian"),) * 2)
    mixture = {"log_weights": np.zeros(1), "means": np.array([[1.0, -1.0]]), "whiteners": 100 * np.eye(2)[None]}
    theta, region = draw_within(task, links, {"mixture": mixture, "threshold": np.float32(0)}, 50, 100_000, seed=0)
    assert len(theta) == 50 and region["mass"] == pytest.approx(50 / 100_000) and (np.abs(theta - 0.5) < 0.15).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rounds.observation": "nowhere.csv"}, "is not a file"),
        ({"rounds.observation": None}, "rounds.count has no effect without rounds.observation"),
        ({"data.simulations": 30}, "too few for the rounds"),
    ],
)
def test_bad_keys_are_refused_before_anything_is_simulated(keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        mdn_jax.train(tmp_path / "run", overrides=KEYS | {"rounds.observation": observation(tmp_path)} | keys)
    assert not (tmp_path / "run").exists()


def test_a_second_round_made_by_hand_is_warned_of(tmp_path, caplog):
    rng, keys = np.random.default_rng(0), {"run.steps": 1}
    theta = rng.normal(size=(500, 1))
    small_fit(theta, rng.normal(theta), keys).save(tmp_path / "first")
    small_fit(theta / 3, rng.normal(theta / 3), keys | {"run.init_from": tmp_path / "first"})
    assert "it will be too narrow" in caplog.text


@pytest.mark.slow
def test_kills_within_and_between_the_rounds_of_an_ensemble_change_nothing(tmp_path):
    def command(out):
        keys = ["model.ensemble=[joint,likelihood]", "model.likelihood.hidden=[8]", "rounds.count=2", "run.steps=12"]
        keys += [f"rounds.observation={observation(tmp_path)}", f"data.task={TASK}"]
        return python("-m", "mdn_jax", "train", "--preset=tiny", f"--out={out}", *keys)

    run(command(straight := tmp_path / "straight"))
    killed = tmp_path / "killed"
    for sign in ("rounds/1/run/checkpoints/step_*", "rounds/2/proposals.npz"):
        with start(command(killed)) as process:
            wait_until(lambda: any(killed.glob(sign)), process)  # noqa: B023
            os.killpg(process.pid, signal.SIGKILL)
    kill_during_saves(command(killed), killed, 1)
    (rows, files), (expected_rows, expected_files) = outcome(killed), outcome(straight)
    assert rows == expected_rows and files["model.safetensors"] == expected_files["model.safetensors"]


def test_a_first_round_from_a_file_must_fit_the_task(tmp_path):
    np.savez(tmp_path / "first.npz", theta=np.linspace([0, 0], [0.5, 1.5], 30), x=np.zeros((30, 2)))
    keys = KEYS | {"rounds.observation": observation(tmp_path), "data.source": tmp_path / "first.npz"}
    with pytest.raises(UserError, match=r"row 20, column b: 1\.03\d* is outside the support"):
        mdn_jax.train(tmp_path / "run", overrides=keys)


def test_an_observation_that_the_simulator_cannot_make_spoils_the_verdict(tmp_path):
    keys = {"data.task": TASK, "rounds.observation": observation(tmp_path, "300,600"), "rounds.count": 2}
    results = mdn_jax.train(
        tmp_path / "run", preset="tiny", overrides=keys | {"run.steps": 1, "rounds.candidates": 999}
    )
    assert "; but the simulator hardly makes anything like" in results["verdict"]


def test_a_task_that_names_its_columns_has_the_observation_checked_first(tmp_path):
    task = dataclasses.replace(triangle(), observations=["u", "v"])
    with pytest.raises(UserError, match="has no column u"):
        mdn_jax.train(tmp_path / "run", task=task, overrides={"rounds.observation": observation(tmp_path)})
    assert not (tmp_path / "run").exists()
