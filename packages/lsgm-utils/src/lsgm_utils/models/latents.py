"""Going between images and latents in the same way for a VAE and for an external autoencoder."""

import torch
from torch import Tensor

from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.tensors import Shape, normal_noise


def latent_shapes(vae: VAE | Autoencoder) -> list[Shape]:
    """Return the shape of each latent group, coarsest first."""
    return vae.latent_shapes if isinstance(vae, VAE) else [vae.latent_shape]


def encode_groups(
    vae: VAE | Autoencoder, images: Tensor, thresholds: Tensor | None, generator: torch.Generator | None = None
) -> list[Tensor]:
    """Return the latents of images [B, C, H, W] for each group: drawn with the `generator`, or else without noise."""

    def noise(shape: Shape) -> Tensor:
        size = (len(images), *shape)
        return images.new_zeros(size) if generator is None else normal_noise(size, images, generator)

    if isinstance(vae, VAE):
        return vae.encode(vae.pixels.prepare(images, thresholds), list(map(noise, vae.latent_shapes))).latents
    mu, log_sigma = vae.moments(images)
    return [mu if log_sigma is None else mu + log_sigma.exp() * noise(vae.latent_shape)]


def decode_groups(vae: VAE | Autoencoder, latents: list[Tensor]) -> Tensor:
    """Return the decoder's mean images [B, C, H, W] in [−1, 1]."""
    images = vae.pixels.crop(vae.decode(latents).mean()) if isinstance(vae, VAE) else vae.decode(latents[0])
    return images.clamp(-1, 1)
