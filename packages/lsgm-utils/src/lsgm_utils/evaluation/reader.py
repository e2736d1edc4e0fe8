"""Ordered passes over a set of images or latents, for scoring and for encoding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lsgm_utils.config import StageConfig
from lsgm_utils.data.conditions import Conditions
from lsgm_utils.data.pixels import fixed_thresholds
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.latents import encode_groups
from lsgm_utils.models.vae import VAE
from trainkeel.seeding import derive_seed
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import ImageSet
from trainkeel.vision.data import Subset, workers_for

Encoder = VAE | Autoencoder | None


@dataclass
class Reader:
    """Reads examples in order, in batches of `eval.batch_size` that the ranks take in turn."""

    examples: Subset
    config: StageConfig
    runtime: Runtime
    conditions: Conditions | None = None  # Those of the whole set from which `examples` are taken.

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def workers(self) -> int:
        """The number of loader processes. Latents need none."""
        dataset = self.examples.dataset
        return workers_for(dataset, self.config.data.workers) if isinstance(dataset, ImageSet) else 0

    def batches(self, vae: Encoder) -> Iterator[tuple[Tensor, Tensor | None, torch.Generator]]:
        """Yield this rank's batches, each with the thresholds that binarise it for `vae` and its own generator."""
        runtime, size = self.runtime, self.config.eval.batch_size
        loader = Batches(self.examples, size * runtime.size, workers=self.workers, device=runtime.device, ranks=runtime)
        for start, batch in zip(self._starts(), loader.in_order(), strict=True):
            x = batch["images" if "images" in batch else "latents"]
            thresholds = None
            if vae is not None and vae.pixels.binarise:
                thresholds = fixed_thresholds(self.examples.indices[start : start + size].tolist(), x.shape[1:]).to(x)
            yield x, thresholds, torch.Generator().manual_seed(derive_seed(self.config.run.seed, "examples", start))

    def condition_batches(self) -> Iterator[Tensor | None]:
        """Yield the conditions of each of this rank's batches, on the CPU, or None if the examples have none."""
        for start in self._starts():
            indices = self.examples.indices[start : start + self.config.eval.batch_size]
            yield None if self.conditions is None else torch.from_numpy(self.conditions.take(indices))

    def _starts(self) -> range:
        size = self.config.eval.batch_size
        return range(self.runtime.rank * size, len(self), self.runtime.size * size)


@torch.no_grad()
def posterior_draws(vae: Encoder, reader: Reader) -> Iterator[tuple[Tensor, torch.Generator]]:
    """Yield, for each batch, one draw of the latents that the prior models, and the batch's generator."""
    for x, thresholds, generator in reader.batches(vae):
        if vae is not None:
            x = torch.cat(encode_groups(vae, x, thresholds, generator)[: vae.modelled_groups], 1)
        yield x, generator


@torch.no_grad()
def posterior_moments(vae: VAE | Autoencoder, reader: Reader) -> Iterator[Tensor]:
    """Yield each batch's μ and ln σ as [B, 2, C, ...], or only μ as [B, 1, C, ...] for a deterministic encoder."""
    for x, thresholds, _ in reader.batches(vae):
        with reader.runtime.autocast():
            moments = vae.moments(vae.pixels.prepare(x, thresholds))
        yield torch.stack([part for part in moments if part is not None], 1)
