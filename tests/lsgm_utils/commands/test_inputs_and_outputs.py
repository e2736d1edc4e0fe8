"""No output replaces an input, and no score is fitted on what it scores."""

import numpy as np
import pytest
from PIL import Image

import lsgm_utils as lsgm
from trainkeel.vision import open_data, pixel_frechet_distance

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = ["run.steps=1", "eval.shown=0", "eval.images=2"]
QUICK = ["eval.samples=8", "eval.test_images=2", "likelihood.draws=1"]


def test_no_output_replaces_what_the_model_reads(tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for level in range(4):
        Image.new("L", (28, 28), 60 * level).save(f"photos/{level}.png")
    np.savez("reference.npz", np.zeros((2, 28, 28), np.uint8))
    lsgm.train("vae", preset="tiny", overrides=[*SHORT, "data.source=photos", "eval.sample_reference=reference.npz"])
    for verb in ("sample", "reconstruct"):
        for out in ("reference.npz", "photos/0.png", "photos/new.png"):
            assert "input" in refused(verb, "vae", "--out", out)
    assert "input" in refused("train", "--preset", "tiny", "--out", "photos", "data.source=photos")
    assert "input" in refused("train-prior", "--from", "vae", "--out", "photos")
    assert len(list((tmp_path / "photos").iterdir())) == 4


def test_other_images_are_compared_on_the_components_of_the_training_images(runs, tmp_path):
    others = np.random.default_rng(0).integers(0, 256, (10, 28, 28), np.uint8)
    scores = lsgm.evaluate(runs / "vae", data=others, overrides=[*QUICK, "eval.fit_images=4000"])
    train = open_data(lsgm.train_config("tiny").data).train
    expected = pixel_frechet_distance(lsgm.sample(runs / "vae", 8)["images"], others, train)
    assert scores["frechet_distance"] == pytest.approx(expected, rel=0.01)
    assert scores["frechet_features"] == "64 principal components of the training images' pixels"


def test_other_latents_are_compared_on_the_components_of_the_training_latents(tmp_path):
    latents = np.random.default_rng(0).normal(size=(43, 4))
    np.save(tmp_path / "z.npy", latents[3:])
    lsgm.train_prior(tmp_path / "z.npy", tmp_path / "run", preset="tiny", overrides=SHORT)
    scores = lsgm.evaluate(tmp_path / "run", data=latents[:3], overrides=QUICK)
    assert scores["frechet_features"] == "4 principal components of the latents"
    (tmp_path / "z.npy").unlink()
    scores = lsgm.evaluate(tmp_path / "run", data=latents[:3], overrides=QUICK)
    assert scores["frechet_features"] == "2 principal components of the scored latents"
