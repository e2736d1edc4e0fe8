"""The recipes at their tiny size."""

import ast
import importlib
import json
from html import escape

import gymnasium as gym
import numpy as np
import pytest

import rl_tools
import tokenizer_train
from tests.processes import ROOT
from tools.recipes import designs_and_frames, identify_then_control, study, two_priors
from trainkeel import read_metrics

OURS = {path.parent.name for path in ROOT.glob("packages/*/src/*/__init__.py")}


def report(out, figures):
    page = (out / "report.html").read_text()
    assert json.loads((out / "comparison.json").read_text()) == figures
    assert page.count("src=") == page.count('src="data:') > 0
    assert all(escape(run.parent.name) in page for run in out.glob("*/metrics.jsonl"))
    return page


@pytest.mark.slow
def test_identify_then_control(tmp_path):
    figures = identify_then_control.recipe(tmp_path, tiny=True, seeds=1)
    page = report(tmp_path, figures)
    mass, length = figures["posterior"]
    assert length["median"] > 1.2 and length["95%"] - length["5%"] < 0.8  # The prior has 1 and 1.08.
    assert identify_then_control.LOW <= mass["5%"] < mass["95%"] <= identify_then_control.HIGH

    def true_pendulum():
        env = gym.make("Pendulum-v1").unwrapped
        env.m, env.l = identify_then_control.TRUTH
        return env

    scores = set()
    for name, (value,) in figures["returns"].items():
        run = tmp_path / f"{name}-0"
        assert value == rl_tools.evaluate(run, env=true_pendulum, overrides=["eval.episodes=4"])["mean_return"]
        assert f"<td>{name}</td><td>{value:.0f}</td>" in page
        scores.add(read_metrics(run)[-1]["eval/mean_return"])
    assert len(scores) == 3  # One seed, so only their pendulums set them apart.


def test_each_episode_draws_its_pendulum_from_its_seed():
    systems = np.array([[0.5, 1.5], [1.2, 0.7]])
    env, drawn = identify_then_control.Pendulum(systems), []
    for seed in [*range(12)] * 2:
        env.reset(seed=seed)
        drawn.append((env.m, env.l))
    assert drawn[:12] == drawn[12:] and set(drawn) == set(map(tuple, systems))


@pytest.mark.slow
def test_two_priors_and_its_repetition(tmp_path):
    figures = two_priors.recipe(tmp_path, tiny=True, seeds=1)
    page = report(tmp_path, figures)
    assert list(figures) == ["autoregressive", "score"]
    for name, (row,) in figures.items():
        assert row["distance"] > 0 and row["seconds"] > 0 and row["temperature"] in two_priors.TEMPERATURES
        assert f"<td>{name} prior</td><td>{row['distance']:.2f}</td>" in page
    assert not tokenizer_train.load_model(tmp_path / "autoregressive-0").classes

    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/checkpoints/*/manifest.json")}
    assert two_priors.recipe(tmp_path, tiny=True, seeds=1) == figures
    assert len(saved) == 3 and all(path.stat().st_mtime_ns == then for path, then in saved.items())


@pytest.mark.slow
def test_designs_and_frames(tmp_path, capsys):
    study.main(designs_and_frames.recipe, None, ["--tiny", "--out", str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[-1] == str(tmp_path / "report.html")
    scores = json.loads((tmp_path / "comparison.json").read_text())
    page = report(tmp_path, scores)
    assert scores["frames"]["frames"] > scores["designs"]["frames"]
    assert scores["designs"]["designs"] > scores["frames"]["designs"]
    unseen = tokenizer_train.evaluate(tmp_path / "both-0", data=designs_and_frames.designs(12, seed=1))
    assert unseen["images"] == 12 and scores["both"]["designs"] == [pytest.approx(unseen["psnr"], abs=0.02)]
    assert f"<td>{scores['both']['designs'][0]:.1f}</td>" in page


def test_a_run_that_stops_ends_the_recipe_and_then_continues(tmp_path):
    options = {"preset": "tiny", "overrides": ["run.steps=3", "run.max_minutes=1e-9", "eval.open_loop=0"]}
    with pytest.raises(SystemExit, match="stopped at step 1"):
        study.complete(rl_tools.train, tmp_path, **options)
    first = json.loads((tmp_path / "cpu_time.json").read_text())["seconds"]
    options["overrides"].pop(1)
    assert study.complete(rl_tools.train, tmp_path, **options) > first
    assert read_metrics(tmp_path)[-1]["step"] == 3


def test_the_error_is_that_of_the_mean():
    assert (study.with_error([1, 2, 3, 6], 2), study.with_error([5], 0)) == ("3.00 ± 1.08", "5")


def private_names(source):
    """What the code takes from our packages that they do not list, and every attribute with an underscore."""
    nodes, modules, used = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used += [(node.module, alias.name) for alias in node.names]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used += [(modules[x.value.id], x.attr) for x in attributes if getattr(x.value, "id", None) in modules]
    used += [tuple(module.rsplit(".", 1)) for module in modules.values() if "." in module]
    ours = [(module, name) for module, name in used if module.partition(".")[0] in OURS]
    unlisted = {name for module, name in ours if name not in getattr(importlib.import_module(module), "__all__", ())}
    return unlisted | {x.attr for x in attributes if x.attr.startswith("_") and not x.attr.endswith("__")}


def test_recipes_use_only_public_names():
    bad = "import rl_tools as rl, rl_tools.video\nfrom trainkeel.io.atomic import PathLike\nrl.stored, rl.train, x._y"
    assert private_names(bad) == {"video", "PathLike", "stored", "_y"}
    found = {path.name: private_names(path.read_text()) for path in ROOT.glob("tools/recipes/*.py")}
    assert len(found) >= 4 and not any(found.values()), found
