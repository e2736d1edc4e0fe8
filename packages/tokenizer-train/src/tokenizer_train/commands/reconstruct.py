"""Images through a tokenizer and back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.data.images import stored_images
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.io import PathLike
from trainkeel.torch import Batches, Runtime
from trainkeel.vision.commands import check_reconstruct_request, write_reconstructions
from trainkeel.vision.data import Subset, workers_for


def reconstruct_batches(
    tokenizer: Tokenizer, images: Subset, runtime: Runtime, batch_size: int, workers: int
) -> Iterator[Tensor]:
    """This rank's batches of images and their clamped reconstructions, [B, 2, C, H, W]."""
    batches = Batches(images, batch_size * runtime.size, workers=workers, device=runtime.device, ranks=runtime)
    for batch in batches.in_order():
        with torch.no_grad(), runtime.autocast():
            fake = tokenizer(batch["images"], batch["labels"]).reconstruction.clamp(-1, 1)
        yield torch.stack([batch["images"], fake], 1)


def reconstruct(
    path: PathLike,
    out: PathLike | None = None,
    *,
    source: object | None = None,
    split: str | None = None,
    n: int | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Reconstruct images into `out`; without it, return them as `images`.

    Args:
        out: A .png with each image above its reconstruction, or an .npz (`arr_0`, and the images' `names`).
        source: By default the model's own data.
        split: train, validation, test or all. The default is all of a `source`, else test.
        n: At most so many, evenly spread; by default 32 for a picture and otherwise all.
        allow_code: Import the `module:factory` that the model names for its data or its scores.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    out = check_reconstruct_request(out, n, [source, *stored.inputs])
    whole, runtime = stored_images(stored, "tokenizer", source, split, default="test"), stored.runtime()
    tokenizer = stored.tokenizer().to(runtime.device)
    loading = stored.config.eval.batch_size, workers_for(whole, stored.config.data.workers)
    return write_reconstructions(
        whole, n, out, runtime, lambda images: reconstruct_batches(tokenizer, images, runtime, *loading)
    )
