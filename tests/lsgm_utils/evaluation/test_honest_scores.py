"""Ways in which a likelihood could mislead, and what stops them."""

import numpy as np
import pytest
import torch

import lsgm_utils as lsgm
from trainkeel import UserError, open_checkpoint

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = ["eval.samples=0", "eval.test_images=8"]


def test_binary_data_is_not_taken_for_nearly_black(tmp_path):
    coins, short = np.random.default_rng(0).integers(2, size=(200, 8, 8)), ["run.steps=1", "data.image_size=8"]
    with pytest.raises(UserError, match=r"only 0 and 1.*intensity_range"):
        lsgm.train(tmp_path / "run", preset="tiny", data=coins.astype(np.uint8), overrides=short)
    lsgm.train(
        tmp_path / "run", preset="tiny", data=coins.astype(np.float32), overrides=[*short, "data.intensity_range=[0,1]"]
    )
    scores = lsgm.evaluate(tmp_path / "run", data=coins.astype(np.float32), overrides=QUICK)
    assert "binarised" in scores["likelihood"] and scores["nelbo"] > 64 * np.log(2) - 2


def test_training_examples_are_never_called_held_out(runs, refused, tmp_path):
    assert "cannot rise" in refused("eval", runs / "vae", "data.eval_fraction=0.9")
    assert "cannot rise" in refused(
        "train-prior", "--from", runs / "vae", "--out", tmp_path / "a", "data.eval_fraction=0.5"
    )
    np.save(tmp_path / "z.npy", z := np.random.default_rng(0).normal(size=(100, 2)))
    lsgm.train_prior(tmp_path / "z.npy", tmp_path / "b", preset="tiny", overrides=["run.steps=1"])
    np.save(tmp_path / "z.npy", z[::-1])
    assert "changed since training" in refused("eval", tmp_path / "b")


def test_scores_say_how_they_were_solved(runs, refused, caplog):
    scores = lsgm.evaluate(runs / "prior", overrides=[*QUICK, "likelihood.solver=euler", "likelihood.steps=3"])
    assert (scores["solver"], scores["steps"], scores["nfe"]) == ("euler", 3, 3) and "bias" in caplog.text
    assert "likelihood.tol" in refused("eval", runs / "prior", "eval.tol=1e-8")


@pytest.mark.parametrize(
    ("offset", "width", "key", "cause"),
    [(0, 20_000, "likelihood.trace=exact", "likelihood.trace"), (1e6, 2, "run.seed=0", "float32")],
)
def test_latents_that_cannot_be_scored_are_refused_before_training(tmp_path, offset, width, key, cause):
    z = offset + np.random.default_rng(0).normal(size=(30, width))
    with pytest.raises(UserError, match=cause):
        lsgm.train_prior(z, tmp_path / "run", preset="tiny", overrides=[key])
    assert not (tmp_path / "run").exists()


def test_a_bound_follows_its_generator_and_checks_its_images(runs):
    model, images = lsgm.load_model(runs / "vae"), torch.zeros(2, 1, 28, 28)
    assert torch.equal(*(model.bound(images, generator=torch.Generator().manual_seed(0)).nelbo for _ in range(2)))
    with pytest.raises(UserError, match="up to 255"):
        model.bound(images + 255)


def test_a_large_normal_prior_is_no_work_in_float32():
    sde, z = lsgm.make_sde("vpsde"), torch.randn(2, 46_080, generator=torch.Generator().manual_seed(0))
    assert lsgm.ode_nll(lambda z, t: sde.var(t).sqrt()[:, None] * z, sde, z).nfe < 100


def test_the_inherited_preset_counts_when_keys_are_checked(runs, command):
    keys = "objective.vae=disjoint", "objective.ema_prior=true"
    assert "ema_prior: true" in command("train-prior", "--from", runs / "vae", "--print-config", *keys)


def test_starting_from_a_prior_of_another_setting_is_said(runs, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("lsgm_utils.training.inactive_channels.ACTIVE_NATS", 1e9)
    keys = [f"run.init_from={runs / 'prior'}", "sde.beta_end=10", "objective.drop_inactive_var=true"]
    lsgm.train_prior(runs / "vae", tmp_path, overrides=[*keys, "run.steps=2"])
    assert "other sde keys" in caplog.text and "another VAE" in caplog.text
    assert not open_checkpoint(tmp_path, "last").read("prior")["active"].all()
    lsgm.train_prior(runs / "vae", tmp_path, overrides=[*keys[:2], "run.steps=3"])
    assert open_checkpoint(tmp_path, "last").read("prior")["active"].all()
