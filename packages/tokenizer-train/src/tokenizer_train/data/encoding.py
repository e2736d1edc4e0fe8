"""Encoding images, or several crops of each, into the rows of a token file."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_files import row_dtype
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.errors import UserError
from trainkeel.seeding import batch_at
from trainkeel.torch import in_turns
from trainkeel.vision import ImageSet
from trainkeel.vision.data import Subset

CROPS = {"center": 1, "flip": 2, "random": 1, "ten": 10}  # The number of crops that each kind takes of an image.


class _Crops:
    """A view of some images whose batches hold every crop of each image, [B, crops, C, H, W]."""

    def __init__(self, images: ImageSet, crops: str) -> None:
        self.images, self.crops, self.name = images, crops, images.name
        if crops == "random":  # Each image gets a fixed seed, so its crop does not depend on the batch size.
            order, seeds = batch_at(1, len(images), len(images), seed=0)
            self.seeds = seeds[order.argsort()]

    def __len__(self) -> int:
        return len(self.images)

    def load_batch(self, indices: np.ndarray, _: object = None) -> dict[str, np.ndarray]:
        if self.crops == "ten":
            labels = np.full(len(indices), -1) if self.images.labels is None else self.images.labels[indices]
            return {"images": self.images.ten_crop(indices), "labels": labels}
        batch = self.images.load_batch(indices, self.seeds[indices] if self.crops == "random" else None)
        images = batch["images"]
        return batch | {"images": np.stack([images, images[..., ::-1]] if self.crops == "flip" else [images], 1)}


def encode_rows(
    tokenizer: Tokenizer, images: ImageSet, crops: str, loader: Loader, limit: int | None = None
) -> Iterator[np.ndarray]:
    """Yield chunks of token-file rows, in the order of the images. The ranks share the work, and each gets all rows."""
    if crops not in CROPS:
        raise UserError(f"crops: expected one of {', '.join(CROPS)}, got {crops!r}")
    chosen = Subset(_Crops(images, crops), limit)
    loader = replace(loader, batch_size=max(1, loader.batch_size // CROPS[crops]))
    null_class = len(images.classes)

    def encode(batch: dict[str, Tensor]) -> Tensor:
        labels = batch["labels"].masked_fill(batch["labels"] < 0, null_class)
        with loader.runtime.autocast():
            tokens = tokenizer.encode(batch["images"].flatten(0, 1), labels.repeat_interleave(CROPS[crops]))
        return torch.cat([tokens.view(len(labels), -1), labels[:, None]], 1)

    chunks = in_turns(map(encode, loader.batches(chosen)), len(chosen), loader.runtime, "tokenizing")
    return (chunk.astype(row_dtype(tokenizer.layout, null_class)) for chunk in chunks)
