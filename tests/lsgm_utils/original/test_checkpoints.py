"""Importing the original's checkpoints."""

import os

import pytest
import torch
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.original.checkpoints import read_checkpoint
from tests.lsgm_utils.own import RECORDED
from trainkeel import open_checkpoint

pytestmark = pytest.mark.usefixtures("no_report")


def test_an_import_is_the_same_model_and_goes_on_training(command, refused, tmp_path):
    for weights in ("raw", "ema"):
        command("import", RECORDED / "binary.pt", "--out", tmp_path / "model", "--weights", weights)
        original = lsgm.load_original(RECORDED / "binary.pt", ema=weights == "ema")
        assert_close(lsgm.load_model(tmp_path / "model").state_dict(), original.state_dict())
    assert "data.source is not set" in refused("eval", tmp_path / "model")
    quick = "data.source=sample", "eval.samples=0", "eval.test_images=2", "likelihood.draws=1", "likelihood.tol=0.1"
    scores = command("eval", tmp_path / "model", *quick)
    assert (scores["dimensions"], scores["weights"], scores["data"]) == (784, "ema", "sample:test")
    words = "train-prior", "--from", tmp_path / "model", "--out", tmp_path / "more", "--preset", "tiny"
    assert command(*words, "data.source=sample", "run.steps=1", "eval.shown=0")["status"] == "finished"
    assert "only ema weights" in refused("import", RECORDED / "colour.pt", "--out", tmp_path / "x", "--weights", "raw")
    assert "lsgm-utils import" in refused("eval", RECORDED / "colour.pt")


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved, folder: saved.update(extra=Runs(folder / "ran")), "mkdir, which is never loaded"),
        (lambda saved, _: saved.pop("args"), "not a checkpoint of LSGM"),
        (lambda saved, _: saved["vae_state_dict"].pop("stem.bias"), "vae.stem.bias is nothing"),
        (lambda saved, _: vars(saved["args"]).update(num_channels_enc=16_000), "do not fit its args"),
        (lambda saved, _: vars(saved["args"]).update(num_groups_per_scale=10**9), "must be from 1 to 64"),
        (lambda saved, _: vars(saved["args"]).update(progressive="output_skip"), "progressive=output_skip"),
        (lambda saved, _: vars(saved["args"]).update(dataset="svhn"), "unknown data set"),
        (lambda saved, _: vars(saved["args"]).pop("decoder_dist"), "lack decoder_dist"),
    ],
)
def test_a_bad_checkpoint_is_named(refused, tmp_path, change, cause):
    saved = read_checkpoint(RECORDED / "colour.pt")
    change(saved, tmp_path)
    torch.save(saved, tmp_path / "bad.pt")
    assert cause in refused("import", tmp_path / "bad.pt", "--out", tmp_path / "model")
    assert os.listdir(tmp_path) == ["bad.pt"]


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_torn_checkpoint_is_named(refused, tmp_path, length):
    (tmp_path / "torn.pt").write_bytes((RECORDED / "colour.pt").read_bytes()[:length])
    assert "torn.pt" in refused("import", tmp_path / "torn.pt", "--out", tmp_path / "model")


def test_an_old_checkpoint_without_mixing_logit_init_keeps_its_trained_logits(tmp_path):
    saved = read_checkpoint(RECORDED / "binary.pt")
    del saved["args"].mixing_logit_init
    torch.save(saved, tmp_path / "old.pt")
    export = lsgm.import_original(tmp_path / "old.pt", tmp_path / "export")
    assert open_checkpoint(export).about["config"]["model"]["mixing_logit_init"] == -3
    assert_close(lsgm.load_model(export).state_dict(), lsgm.load_original(RECORDED / "binary.pt").state_dict())
