"""What earlier releases stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import layered_flux
import mdn_jax
import tokenizer_train
from tests.formats.samples import EXPORTED, PACKAGES, PICTURES, outputs, pictures
from trainkeel import inspect_run, open_checkpoint, read_metrics

ARCHIVES = sorted((Path(__file__).parents[1] / "data" / "formats").glob("v*.zip"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.stem)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(request.param, folder)
    return folder


def test_there_are_samples():
    assert "v1.zip" in [path.name for path in ARCHIVES]


@pytest.mark.parametrize("folder", [*PACKAGES, *(f"{name}-export" for name in EXPORTED)])
def test_a_model_verifies_and_computes_what_it_did(stored, folder):
    assert [found["problem"] for found in inspect_run(stored / folder)["checkpoints"]] == [None]
    name = folder.removesuffix("-export")
    expected = json.loads((stored / "outputs.json").read_text())[name]
    assert outputs(name, stored / folder) == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", PACKAGES)
def test_a_run_continues_with_all_its_state(stored, name, tmp_path, caplog):
    out, package = shutil.copytree(stored / name, tmp_path / name), PACKAGES[name]
    before, parts = read_metrics(out), open_checkpoint(out).about["parts"]
    options = {"config": out / "config.yaml", "overrides": {"run.steps": 3}}
    second_stage = open_checkpoint(out).about["info"].get("stage") == 2
    results = package.train_prior(None, out, **options) if second_stage else package.train(out, **options)
    assert results["step"] == 3 and "is at step 2" in caplog.text
    assert read_metrics(out)[:-1] == before and set(open_checkpoint(out, "last").about["parts"]) >= set(parts)


def test_a_posterior_without_a_misfit_test_says_so(stored, caplog):
    assert np.isnan(mdn_jax.infer(stored / "posterior-export", [0.1, 0.2], draws=5).misfit_p_value).all()
    assert "saved without a misfit test" in caplog.text


def test_a_token_file_trains_a_prior(stored, tmp_path):
    keys = PICTURES | {"tokens.source": stored / "tokens.npz"}
    assert tokenizer_train.train_prior(stored / "tokenizer", tmp_path, overrides=keys)["metrics"]["loss/prior"] < 4


def test_cached_statistics_match_their_images(stored):
    found = tokenizer_train.fid(pictures(), stored / "statistics.npz", features=torch.nn.Flatten())
    assert found["fid"] == pytest.approx(0, abs=1e-3)


def test_a_folder_of_simulations_is_read_whole(stored, caplog):
    found = mdn_jax.evaluate(
        stored / "posterior", overrides={"data.source": stored / "simulations", "eval.simulations": 60}
    )
    assert found["simulations"] == 60 and "lacks" not in caplog.text


def test_a_layered_sample_and_a_result_are_read(stored):
    (sample,) = (path for path in (stored / "designs").iterdir() if path.is_dir())
    design, scores = layered_flux.read_design(sample), layered_flux.evaluate(sample.parent, stored / "decomposed")
    assert design.layers and scores["Layer PSNR"] > 5
    assert np.abs(design.merged[..., :3].astype(int) - design.image[..., :3]).max() <= 1
