"""A user's own networks, autoencoders and latents."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.commands.train_prior import build_trainer
from tests.lsgm_utils import own
from tests.lsgm_utils.own import SMALL, SMALL_PRIOR, pictures
from trainkeel import UserError

pytestmark = pytest.mark.usefixtures("no_report")


def words(keys):
    return [f"{key}={value}" for key, value in keys.items()]


@pytest.fixture
def images(tmp_path):
    np.save(tmp_path / "images.npy", pictures())
    return f"data.source={tmp_path / 'images.npy'}"


def test_any_encoder_decoder_and_score_network_plug_in_and_load_only_if_allowed(command, refused, images, tmp_path):
    backbone = f"model.backbone={own.__name__}:pair", "model.kwargs.latents=5", "model.decoder_dist=dl"
    command("train", "--out", tmp_path / "vae", images, *backbone, *words(SMALL))
    second = "train-prior", "--from", tmp_path / "vae", "--out", tmp_path / "prior", *words(SMALL)
    second += f"model.backbone={own.__name__}:Score", "model.kwargs.size=5"
    assert "--allow-code" in refused(*second) and not (tmp_path / "prior").exists()
    command(*second, "--allow-code")
    assert "--allow-code" in refused("eval", tmp_path / "prior")
    assert command("eval", tmp_path / "prior", "--allow-code")["nelbo"] > 0
    named = lsgm.load_model(tmp_path / "prior", allow_code=True)
    given = lsgm.load_model(tmp_path / "prior", networks={"vae": own.pair(5), "prior": own.Score(5)})
    assert named.prior.shape == (5,)
    assert_close(named.state_dict(), given.state_dict())
    with pytest.raises(UserError, match="do not fit the vae"):
        lsgm.load_model(tmp_path / "vae", networks={"vae": own.pair(4)})


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        (own.pair(outputs=3), r"must give \[B, 6, 8, 8\] for model.decoder_dist=dl, not \[B, 3, 8, 8\]"),
        ((nn.Identity(), nn.Identity()), r"the encoder must give .* not \[B, 3, 8, 8\]"),
        ((nn.Linear(5, 2), nn.Identity()), "fails on inputs of 3×8×8"),
        (nn.Identity(), "pair of modules"),
    ],
)
def test_networks_that_do_not_fit_are_refused(tmp_path, pair, cause):
    with pytest.raises(UserError, match=cause):
        lsgm.train(tmp_path / "run", data=pictures(), networks={"vae": pair})
    assert not (tmp_path / "run").exists()


def test_a_deterministic_autoencoder_is_standardised_and_has_no_bound(tmp_path):
    keys = SMALL_PRIOR | {"data.eval_fraction": 0, "eval.shown": 2}
    lsgm.train_prior(own.Pooling(), tmp_path, overrides=keys, data=pictures())
    lsgm.train_prior(own.Pooling(), tmp_path, overrides=keys | {"run.steps": 5}, data=pictures())
    with pytest.raises(UserError, match="pass one like it again"):
        lsgm.load_model(tmp_path)
    again = {"networks": {"vae": own.Pooling()}}
    model, x = lsgm.load_model(tmp_path, **again), torch.from_numpy(pictures()).permute(0, 3, 1, 2) / 127.5 - 1
    std, mean = torch.std_mean(z := own.Pooling().encode(x), (0, 2, 3), correction=0, keepdim=True)
    assert_close((model.prior.mean, model.prior.std), (mean, std))
    scores = lsgm.evaluate(tmp_path, data=pictures(), **again)
    normal = -torch.distributions.Normal(mean, std).log_prob(z).sum((1, 2, 3)).mean()  # It has hardly trained.
    assert scores["latent_nll"] == pytest.approx(normal.item(), abs=1)
    assert not {"nelbo", "nll_estimate", "bits_per_dim"} & scores.keys() and scores["frechet_distance"] > 0


def test_a_diffusers_vae_travels_with_its_prior(command, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(4, 4), norm_num_groups=2, latent_channels=2)
    vae.save_pretrained(tmp_path / "pipeline" / "vae")
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    np.save(tmp_path / "grey.npy", grey := pictures(channels=1))
    keys = *words(SMALL_PRIOR), f"data.source={tmp_path / 'grey.npy'}", "--out", tmp_path / "prior"
    command("train-prior", "--from", tmp_path / "pipeline", *keys)
    shutil.rmtree(tmp_path / "pipeline")
    command("train-prior", *keys, "run.steps=5")
    assert (
        command("train-prior", "--config", tmp_path / "prior" / "config.yaml", *keys[-2:], "run.steps=6")["step"] == 6
    )
    command("export", tmp_path / "prior", "--out", tmp_path / "model")
    x = torch.from_numpy(grey).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 127.5 - 1
    assert_close(lsgm.load_model(tmp_path / "model").reconstruct(x), vae(x).sample.clamp(-1, 1).detach())
    assert command("eval", tmp_path / "model")["latent_dimensions"] == 32


def test_an_array_of_latents_is_sampled_in_its_own_units(command, refused, tmp_path):
    latents = np.random.default_rng(0).normal([[[-100]], [[3]]], [[[10]], [[0.1]]], (300, 2, 2, 2))
    np.savez_compressed(file := tmp_path / "z.npz", labels=np.arange(300), latents=np.asfortranarray(latents))
    keys = "--out", tmp_path / "prior", *words(SMALL_PRIOR), "eval.shown=2"
    command("train-prior", "--from", file, *keys)
    command("train-prior", *keys, "run.steps=5")
    command("sample", tmp_path / "prior", "--n", 200, "--out", tmp_path / "new.npz")
    samples = np.load(tmp_path / "new.npz")["arr_0"]
    assert samples.mean((0, 2, 3)) == pytest.approx([-100, 3], rel=0.02)
    assert samples.std((0, 2, 3)) == pytest.approx([10, 0.1], rel=0.1)
    assert command("eval", tmp_path / "prior", f"latents.eval_source={tmp_path / 'new.npz'}")["images"] == 200
    assert "must end in .npz" in refused("sample", tmp_path / "prior", "--out", tmp_path / "x.png")
    assert "is an input" in refused("sample", tmp_path / "prior", "--out", file)
    assert "no autoencoder" in refused("reconstruct", tmp_path / "prior", "--out", tmp_path / "x.png")
    assert "only a VAE from" in refused("train-prior", "--from", file, *keys, "objective.vae=joint")
    np.savez(file, latents[::-1])
    assert "latents.source is not what" in refused("train-prior", "--from", file, *keys)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[0, 1], [2, np.nan], [4, 5]]), "row 1: NaN"),
        (np.array([[0], [1e300]]), "row 1: NaN or infinity"),
        (np.zeros((0, 2)), "expected real numbers"),
        (np.array(["a", "b"]), "expected real numbers"),
        (np.zeros((1, 2)), "at least 2"),
        (np.array([{}, {}]), "pickled"),
    ],
)
@pytest.mark.parametrize("name", ["z.npy", "z.npz"])
def test_bad_latents_are_named(refused, tmp_path, array, cause, name):
    (np.save if name == "z.npy" else np.savez)(tmp_path / name, array)
    assert cause in refused("train-prior", "--from", tmp_path / name, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_preset_for_outside_autoencoders_trains_a_prior_and_no_vae(refused, tmp_path):
    keys = SMALL | {"data.image_size": 8, "eval.shown": 2}
    assert lsgm.train_prior(own.Pooling(), tmp_path / "a", preset="autoencoder", overrides=keys, data=pictures())
    assert "it is for train-prior" in refused("train", "--preset", "autoencoder", "--out", tmp_path / "b")


def test_a_hub_id_that_is_no_export_points_to_autoencoder_source(refused, monkeypatch, tmp_path):
    def no_manifest(*arguments, **options):
        raise FileNotFoundError("Entry Not Found")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", no_manifest)
    line = refused("train-prior", "--from", "stabilityai/sd-vae-ft-mse", "--out", tmp_path / "run")
    assert "give autoencoder.source=stabilityai/sd-vae-ft-mse in place of --from" in line
    assert "autoencoder.source" not in refused("train-prior", "--from", tmp_path / "typo", "--out", tmp_path / "run")


def test_stage_two_says_when_it_does_not_take_over_the_batch_size(runs, tmp_path, caplog):
    lsgm.train(tmp_path / "vae", preset="tiny", overrides=own.QUIET | {"run.steps": 1, "batch_size": 6})
    for source, keys in ((runs / "vae", {}), (tmp_path / "vae", {"batch_size": 12})):
        build_trainer(source, tmp_path / "prior", overrides=keys)
    assert "batch_size" not in caplog.text
    assert build_trainer(tmp_path / "vae", tmp_path / "prior").config.batch_size == 12
    assert "stage 1 had batch_size=6, which stage 2 does not take over; it uses batch_size=12" in caplog.text
