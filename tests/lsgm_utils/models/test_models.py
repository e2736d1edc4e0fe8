"""The networks, compared with brute force and closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.config import PRESETS
from lsgm_utils.models.building import build_prior, build_sde, build_vae
from lsgm_utils.models.config import LightConfig, PriorConfig, VAEConfig
from lsgm_utils.models.flows import flow
from lsgm_utils.models.ncsnpp import Resampler
from lsgm_utils.training.stage import vae_pass
from tests.lsgm_utils.own import RECORDED

# The shape of the latents that the prior models, and the millions of parameters of the VAE and the prior.
# The shapes follow from the paper's table; the counts are those in the docs.
PUBLISHED = {
    "mnist": ((40, 8, 8), 3, 64),
    "omniglot": ((60, 16, 16), 5, 98),
    "cifar10-fid": ((180, 16, 16), 101, 376),
    "cifar10-nll": ((180, 16, 16), 131, 376),
    "celeba256": ((160, 32, 32), 51, 408),
    "celeba256-qualitative-prior": ((200, 64, 64), 18, 681),
}


def test_a_flow_preserves_volume():
    torch.manual_seed(0)
    step, z = flow(2).double(), torch.randn(1, 2, 3, 3, dtype=torch.float64)
    for parameter in step.parameters():
        nn.init.normal_(parameter)
    jacobian = torch.autograd.functional.jacobian(step, z).view(18, 18)
    assert jacobian.det() == pytest.approx(1) and (jacobian - torch.eye(18)).abs().max() > 0.1


def test_fir_resampling_is_plain_torch():
    x, taps = torch.randn(1, 1, 6, 6), np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0, 0], 1), (4, 4))[::2, ::2]
    down, up = (Resampler(1, up, fir=True) for up in (False, True))
    assert np.allclose(down(x)[0, 0], (windows * taps).sum((2, 3)), atol=1e-6)
    y = torch.randn(1, 1, 3, 3)
    assert_close((up(y) * x).sum(), 4 * (y * down(x)).sum(), atol=1e-4, rtol=0)


def test_the_bound_of_a_linear_model_is_its_closed_form():
    """x = 0.5·z + 0.3·noise has the density N(0, 0.34); the encoder is not its posterior, so the NELBO has a gap."""
    encoder, decoder = (
        nn.Sequential(nn.Flatten(), nn.Linear(1, 2)),
        nn.Sequential(nn.Linear(1, 2), nn.Unflatten(1, (2, 1, 1))),
    )
    vae = build_vae(VAEConfig(decoder_dist="normal"), (1, 1, 1), (encoder, decoder))
    encoder[1].weight.data, encoder[1].bias.data = torch.zeros(2, 1), torch.zeros(2)
    decoder[0].weight.data = torch.tensor([[0.5], [0.0]])
    decoder[0].bias.data = torch.tensor([0, 5 * math.atanh(math.log(0.3) / 5)])
    images, generator = torch.full((50, 1, 1, 1), 0.4), torch.Generator().manual_seed(0)
    bound = lsgm.LSGM(vae).bound(images, lsgm.LikelihoodConfig(draws=200), generator)
    assert bound.importance_weighted.mean() == pytest.approx(-stats.norm(0, 0.34**0.5).logpdf(0.4), abs=0.04)
    assert bound.nelbo.mean() == pytest.approx(math.log(0.3 * math.sqrt(2 * math.pi)) + 0.41 / 0.18, abs=0.1)


@pytest.mark.parametrize("shape", [(1, 7, 9), (3, 8, 8)])
def test_an_untrained_mlp_prior_is_the_normal_one(shape):
    torch.manual_seed(0)
    config = VAEConfig(
        decoder_dist="dml" if shape[0] == 3 else "bin", light=LightConfig(channels=(4, 4), hidden=(8,), latents=3)
    )
    vae, images = build_vae(config, shape), torch.ones(2, *shape)
    models = lsgm.LSGM(vae), lsgm.LSGM(vae, build_prior(PriorConfig(num_channels=8), lsgm.make_sde("vpsde"), (3,)))
    bounds = [model.bound(images, lsgm.LikelihoodConfig(draws=1)) for model in models]
    for bound in bounds:
        assert_close(bound.kl[0], bound.group_kl[:, 0], atol=1e-3, rtol=0)
    cold = lsgm.SamplingConfig(temperature=0.5)
    samples = [model.sample(2, cold, torch.Generator().manual_seed(0)) for model in models]
    expected = vae.decode([0.5 * torch.randn(2, 3, generator=torch.Generator().manual_seed(0))]).mean()
    assert_close(samples, [expected] * 2, atol=1e-4, rtol=0)


def test_an_inactive_channel_is_normal_and_hidden_from_the_network():
    prior = lsgm.load_original(RECORDED / "binary.pt").prior
    prior.active[0, 1] = False
    z, t = torch.randn(2, 4, 8, 8), torch.tensor([0.1, 0.6])
    other = z.index_fill(1, torch.tensor([1]), 9.0)
    assert_close(prior(z, t)[:, 1], prior.sde.var(t).sqrt()[:, None, None] * z[:, 1], atol=1e-4, rtol=0)
    assert_close(prior(z, t)[:, 2:], prior(other, t)[:, 2:])


def test_batch_statistics_change_samples_but_not_the_model():
    model = lsgm.load_original(RECORDED / "stage1_dl.pt")
    before = {name: x.clone() for name, x in model.state_dict().items()}
    plain, batch, again = (
        model.sample(3, lsgm.SamplingConfig(batch_statistics=on), torch.Generator().manual_seed(0)) for on in (0, 1, 0)
    )
    assert not torch.allclose(plain, batch) and torch.equal(plain, again)
    assert_close(model.state_dict(), before)


def test_nvae_gives_the_same_gradients_without_channels_last(monkeypatch):
    found = []
    for fast_paths in ("1", "0"):
        monkeypatch.setenv("TRAINKEEL_FAST_PATHS", fast_paths)
        vae = lsgm.load_original(RECORDED / "colour.pt").vae
        torch.manual_seed(0)
        x = vae.pixels.prepare(torch.rand(2, *vae.shape) * 2 - 1)
        noise = [torch.randn(2, *shape) for shape in vae.latent_shapes]
        assert vae.bottom_up(x)[0].is_contiguous() == (fast_paths == "0")
        nats = vae.reconstruction_nats(vae(x, noise).output, x)
        found.append((nats, *torch.autograd.grad(nats.sum(), vae.stem.weight)))
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_training_pass_keeps_to_its_device():
    model = lsgm.load_original(RECORDED / "colour.pt").to("meta").train()
    batch = {f"group {j}": torch.empty(2, *shape, device="meta") for j, shape in enumerate(model.vae.latent_shapes)}
    nats, _, latents = vae_pass(model.vae, batch | {"images": torch.empty(2, 3, 32, 32, device="meta")})
    losses = lsgm.shared_score_losses(model.prior, model.sde, torch.cat(latents, 1), mode="ll_iw", time_eps=0)
    assert (nats + losses.prior_loss).is_meta


@pytest.mark.parametrize("preset", [name for name in PRESETS.describe() if name != "autoencoder"])  # It has no VAE.
def test_presets_build(preset):
    first, second = lsgm.train_config(preset), lsgm.prior_config(preset)
    channels = 1 if first.data.image_size == 28 else 3
    model = (
        first.model
        if first.model.decoder_dist != "auto"
        else lsgm.train_config(preset, overrides=["model.decoder_dist=dl"]).model
    )
    with torch.device("meta"):
        vae = build_vae(model, (channels, first.data.image_size, first.data.image_size))
        prior = build_prior(second.model, build_sde(second.sde), vae.modelled_shape)
    assert second.objective.iw_sample_p in prior.sde.modes
    if preset in PUBLISHED:
        assert (prior.shape, *(round(lsgm.count_parameters_in_M(x)) for x in (vae, prior))) == PUBLISHED[preset]
