"""Images to token rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.data.images import stored_images
from tokenizer_train.data.token_files import row_dtype, write_tokens
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.seeding import batch_at
from trainkeel.torch import Batches, Runtime, fingerprint, in_turns
from trainkeel.vision import ImageSet
from trainkeel.vision.data import Subset, workers_for
from trainkeel.vision.sources import without_built_in

CROPS = {"center": 1, "flip": 2, "random": 1, "ten": 10}


class _Crops:
    """Batches of images as [B, crops, C, H, W]."""

    def __init__(self, images: ImageSet, crops: str) -> None:
        self.images, self.crops, self.name = images, crops, images.name
        if crops == "random":
            order, seeds = batch_at(1, len(images), len(images), seed=0)
            self.seeds = seeds[order.argsort()]

    def __len__(self) -> int:
        return len(self.images)

    def load_batch(self, indices: np.ndarray, _: object = None) -> dict[str, np.ndarray]:
        if self.crops == "ten":
            labels = np.full(len(indices), -1) if self.images.labels is None else self.images.labels[indices]
            return {"images": self.images.ten_crop(indices), "labels": labels}
        batch = self.images.load_batch(indices, self.seeds[indices] if self.crops == "random" else None)
        views = [batch["images"], batch["images"][..., ::-1]]
        return batch | {"images": np.stack(views[: CROPS[self.crops]], 1)}


def encode_rows(
    tokenizer: Tokenizer,
    images: ImageSet,
    crops: str,
    runtime: Runtime,
    batch_size: int,
    workers: int,
    limit: int | None = None,
) -> Iterator[np.ndarray]:
    """Token-file rows in the order of the images. Ranks share the work, and each gets all rows."""
    if crops not in CROPS:
        raise UserError(f"crops: expected one of {', '.join(CROPS)}, got {crops!r}")
    size = max(1, batch_size // CROPS[crops]) * runtime.size
    chosen = Subset(_Crops(images, crops), limit)
    batches = Batches(chosen, size, workers=workers, device=runtime.device, ranks=runtime).in_order()
    null = len(images.classes)

    def rows(batch: dict[str, Tensor]) -> Tensor:
        labels = batch["labels"].masked_fill(batch["labels"] < 0, null)
        with runtime.autocast():
            tokens = tokenizer.encode(batch["images"].flatten(0, 1), labels.repeat_interleave(CROPS[crops]))
        return torch.cat([tokens.view(len(labels), -1), labels[:, None]], 1)

    chunks = in_turns(map(rows, batches), len(chosen), runtime, "tokenizing")
    return (chunk.astype(row_dtype(tokenizer.layout, null)) for chunk in chunks)


def tokenize(
    path: PathLike,
    out: PathLike,
    *,
    source: object | None = None,
    split: str | None = None,
    crops: str = "center",
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Write the token file `out` (.npz) for the images of `source`, by default those that the model trained on.

    Args:
        split: train, validation, test or all. The default is all of a `source`, else train.
        crops: center, flip (the centre and its mirror), ten, or random (one, as `data.crop` and `data.flip` say).
        allow_code: Import the `module:factory` that the model names for its data or its scores.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    out = check_output(out, ".npz", inputs=without_built_in([source, *stored.inputs]))
    whole = source is not None or "data.source" in stored.changed
    if crops == "random" and (
        stored.config.data.crop != "random" or (split or ("all" if whole else "train")) != "train"
    ):
        raise UserError(
            "--crops random is the training split's augmentation; it needs data.crop=random and --split train"
        )
    images, runtime = stored_images(stored, "tokenizer", source, split, default="train"), stored.runtime()
    tokenizer = stored.tokenizer().to(runtime.device)
    workers = workers_for(images, stored.config.data.workers)
    rows = encode_rows(tokenizer, images, crops, runtime, stored.config.eval.batch_size, workers)
    about = tokenizer.layout, images.classes, fingerprint(tokenizer)
    runtime.stream_to_main(rows, lambda rows: write_tokens(out, len(images), rows, *about))
    return {
        "path": out,
        "data": images.name,
        "n": len(images),
        "crops": CROPS[crops],
        "length": tokenizer.layout.length,
    }
