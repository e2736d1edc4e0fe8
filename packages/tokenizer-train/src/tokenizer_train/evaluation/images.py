"""Making reconstructions and samples in batches, with the ranks sharing the work."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenizer_train.data.loader import Loader
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.vision.commands import seeded_batches
from trainkeel.vision.data import Subset


def reconstruct_batches(tokenizer: Tokenizer, images: Subset, loader: Loader) -> Iterator[Tensor]:
    """Yield this rank's batches of images and their clamped reconstructions, [B, 2, C, H, W]."""
    for batch in loader.batches(images):
        with torch.no_grad(), loader.runtime.autocast():
            reconstruction = tokenizer(batch["images"], batch["labels"]).reconstruction.clamp(-1, 1)
        yield torch.stack([batch["images"], reconstruction], 1)


def balanced_labels(generator: ImageGenerator, count: int) -> Tensor:
    """Return labels [count] that cycle through the classes. If there are no classes, all are the null class."""
    if generator.classes:
        return torch.arange(count) % len(generator.classes)
    return torch.full((count,), generator.prior.num_classes)


def sample_batches(
    generator: ImageGenerator, labels: Tensor, seed: int, loader: Loader, prefix: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield this rank's batches of samples [B, C, H, W] for `labels`. Each batch has a seed of its own."""
    for rows, noise in seeded_batches(len(labels), seed, loader.batch_size, loader.runtime):
        with loader.runtime.autocast():
            images = generator.sample(labels[rows], generator=noise, prefix=None if prefix is None else prefix[rows])
        yield images
