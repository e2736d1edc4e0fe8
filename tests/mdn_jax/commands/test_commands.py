import csv
import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest

import mdn_jax
from mdn_jax.__main__ import main
from mdn_jax.commands.evaluate import Monitor
from mdn_jax.config import PRESETS
from tests.processes import ENV, outcome, python, saved_step, start, wait_until
from trainkeel import UserError, open_checkpoint, read_metrics, write_export

KEYS = ["--preset", "tiny", "data.parameters=[slope,=level]", "data.support.slope=[0,2]", "run.steps=30"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    theta = rng.uniform(0, 2, (1000, 2))
    table = np.hstack([theta, theta + 0.1 * rng.normal(size=theta.shape)])
    np.savetxt(folder / "table.csv", table, delimiter=";", header="slope;=level;u;v", comments="")
    (folder / "seen.csv").write_text("site,v,u\n=north,0.5,1.5\nsouth,1.5,0.5\n")
    assert main(["train", *KEYS, f"data.source={folder}/table.csv", "--out", str(folder / "run")]) == 0
    return folder / "run"


def command(capsys, *words, status=0):
    assert main([str(word) for word in words]) == status
    out, error = capsys.readouterr()
    return error if status else out


def test_the_report_holds_the_plots_and_eval_uses_held_out_rows_only(run, capsys, tmp_path):
    assert all(f"{name}, step 30" in (run / "report.html").read_text() for name in ("corner", "ranks", "coverage"))
    results = json.loads(command(capsys, "eval", run, "eval.simulations=1000", "eval.c2st=true", "--plots", tmp_path))
    assert (results["simulations"], results["judged_on"]) == (100, "the validation rows")
    best = min(row["eval/joint_loss"] for row in read_metrics(run))  # A row is the mean of two steps.
    assert -best - 1e-4 <= results["log_density"] < -best + 0.1 and results["log_density"] > 1
    assert results["c2st"] < 0.7 and list(results["parameters"]) == ["slope", "=level"]
    assert sorted(os.listdir(tmp_path)) == ["corner.png", "coverage.png", "ranks.png"]


def test_infer_matches_columns_by_name_and_keeps_text_as_text(run, capsys, tmp_path):
    command(capsys, "export", run, "--out", tmp_path / "model")
    table = command(
        capsys, "infer", tmp_path / "model", "--observations", run.parent / "seen.csv", "--out", tmp_path / "d.csv"
    )
    assert re.search(r"=north +slope +1\.[45]", table) and re.search(r"south +slope +0\.[45]", table)
    header, *rows = csv.reader((tmp_path / "d.csv").read_text().splitlines())
    assert header == ["observation", "draw", "slope", "'=level"] and rows[1][:2] == ["'=north", "1"]
    draws = mdn_jax.infer(run, [[1.5, 0.5], [0.5, 1.5]])
    np.testing.assert_array_equal(np.array([row[2:] for row in rows], "f4"), draws.values.reshape(-1, 2))


def test_arviz_export(run, tmp_path):
    arviz = pytest.importorskip("arviz")
    (tmp_path / "link.nc").symlink_to("d.nc")
    draws = mdn_jax.infer(run, run.parent / "seen.csv", tmp_path / "link.nc")
    saved = arviz.from_netcdf(tmp_path / "d.nc")
    np.testing.assert_array_equal(saved.posterior["slope"].sel(observation="south")[0], draws["slope"][1])
    one = mdn_jax.Draws(draws.values[:1], draws.names, ("0",), draws.x[:1]).to_arviz()
    assert dict(one.posterior.sizes) == {"chain": 1, "draw": 4000} and one.observed_data["x"].size == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --out {new}", "set one of data.task"),
        ("train --out {new} data.task=two_mons", "did you mean two_moons"),
        ("train --out {new} data.source={table}", "set data.parameters"),
        (
            "train --out {new} data.source={table} data.parameters=[slope] data.support.slope=unit",
            "row 2, column slope",
        ),
        ("train --out {run} {keys} data.source={table} data.ignore=[v]", "data is not what this run was trained on"),
        ("train --out {run} {keys} data.source={table} model.components=4", "model.components was 3"),
        ("infer {run} --observations {table} --out {table}", "is an input"),
        ("infer {run} --observations {run}/../seen.csv --out {table}", "is an input"),
        ("infer {run} --observations {run}/../seen.csv --summary-out {table}", "is an input"),
        ("infer {run} --observations {table} --out {new}.csv --summary-out {new}.csv", "named twice"),
        ("infer {run} --observations {table} --plot {run}/media/corner/1.png", "belongs to the run"),
        ("eval {run} --plots {run}/media", "belongs to the run"),
        ("export {run} --out {run}/checkpoints/mine", "belongs to the run"),
        ("import {run} --out {run}", "is an input"),
        ("simulate --out {run}/cache data.task=ar1", "belongs to the run"),
        ("infer {run} --observations {table} --out {new}.txt", "must end in"),
        ("infer {run} --observations {table} --draws 1000000000", "the limit"),
        ("train --out {new} data.source=s3://bucket/t.csv", "is an address"),
        ("eval {run} data.source=s3://bucket/t.csv", "is an address"),
        ("infer {run} --observations s3://bucket/t.csv", "is an address"),
        ("eval {run} optimizer.lr=1", "no effect"),
        ("eval {run} data.eval_fraction=0.5", "no effect"),
        ("eval {run} data.task=slcp", "the model has"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(run, capsys, tmp_path, words, message):
    words = words.format(run=run, table=run.parent / "table.csv", new=tmp_path / "new", keys=" ".join(KEYS))
    assert message in command(capsys, *words.split(), status=2).splitlines()[-1]
    assert not os.listdir(tmp_path)


def test_a_file_that_the_task_reads_is_no_output(run, tmp_path):
    found = open_checkpoint(run)
    (given := tmp_path / "covariates.csv").write_text("a\n1\n")
    config = found.about["config"]
    config["data"]["task_kwargs"] = {"files": {"covariates": str(given)}}
    write_export(tmp_path / "model", {"model": found.read("model")}, info=found.about["info"], config=config)
    with pytest.raises(UserError, match="is an input"):
        mdn_jax.infer(tmp_path / "model", [1, 1], given)


def test_results_may_lie_beside_the_simulations_but_not_among_them(run, tmp_path):
    found, sims = open_checkpoint(run), tmp_path / "sims"
    mdn_jax.simulate(sims, overrides=["data.task=two_moons", "data.simulations=10"])
    config = found.about["config"]
    config["data"]["source"] = str(sims)
    write_export(tmp_path / "model", {"model": found.read("model")}, info=found.about["info"], config=config)
    for _ in range(2):
        mdn_jax.infer(tmp_path / "model", [1, 1], sims / "draws.csv")
    with pytest.raises(UserError, match="is an input"):
        mdn_jax.infer(tmp_path / "model", [1, 1], next((sims / "chunks").iterdir()))


def test_another_tools_diagnostics_are_not_replaced(run, capsys, tmp_path):
    (tmp_path / "diagnostics.json").write_text('{"rhat": 1.01}')
    words = ["train", *KEYS, f"data.source={run.parent}/table.csv", "--out", tmp_path]
    assert "not written by mdn-jax" in command(capsys, *words, status=2)
    assert os.listdir(tmp_path) == ["diagnostics.json"]


def test_code_that_a_model_names_is_imported_only_on_request(run, capsys, tmp_path):
    found = open_checkpoint(run)
    info, config = found.about["info"], found.about["config"]
    config["data"] |= {"task": "not_there:task", "source": None}
    write_export(tmp_path / "a", {"model": found.read("model")}, info=info, config=config)
    assert "--allow-code" in command(capsys, "eval", tmp_path / "a", status=2)
    info["model"]["summary"] = "not_there:network"
    write_export(tmp_path / "b", {"model": found.read("model")}, info=info)
    with pytest.raises(ValueError, match="allow_code=True"):
        mdn_jax.load_model(tmp_path / "b")
    with pytest.raises(ValueError, match="No module named 'not_there'"):
        mdn_jax.load_model(tmp_path / "b", allow_code=True)


@pytest.mark.slow
def test_a_killed_run_continues_exactly(run, tmp_path):
    words = ["train", *KEYS, f"data.source={run.parent}/table.csv", "--out", str(tmp_path)]
    with start(python("-m", "mdn_jax", *words)) as process:
        wait_until(lambda: saved_step(tmp_path) >= 6, process)  # In the second trial, while the first one waits.
        os.killpg(process.pid, signal.SIGKILL)
    assert saved_step(tmp_path) < 30 and main(words) == 0
    (rows, files), (straight_rows, straight_files) = outcome(tmp_path), outcome(run)
    assert rows == straight_rows
    assert all(files[name] == straight_files[name] for name in ("model.safetensors", "raw.safetensors", "course.json"))


@pytest.mark.slow
def test_batches_shard_over_devices_with_the_same_result_and_no_torch(run):
    script = f"""
import sys, jax, mdn_jax, numpy as np
from mdn_jax.training.updates import Updater
losses, rows = Updater.losses, set()

def watched(self, weights, batch, key):
    found = losses(self, weights, batch, key)
    jax.debug.inspect_array_sharding(found, callback=lambda sharding: rows.add(sharding.shard_shape(found.shape)))
    return found

Updater.losses = watched
table = np.loadtxt({str(run.parent / "table.csv")!r}, delimiter=";", skiprows=1)
before = dict(jax.config.values)
fitted = mdn_jax.fit(table[:, :2], table[:, 2:], support=[(0, 2), "real"], preset="tiny", overrides=["run.steps=30"])
assert jax.device_count() == 2 and "torch" not in sys.modules and before == dict(jax.config.values)
assert (24,) in rows and (48,) not in rows, rows  # Of the preset's batch of 48.
print(fitted.log_prob(table[:, :2], table[:, 2:]).mean())
"""
    done = subprocess.run(python("-c", script), env=ENV | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    table = np.loadtxt(run.parent / "table.csv", delimiter=";", skiprows=1)
    assert float(done.stdout) == pytest.approx(
        mdn_jax.load_model(run).log_prob(table[:, :2], table[:, 2:]).mean().item(), abs=0.01
    )


def test_every_preset_loads_and_names_a_task_while_help_imports_no_jax():
    assert all(mdn_jax.get_task(mdn_jax.train_config(name).data.task) for name in PRESETS.describe())
    script = "import sys; from mdn_jax.__main__ import main; main(['presets']); sys.exit('jax' in sys.modules)"
    assert subprocess.run(python("-c", script), capture_output=True).returncode == 0


def test_an_export_knows_which_weights_it_holds(run, capsys, tmp_path):
    command(capsys, "export", run, "--weights", "raw", "--out", tmp_path)
    raw, ema = (json.loads(command(capsys, "eval", run, "--weights", kind)) for kind in ("raw", "ema"))
    assert json.loads(command(capsys, "eval", tmp_path)) == raw and raw["log_density"] != ema["log_density"]
    assert (raw["weights"], ema["weights"], ema["step"]) == ("raw", "ema", 30)
    assert "holds only raw" in command(capsys, "eval", tmp_path, "--weights", "ema", status=2)
    with pytest.raises(UserError, match="expected auto, ema or raw"):
        mdn_jax.load_model(run, weights="row")


def test_fit_refuses_the_keys_of_files():
    with pytest.raises(UserError, match=r"data\.eval_source has no effect"):
        mdn_jax.fit(np.zeros((9, 1)), np.zeros((9, 1)), overrides=["data.eval_source=held.csv"])


def test_judging_the_training_table_is_reported(run, caplog):
    table = str(run.parent / "table.csv")
    keys = {"source": table, "eval_source": table, "parameters": ["slope", "=level"]}
    Monitor(mdn_jax.train_config(overrides={"data": keys}), mdn_jax.load_model(run).spec, None, None)
    assert "rows that were trained on" in caplog.text
