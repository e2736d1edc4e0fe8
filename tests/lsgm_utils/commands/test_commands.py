"""The commands, run on the built-in backbones."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import sqrtm

import lsgm_utils as lsgm
from tests.lsgm_utils.own import SMALL, pictures
from trainkeel.vision import open_data

pytestmark = pytest.mark.usefixtures("no_report")


def test_eval_names_the_bound_the_estimate_and_the_dimensions(runs, command):
    scores = command("eval", runs / "prior", "likelihood.draws=3", "likelihood.probes=2", "eval.samples=0")
    assert (scores["draws"], scores["dimensions"], scores["images"], scores["weights"]) == (3, 784, 48, "ema")
    assert scores["nll_estimate"] < scores["nelbo"] == pytest.approx(scores["reconstruction"] + scores["kl"])
    assert scores["bits_per_dim"] == pytest.approx(scores["nelbo"] / 784 / math.log(2))
    assert 0 < scores["trace_standard_error"] < scores["nelbo_standard_error"] and len(scores["kl_per_group"]) == 2


def test_the_frechet_distance_is_on_the_training_images_principal_components(runs):
    scores, samples = lsgm.evaluate(runs / "vae", overrides=["eval.fit_images=5000"]), lsgm.sample(runs / "vae", 100)
    data = open_data(lsgm.train_config("tiny").data)
    train, test = (
        x.load_batch(np.arange(len(x)))["images"].reshape(len(x), -1) / 2 + 0.5 for x in (data.train, data.test)
    )
    components = np.linalg.svd(train - train.mean(0), full_matrices=False)[2][:64].T
    a, b = test @ components, samples["images"].reshape(100, -1) / 255 @ components
    spreads = np.cov(a.T) + np.cov(b.T) - 2 * sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    assert scores["frechet_distance"] == pytest.approx(np.square(a.mean(0) - b.mean(0)).sum() + np.trace(spreads), 1e-2)
    assert scores["frechet_features"].startswith("64 principal components")


def test_padding_is_not_scored_and_a_normal_decoder_gives_a_density(tmp_path):
    images, keys = pictures(side=6, channels=2) * np.float32(1e-3), {"model.padding": 1, "model.light.hidden": [8]}
    lsgm.train(tmp_path, overrides=SMALL | keys | {"data.channels": 2}, data=images)
    scores = lsgm.evaluate(tmp_path, data=images)
    assert scores["dimensions"] == 72 and scores["likelihood"].startswith("density")
    assert scores["reconstruction"] == pytest.approx(
        72 * (math.log(2 * math.pi) + 1) / 2, rel=0.2
    )  # It starts at N(0, 1).
    samples = lsgm.sample(tmp_path, 3)["images"]
    assert samples.shape == (3, 6, 6, 2) and samples.dtype == np.float32 and samples.max() <= images.max()


def test_an_export_stands_alone_and_samples_follow_the_seed(runs, command, tmp_path):
    shutil.copytree(runs / "prior", tmp_path / "run")
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    shutil.rmtree(tmp_path / "run")
    command("sample", tmp_path / "model", "--n", 5, "--seed", 3, "--out", tmp_path / "x.npz")
    same, other = (lsgm.sample(runs / "prior", 5, seed=seed)["images"] for seed in (3, 4))
    assert np.array_equal(np.load(tmp_path / "x.npz")["arr_0"], same) and not np.array_equal(same, other)
    cold = lsgm.sample(runs / "prior", 2, temperature=0, overrides=["sampling.solver=ancestral", "sampling.steps=20"])
    assert np.ptp(cold["images"], axis=0).max() <= 1  # A matmul may round its rows differently.
    state = torch.get_rng_state()
    raw, average = (lsgm.load_model(runs / "prior", weights=kind).prior.mixing_logit for kind in ("raw", "auto"))
    assert not torch.equal(raw, average) and torch.equal(torch.get_rng_state(), state)


def test_a_colour_folder_goes_through_every_command(command, tmp_path):
    (folder := tmp_path / "fotos é").mkdir()
    for index, image in enumerate(pictures(20, 12)):
        Image.fromarray(image).resize((12 + index, 12)).save(folder / f"{index}.png")
    quick = "run.steps=2", "eval.shown=2", "eval.samples=4"
    command(
        "train", "--preset", "tiny", "--out", tmp_path / "vae", f"data.source={folder}", "data.image_size=8", *quick
    )
    ncsnpp = "model.backbone=ncsnpp", "model.num_channels=8", "model.fir=true", "objective.vae=frozen"
    command("train-prior", "--from", tmp_path / "vae", "--out", tmp_path / "prior", *quick, *ncsnpp)
    assert command("eval", tmp_path / "prior")["likelihood"] == "probability of 8-bit values"
    command("sample", tmp_path / "prior", "--n", 4, "--out", tmp_path / "grid.png")
    assert Image.open(tmp_path / "grid.png").size == (22, 22)
    results = command("reconstruct", tmp_path / "prior", "--source", folder, "--out", tmp_path / "back.npz")
    assert results["n"] == 20 and np.load(tmp_path / "back.npz")["arr_0"].shape == (20, 8, 8, 3)
    again = command(
        "train-prior", "--config", tmp_path / "prior" / "config.yaml", "--out", tmp_path / "prior", "run.steps=3"
    )
    assert again["step"] == 3


def test_fid_is_added_against_the_originals_statistics(runs, tmp_path, monkeypatch):
    class Inception:
        name, fingerprint = "inception", "0"

        def __init__(self, *args):
            pass

        def __call__(self, pixels):
            return pixels.flatten(1)[:, 400:404].float(), None

    monkeypatch.setattr("trainkeel.vision.fidelity.scorer.FeatureNetwork", Inception)
    monkeypatch.setattr("trainkeel.vision.fidelity.statistics.INCEPTION_FEATURES", 4)
    features = lsgm.sample(runs / "vae", 100)["images"].reshape(100, -1)[:, 400:404].astype(float)
    np.savez(tmp_path / "mnist.npz", mu=features.mean(0) + 1, sigma=np.cov(features.T))
    keys = {"eval.features": "inception", "eval.sample_reference": str(tmp_path / "mnist.npz")}
    assert lsgm.evaluate(runs / "vae", overrides=keys)["sample_fid"]["fid"] == pytest.approx(4, abs=1e-3)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --preset tiny data.image_size=30", "4 does not divide 30×30"),
        ("train --preset tiny model.nvae.num_latent_scales=2", "model.nvae.channel_mult"),
        ("train --preset tiny model.decoder_dist=dml", "dml is for 3 channels"),
        ("train --preset tiny accumulation=5", "use 10 or 15"),
        ("train --preset mnist", "data.source is not set"),
        ("train model.backbone=nvea", "did you mean nvae"),
        ("train optimizer.spectral_penalty=0.1", "has no convolution"),
        ("train kl.min_coeff=2", "kl.min_coeff"),
        ("train-prior", "--from is required"),
        ("train-prior --from {vae} objective.time_eps=0", "infinite weights"),
        ("train-prior --from {vae} sde.sde_type=geometric_sde objective.iw_sample_p=drop_all_iw", "no mode"),
        ("train-prior --from {vae} sde.sde_type=vesde sampling.solver=ancestral", "not vesde"),
        ("train-prior --from {vae} sde.beta_end=0", "beta_start < beta_end"),
        ("train-prior --from {vae} objective.ema_prior=true", "objective.vae=disjoint"),
        ("train-prior --from {vae} model.backbone=ncsnpp", "too often for 2×7×7"),
        ("train-prior --from {vae} data.image_size=32", "the model takes 1×28×28"),
        ("train-prior --from {vae} latents.source=z.npy", "as well as --from"),
        ("sample {vae} sampling.solver=rk4", "on a VAE alone"),
        ("sample {prior} sampling.steps=10", "dopri5 chooses its own"),
        ("sample {prior} --temperature -1", "at least 0"),
        ("sample {prior} model.num_blocks=2", "cannot change"),
        ("reconstruct {prior} --n 0", "at least 1"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(runs, refused, tmp_path, words, cause):
    words = [word.format(vae=runs / "vae", prior=runs / "prior") for word in words.split()]
    assert cause in refused(*words, "--out", tmp_path / "out.png")
    assert not list(tmp_path.iterdir())


def test_each_stage_needs_its_own_folder_and_its_own_vae(runs, refused):
    assert "another kind of run" in refused("train-prior", "--from", runs / "vae", "--out", runs / "vae")
    assert "the model of --from" in refused("train-prior", "--from", runs / "prior", "--out", runs / "prior")


@pytest.mark.parametrize(
    "words",
    [
        "train --preset tiny --out {out} model.light.latents=4",
        "train --preset tiny --out {out} likelihood.tol=0.1",
        "train-prior --from {vae} --out {out} model.backbone=mlp model.fir=true",
        "train-prior --from {vae} --out {out} objective.vae=frozen vae_optimizer.lr=1",
        "eval {vae} sampling.solver=rk4",
        "eval {vae} eval.feature_weights=x",
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(runs, refused, tmp_path, words):
    words = words.format(vae=runs / "vae", out=tmp_path / "out").split()
    assert f"{words[-1].partition('=')[0]} has no effect" in refused(*words) and not (tmp_path / "out").exists()
