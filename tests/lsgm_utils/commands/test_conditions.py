"""Conditional priors through the commands: classes, vectors, guidance and their refusals."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.commands.train_prior import build_trainer
from tests.lsgm_utils.own import QUIET, SMALL, SMALL_PRIOR, Pooling, pictures
from trainkeel import UserError

pytestmark = pytest.mark.usefixtures("no_report")
LEARNS = QUIET | {
    "run.steps": 200,
    "run.eval_every": 0,
    "batch_size": 128,
    "model": {"num_channels": 32, "num_blocks": 1, "embedding_dim": 8},
    "optimizer.lr": 2e-2,
    "objective.iw_sample_p": "drop_sigma2t_iw",
    "sampling.solver": "unipc",
    "likelihood": {"tol": 1e-3, "trace": "exact"},
    "eval.samples": 300,
}
CONSTANT = {"schedule": "constant", "warmup": 0}
CENTRES = np.array([[-3.0, 0], [3, 0], [0, 4]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs that tests must not change: `blobs` on three Gaussian classes, and `vae` and `prior` on labelled bars."""
    folder, rng = tmp_path_factory.mktemp("conditional"), np.random.default_rng(0)
    labels = rng.integers(3, size=2000)
    np.savez(folder / "z.npz", latents=rng.normal(CENTRES[labels]), labels=10 + labels)
    np.savez(folder / "bars.npz", images=pictures(), labels=np.arange(40) % 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkeel.training.loop.write_report", lambda folders: None)
        keys = {"model.conditioning": "class", "conditions.source": folder / "z.npz", "data.eval_fraction": 0.2}
        lsgm.train_prior(folder / "z.npz", folder / "blobs", config=[LEARNS], overrides=keys)
        data = {"data.source": folder / "bars.npz", "data.eval_fraction": 0.3}
        lsgm.train(folder / "vae", overrides=SMALL | data | {"model.light": {"hidden": [8], "latents": 2}})
        keys = {"model.conditioning": "class", "eval.shown": 2}
        lsgm.train_prior(folder / "vae", folder / "prior", overrides=SMALL_PRIOR | keys)
    return folder


def test_classes_are_learned_and_guidance_sharpens_them(command, folder, tmp_path):
    drawn = lsgm.sample(folder / "blobs", 600)
    assert drawn["labels"].tolist() == [0, 1, 2] * 200
    assert drawn["latents"].reshape(200, 3, 2).mean(0) == pytest.approx(CENTRES, abs=0.4)
    assert lsgm.sample(folder / "blobs", 600, classes="null")["latents"].mean(0) == pytest.approx([0, 4 / 3], abs=0.5)
    command("sample", folder / "blobs", "--class", 12, "--guidance", 2, "--n", 50, "--out", tmp_path / "x.npz")
    saved = np.load(tmp_path / "x.npz")
    assert set(saved["labels"]) == {2} and saved["arr_0"][:, 1].mean() > 4.2
    plain, guided = command("eval", folder / "blobs"), command("eval", folder / "blobs", "--guidance", 3)
    # The entropy of a class is ln 2πe = 2.84, and that of all three together is about 1.05 more.
    assert plain["latent_nll"] == guided["latent_nll"] == pytest.approx(2.84, abs=0.2)
    assert plain["class_accuracy"] > 0.93 and plain["class_spread"] == pytest.approx(1, abs=0.15)
    assert guided["class_accuracy"] > plain["class_accuracy"] and guided["sampling"]["guidance"] == 3


def test_vectors_are_learned_in_any_units(refused, tmp_path):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-2, 2, (2000, 2))
    latents, vectors = rng.normal(centres, 0.3), 500 + 100 * centres
    keys = {"model.conditioning": "vector"}
    lsgm.train_prior(latents, tmp_path / "run", config=[LEARNS], overrides=keys, conditions=vectors)
    drawn = lsgm.sample(tmp_path / "run", 200, vectors=np.array([[600, 400], [400, 500]]))["latents"]
    assert drawn.reshape(100, 2, 2).mean(0) == pytest.approx(np.array([[1, -1], [-1, 0]]), abs=0.2)
    right = lsgm.evaluate(tmp_path / "run", data=latents[:100], conditions=vectors[:100])
    wrong = lsgm.evaluate(tmp_path / "run", data=latents[:100], conditions=vectors[100:200])
    assert right["latent_nll"] == pytest.approx(np.log(2 * np.pi * np.e * 0.09), abs=0.4)
    assert wrong["latent_nll"] > right["latent_nll"] + 3 and "class_accuracy" not in right
    with pytest.raises(UserError, match="needs conditions of its own"):
        lsgm.evaluate(tmp_path / "run", data=latents)
    np.save(tmp_path / "long.npy", np.zeros((2, 3)))
    sample = "sample", tmp_path / "run", "--out", tmp_path / "x.npz"
    assert "give --vectors" in refused(*sample)
    assert "the prior takes 2" in refused(*sample, "--vectors", tmp_path / "long.npy")


@pytest.mark.parametrize("cache", [True, False])
def test_each_image_keeps_its_own_vector_through_the_split_and_the_cache(tmp_path, cache):
    images = pictures()
    vectors = images.mean((1, 2)) / 127.5 - 1
    keys = SMALL_PRIOR | {"model.conditioning": "vector", "data.eval_fraction": 0.3, "objective.cache": cache}
    trainer = build_trainer(Pooling(), tmp_path, overrides=keys, data=images, conditions=vectors)
    trainer.prepare(None)
    batch = trainer.batches.at(2)
    trainer.close()
    seen = (batch["latents"][:, 0] - 50) / 10 if cache else batch["images"]
    assert_close(batch["conditions"], seen.mean((2, 3)))
    held = trainer.origin.validation
    rows = np.arange(len(held))
    expected = held.load_batch(rows)["images"].mean((2, 3))
    assert trainer.origin.validation_conditions.take(rows) == pytest.approx(expected, abs=1e-5)


def test_a_prior_on_images_continues_exactly_and_exports_its_classes(command, folder, tmp_path):
    keys = SMALL_PRIOR | {"model.conditioning": "class", "label_dropout": 0.5}
    keys |= {f"{name}.{key}": value for name in ("optimizer", "vae_optimizer") for key, value in CONSTANT.items()}
    for name, lengths in (("straight", [4]), ("resumed", [2, 4])):
        for steps in lengths:
            lsgm.train_prior(folder / "vae", tmp_path / name, overrides=keys | {"run.steps": steps})
    command("export", tmp_path / "resumed", "--checkpoint", "last", "--out", tmp_path / "model")
    straight, resumed = lsgm.load_model(tmp_path / "straight"), lsgm.load_model(tmp_path / "model")
    assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    table = resumed.prior.embedding.table.weight
    assert resumed.prior.classes == ("0", "1") and table[:2].any(1).all() and not table[2].any()
    scores = command("eval", tmp_path / "model", "sampling.solver=unipc", "sampling.guidance=2")
    assert scores["conditioned_on"] == "class" and {"class_accuracy", "class_spread"} <= scores.keys()
    assert lsgm.evaluate(tmp_path / "model", data=pictures(30))["conditioned_on"] is None


def test_autoguidance_takes_a_weaker_prior_on_the_same_latents(command, refused, folder, runs, tmp_path, caplog):
    keys = SMALL_PRIOR | {"objective.vae": "frozen", "run.steps": 1}
    lsgm.train_prior(folder / "prior", tmp_path / "weak", overrides=keys)
    alone = lsgm.sample(tmp_path / "weak", 4)["images"]
    assert (lsgm.sample(folder / "prior", 4, guide=tmp_path / "weak", guidance=0)["images"] == alone).all()
    assert "trained apart" not in caplog.text
    scores = command("eval", folder / "prior", "--guide", tmp_path / "weak", "--guidance", 2)
    assert scores["sampling"]["guide"] == str(tmp_path / "weak")
    sample = "sample", folder / "prior", "--out", tmp_path / "x.png"
    assert "no effect at a guidance of 1" in refused(*sample, "--guide", tmp_path / "weak")
    assert "a VAE alone" in refused(*sample, "--guidance", 2, "--guide", folder / "vae")
    assert "of the shape" in refused(*sample, "--guidance", 2, "--guide", runs / "prior")
    assert "other conditions" in refused(*sample, "--guidance", 2, "--guide", folder / "blobs")
    other = SMALL | {"data.source": folder / "bars.npz", "model.light": {"hidden": [4], "latents": 2}}
    lsgm.train(tmp_path / "vae", overrides=other)
    lsgm.train_prior(tmp_path / "vae", tmp_path / "foreign", overrides=keys)
    assert "another VAE" in refused(*sample, "--guidance", 2, "--guide", tmp_path / "foreign")


def test_flags_that_a_model_cannot_follow_are_refused(refused, folder, runs, tmp_path):
    for model, words, cause in [
        (runs / "prior", ["--class", 1], "without labels"),
        (runs / "prior", ["--guidance", 2], "needs model.conditioning"),
        (runs / "vae", ["--guidance", 2], "a VAE alone"),
        (runs / "vae", ["sampling.guidance=2"], "a VAE alone"),
        (folder / "prior", ["--class", 2], "from 0 to 1"),
        (folder / "prior", ["--guidance", "nan"], "at least 0"),
        (folder / "prior", ["--class", "null", "--guidance", 2], "no effect with --class null"),
        (folder / "prior", ["--vectors", folder / "z.npz"], "model.conditioning=vector"),
        (folder / "prior", ["sampling.solver=unipc", "sampling.tol=0.1"], "no effect with sampling.solver=unipc"),
    ]:
        assert cause in refused("sample", model, "--out", tmp_path / "x.png", *words)
    assert "their source's labels" in refused("eval", folder / "prior", "conditions.eval_source=x.npy")
    assert not (tmp_path / "x.png").exists()


@pytest.mark.parametrize(
    ("keys", "array", "cause"),
    [
        ({"label_dropout": 0.2}, None, "no effect without model.conditioning"),
        ({"sampling.guidance": 2}, None, "needs model.conditioning"),
        ({}, np.zeros(10), "it needs model.conditioning"),
        ({"model.conditioning": "vector"}, None, "needs conditions.source"),
        ({"model.conditioning": "vector"}, np.zeros((9, 2)), "has 9 rows"),
        ({"model.conditioning": "vector"}, np.zeros((10, 2, 2)), r"expected vectors \[N, D\]"),
        ({"model.conditioning": "vector"}, np.full((10, 2), np.nan), "row 0: NaN"),
        ({"model.conditioning": "class"}, np.zeros((10, 2)), r"expected labels \[N\]"),
        ({"model.conditioning": "class"}, np.arange(10) / 2, "row 1: expected an integer"),
        ({"model.conditioning": "class", "label_dropout": 0, "sampling.guidance": 2}, np.zeros(10), "label_dropout"),
        ({"model.conditioning": "class", "conditions.eval_source": "x.npy"}, np.zeros(10), "no effect"),
    ],
)
def test_bad_conditions_are_named_before_anything_is_written(tmp_path, keys, array, cause):
    with pytest.raises(UserError, match=cause):
        lsgm.train_prior(torch.arange(10.0), tmp_path / "run", overrides=keys, conditions=array)
    assert not (tmp_path / "run").exists()


def test_images_without_labels_cannot_train_classes(tmp_path):
    with pytest.raises(UserError, match="needs labels"):
        lsgm.train_prior(Pooling(), tmp_path / "run", overrides={"model.conditioning": "class"}, data=pictures())
