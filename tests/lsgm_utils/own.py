"""Small networks, data and settings that stand in for a user's own."""

import numpy as np
import torch
from torch import nn

from tests.recorded_cases import DATA

RECORDED = DATA / "lsgm_utils"
QUIET = {"eval.shown": 0, "eval.images": 8}
SMALL = QUIET | {"run.steps": 4, "batch_size": 12, "eval.samples": 20, "likelihood.draws": 2}
SMALL_PRIOR = SMALL | {"likelihood.tol": 1e-3, "model.num_channels": 16, "model.num_blocks": 1}


def pictures(count=40, side=8, channels=3):
    """Return images of one bar each, with a random colour and position."""
    rng, images = np.random.default_rng(0), np.zeros((count, side, side, channels), np.uint8)
    images[np.arange(count), rng.integers(side, size=count)] = rng.integers(64, 256, (count, 1, channels))
    return images


class Encoder(nn.Module):
    def __init__(self, inputs, latents):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Linear(16, 2 * latents))

    def forward(self, x):
        return self.layers(x).chunk(2, 1)


def pair(latents=3, outputs=6):
    """Return an encoder and a decoder for 8×8 colour images."""
    return Encoder(192, latents), nn.Sequential(nn.Linear(latents, outputs * 64), nn.Unflatten(1, (outputs, 8, 8)))


class Score(nn.Module):
    def __init__(self, size=3):
        super().__init__()
        self.layer = nn.Linear(size + 1, size)

    def forward(self, z, t):
        return self.layer(torch.cat([z, t[:, None]], 1))


class Pooling(nn.Module):
    """A deterministic autoencoder whose latents are far from standard."""

    def encode(self, x):
        return 50 + 10 * nn.functional.avg_pool2d(x, 2)

    def decode(self, z):
        return nn.functional.interpolate((z - 50) / 10, scale_factor=2)


def gaussian_eps(sde, s2):
    """The best prediction of the noise for latents N(0, s2)."""

    def predict(z, t):
        var, m = (x.view(-1, *[1] * (z.ndim - 1)) for x in (sde.var(t), sde.mean_coeff(t)))
        return var.sqrt() * z / (m**2 * s2 + var)

    return predict


def mixture_eps(sde, weights, means, s2):
    """The best prediction of the noise for a mixture of isotropic Gaussians, which diffuses component by component."""
    weights, means, s2 = (torch.tensor(x, dtype=torch.float64) for x in (weights, means, s2))

    def predict(z, t):
        m, var = sde.mean_coeff(t)[:, None], sde.var(t)[:, None]
        spread, offset = m**2 * s2 + var, z[:, None] - m[..., None] * means
        share = (weights.log() - (offset.square().sum(-1) / spread + z.shape[1] * spread.log()) / 2).softmax(1)
        return var.sqrt() * ((share / spread)[..., None] * offset).sum(1)

    return predict
