"""The ensembles, likelihoods, categories and rounds that earlier releases of mdn-jax stored open in this one."""

import json
import shutil
from pathlib import Path

import pytest

import mdn_jax
from tests.formats.posterior_samples import POINTS, outputs
from trainkeel import open_checkpoint


@pytest.fixture(scope="module", params=["mdn-jax-v2"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "formats" / f"{request.param}.zip", folder)
    return folder


@pytest.mark.parametrize("name", POINTS)
def test_a_posterior_computes_what_it_did(stored, name):
    expected = json.loads((stored / "outputs.json").read_text())[name]
    assert outputs(name, stored / name) == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_an_ensemble_in_rounds_continues(stored, tmp_path, caplog):
    out = shutil.copytree(stored / "rounds", tmp_path / "rounds")
    keys = {"run.steps": 3, "rounds.observation": stored / "seen.npz"}
    results = mdn_jax.train(out, config=open_checkpoint(out).about["config"], overrides=keys)
    assert results["step"] == 3 and "is at step 2" in caplog.text and "draws from a region" not in caplog.text
