"""Filling the holes of images with a score-based prior, by diffusion posterior sampling (Chung et al., 2023).

Each step of an ancestral sampler estimates the clean latents and decodes them. The gradient of the error on the known
pixels then corrects the estimate. Only the decoder's mean is used, so this works with any autoencoder.

All latent groups of an image are flattened into one vector: z is [B, D].
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.latents import decode_groups, latent_shapes
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.tensors import normal_noise

STEPS = 64
NOISE_LEVELS = (12.0, 0.01)  # The ratio of noise to signal at the first and at the last step.
# The pixels' noise is unknown, so the log-likelihood is −weight · ln(squared error). Neighbouring pixels err together,
# so the weight counts the latents that the known pixels cover, and not the pixels.
WEIGHT_PER_LATENT = 4.0
MAX_CORRECTION = 1.5  # The RMS of a step's correction, in units of its noise level.


def complete_images(
    vae: VAE | Autoencoder, prior: ScorePrior, images: Tensor, hidden: Tensor, generator: torch.Generator
) -> Tensor:
    """Return images [B, C, H, W] whose `hidden` pixels, bool [B, 1, H, W], are drawn without a condition."""
    latents, known = _Latents(vae, prior), ~hidden
    weight = WEIGHT_PER_LATENT * latents.size * known.float().mean((1, 2, 3))
    schedule = _schedule(prior.sde)
    z = math.hypot(*schedule[0][1:]) * normal_noise((len(images), latents.size), images, generator)
    for (time, scale, std), (_, next_scale, next_std) in pairwise(schedule):
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            clean = (z - std * latents.predict_noise(z, time)) / scale
            error = ((latents.decode(clean) - images).square() * known).sum((1, 2, 3))
            (gradient,) = torch.autograd.grad((weight * (error + 1e-6).log()).sum(), z)
        correction = gradient * std**2 / scale
        size = correction.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
        clean = clean.detach() - correction * (MAX_CORRECTION * std / scale / size).clamp(max=1)
        # The next state is drawn from q(z_s | z_t, z_0), which keeps this share of the present noise's variance.
        kept = min(1.0, (next_std / next_scale * scale / std) ** 2)
        noise = math.sqrt(kept) * (z - scale * clean) / std + math.sqrt(1 - kept) * normal_noise(z.shape, z, generator)
        z = next_scale * clean + next_std * noise
    return latents.decode(clean)


class _Latents:
    """All latent groups as one standardised vector. The prior models its start, and the finer groups are N(0, 1)."""

    def __init__(self, vae: VAE | Autoencoder, prior: ScorePrior) -> None:
        self.vae, self.prior = vae, prior
        self.shapes = [prior.shape, *latent_shapes(vae)[vae.modelled_groups :]]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self.sizes)

    def predict_noise(self, z: Tensor, time: float) -> Tensor:
        t, modelled = z.new_full((len(z),), time), self.sizes[0]
        eps = self.prior(z[:, :modelled].unflatten(1, self.prior.shape), t).flatten(1)
        return torch.cat([eps, self.prior.sde.normal_eps_coeff(t)[:, None] * z[:, modelled:]], 1)

    def decode(self, z: Tensor) -> Tensor:
        first, *finer = (x.unflatten(1, shape) for x, shape in zip(z.split(self.sizes, 1), self.shapes, strict=True))
        first = first * self.prior.std + self.prior.mean
        return decode_groups(self.vae, [*first.chunk(self.vae.modelled_groups, 1), *finer])


def _schedule(sde: SDE) -> list[list[float]]:
    """Return each step's time, mean coefficient and standard deviation, spaced as by Karras et al. (2022)."""
    times = torch.linspace(0, 1, 4097, dtype=torch.float64, device="cpu")[1:]
    scales, stds = sde.mean_coeff(times), sde.var(times).sqrt()
    first, last = (level ** (1 / 7) for level in NOISE_LEVELS)
    levels = torch.linspace(first, last, STEPS + 1, dtype=torch.float64, device="cpu") ** 7
    rows = torch.searchsorted(stds / scales, levels).clamp(max=len(times) - 1)
    return torch.stack([times, scales, stds], 1)[rows].tolist()
