"""The original's checkpoints and data files."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.original.checkpoints import _read
from lsgm_utils.stored import read_data
from tests.lsgm_utils.own import RECORDED, SMALL, pictures
from trainkeel import UserError, open_checkpoint
from trainkeel.vision import DataConfig, open_data, to_pixels

pytestmark = pytest.mark.usefixtures("no_report")


def pixels(images):
    return to_pixels(images.load_batch(np.arange(len(images)))["images"])


def write_lmdb(path, values, first=0):
    with pytest.importorskip("lmdb").open(str(path)) as database, database.begin(write=True) as transaction:
        for index, value in enumerate(values, first):
            transaction.put(str(index).encode(), value)


def encoded(image):
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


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
    change(saved := _read(RECORDED / "colour.pt"), tmp_path)
    torch.save(saved, tmp_path / "bad.pt")
    assert cause in refused("import", tmp_path / "bad.pt", "--out", tmp_path / "model")
    assert os.listdir(tmp_path) == ["bad.pt"]


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_torn_checkpoint_is_named(refused, tmp_path, length):
    (tmp_path / "torn.pt").write_bytes((RECORDED / "colour.pt").read_bytes()[:length])
    assert "torn.pt" in refused("import", tmp_path / "torn.pt", "--out", tmp_path / "model")


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_lmdb_holds_raw_or_encoded_images_and_works_in_workers(tmp_path, monkeypatch):
    images = pictures(12)
    images[0, 0, 0] = 255, 216, 255  # As a JPEG starts.
    write_lmdb(tmp_path / "train.lmdb", [image.tobytes() for image in images])
    write_lmdb(tmp_path / "validation.lmdb", map(encoded, images[:3]))
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0), reader=read_data)
    assert np.array_equal(pixels(data.train), images) and np.array_equal(pixels(data.test), images[:3])
    monkeypatch.setattr("trainkeel.vision.data.image_set.CACHE_BYTES", 0)
    keys = {"data.source": str(tmp_path), "data.workers": 1, "model.light.hidden": [8]}
    lsgm.train(tmp_path / "run", overrides=SMALL | keys)
    assert lsgm.evaluate(tmp_path / "run", overrides=["eval.samples=0"])["data"].endswith("validation.lmdb")


def test_a_bad_lmdb_is_named(tmp_path):
    write_lmdb(tmp_path / "from-1", [bytes(12)], first=1)
    write_lmdb(tmp_path / "text", [bytes(12), b"hello"])
    write_lmdb(tmp_path / "torn", [bytes(30_000)] * 9)
    os.truncate(tmp_path / "torn" / "data.mdb", 50_000)
    for name, cause in {"from-1": "no key 0", "text": r"text\[1\]", "torn": "cut short"}.items():
        with pytest.raises(UserError, match=cause):
            read_data(tmp_path / name)


def test_omniglot_is_stored_by_columns(tmp_path):
    images = pictures(5, 28, 1)
    columns = np.stack([image[..., 0].flatten("F") / 255 for image in images], 1)
    savemat(file := Path(tmp_path / "chardata.mat"), {"data": columns, "testdata": columns[:, :2], "target": np.eye(2)})
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0), reader=read_data)
    assert np.array_equal(pixels(data.train), images) and np.array_equal(pixels(data.test), images[:2])
    for arrays, cause in (
        ({"data": columns.T}, "expected .784, N"),
        ({"data": 9 * columns}, "outside 0 to 1"),
        ({"x": 1}, "only: x"),
    ):
        savemat(file, arrays)
        with pytest.raises(UserError, match=cause):
            read_data(file)


def test_an_old_checkpoint_without_mixing_logit_init_keeps_its_trained_logits(tmp_path):
    saved = _read(RECORDED / "binary.pt")
    del saved["args"].mixing_logit_init
    torch.save(saved, tmp_path / "old.pt")
    export = lsgm.import_original(tmp_path / "old.pt", tmp_path / "export")
    assert open_checkpoint(export).about["config"]["model"]["mixing_logit_init"] == -3
    assert_close(lsgm.load_model(export).state_dict(), lsgm.load_original(RECORDED / "binary.pt").state_dict())
