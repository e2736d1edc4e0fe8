"""Passes that turn a set of images, or of latents, into the latents that a prior models."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lsgm_utils.data.pixels import fixed_thresholds
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.prior import normal_noise
from lsgm_utils.models.vae import VAE
from trainkeel.seeding import derive_seed
from trainkeel.torch import Batches, Runtime
from trainkeel.vision.data import Subset

Encoder = VAE | Autoencoder | None


class Reader:
    """One pass in order, where the ranks take batches in turn and each batch has a generator of its own."""

    def __init__(self, examples: Subset, runtime: Runtime, batch_size: int, workers: int = 0, seed: int = 0) -> None:
        self.examples, self.runtime, self.batch_size = examples, runtime, batch_size
        self.workers, self.seed = workers, seed

    def __len__(self) -> int:
        return len(self.examples)

    def batches(self, vae: Encoder) -> Iterator[tuple[Tensor, Tensor | None, torch.Generator]]:
        """Images or latents, the thresholds that binarise them for this VAE, and the generator."""
        runtime, size = self.runtime, self.batch_size
        batches = Batches(
            self.examples, size * runtime.size, workers=self.workers, device=runtime.device, ranks=runtime
        )
        for start, batch in zip(
            range(runtime.rank * size, len(self), runtime.size * size), batches.in_order(), strict=True
        ):
            x, thresholds = batch["images" if "images" in batch else "latents"], None
            if vae is not None and vae.pixels.binarise:
                thresholds = fixed_thresholds(self.examples.indices[start : start + size].tolist(), x.shape[1:]).to(x)
            yield x, thresholds, torch.Generator().manual_seed(derive_seed(self.seed, "examples", start))


@torch.no_grad()
def posterior_draws(vae: Encoder, reader: Reader) -> Iterator[tuple[Tensor, torch.Generator]]:
    """One draw of the modelled latents for each example, with its batch's generator."""
    for x, thresholds, generator in reader.batches(vae):
        if isinstance(vae, VAE):
            noise = [normal_noise((len(x), *shape), x, generator) for shape in vae.latent_shapes]
            x = torch.cat(vae.encode(vae.pixels.prepare(x, thresholds), noise).latents[: vae.modelled_groups], 1)
        elif vae is not None:
            x, log_sigma = vae.moments(x)
            x = x if log_sigma is None else x + log_sigma.exp() * normal_noise(x.shape, x, generator)
        yield x, generator


@torch.no_grad()
def posterior_moments(vae: VAE | Autoencoder, reader: Reader) -> Iterator[Tensor]:
    """μ and, if there is one, ln σ for each image: [B, 1 or 2, C, ...]."""
    for x, thresholds, _ in reader.batches(vae):
        with reader.runtime.autocast():
            moments = vae.moments(vae.pixels.prepare(x, thresholds))
        yield torch.stack([part for part in moments if part is not None], 1)
