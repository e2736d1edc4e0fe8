"""Images through a tokenizer and back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.configure import Overrides
from tokenizer_train.datasets import Subset, in_turns, stored_images, workers_for
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.sampling import check_image_file, write_images
from tokenizer_train.stored import Stored, Weights
from trainkeel.errors import UserError
from trainkeel.files import PathLike, check_output
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import psnr, to_pixels

ROW = 8  # Pairs in a row of the picture.
PICTURED = 32


def round_trips(
    tokenizer: Tokenizer, images: Subset, runtime: Runtime, batch_size: int, workers: int
) -> Iterator[Tensor]:
    """This rank's batches of images and their clamped reconstructions, [B, 2, C, H, W]."""
    batches = Batches(images, batch_size * runtime.size, workers=workers, device=runtime.device, ranks=runtime)
    for batch in batches.in_order():
        with torch.no_grad(), runtime.autocast():
            fake = tokenizer(batch["images"], batch["labels"]).reconstruction.clamp(-1, 1)
        yield torch.stack([batch["images"], fake], 1)


def pairs_in_rows(pairs: np.ndarray, columns: int) -> np.ndarray:
    """Pairs [n, 2, C, H, W] ordered for a grid: a row of images above the row of their reconstructions."""
    blanks = np.ones((-len(pairs) % columns, *pairs.shape[1:]), pairs.dtype)
    rows = np.concatenate([pairs, blanks]).reshape(-1, columns, *pairs.shape[1:])
    return rows.swapaxes(1, 2).reshape(-1, *pairs.shape[2:])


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
) -> dict[str, Any]:
    """Reconstruct images into `out`; without it, return them as `images`.

    Args:
        out: A .png with each image above its reconstruction, or an .npz (`arr_0`, and the images' `names`).
        source: By default the model's own data.
        split: train, validation, test or all. The default is all of a `source`, else test.
        n: At most so many, evenly spread; by default 32 for a picture and otherwise all.
    """
    if n is not None and n < 1:
        raise UserError(f"--n must be at least 1, got {n}")
    stored = Stored(path, checkpoint, weights, overrides, ["data."])
    inputs = source, stored.config.data.source, stored.config.data.eval_source
    out = None if out is None else check_output(out, ".npz", ".png", inputs=inputs)
    whole, runtime = stored_images(stored, "tokenizer", source, split, default="test"), stored.runtime()
    picture = out is not None and out.suffix.lower() == ".png"
    images = Subset(whole, n or (PICTURED if picture else None))
    check_image_file(out, 2 * len(images), whole.shape)
    loading = stored.config.eval.batch_size, workers_for(whole, stored.config.data.workers)
    trips, scores = round_trips(stored.tokenizer().to(runtime.device), images, runtime, *loading), []

    def scored() -> Iterator[np.ndarray]:
        for pairs in in_turns(trips, len(images), runtime, "reconstructing"):
            scores.append(psnr(pairs[:, 0], pairs[:, 1]))
            yield pairs

    results: dict[str, Any] = {"data": whole.name, "n": len(images)}
    if out is None:
        results["images"] = np.concatenate([to_pixels(pairs[:, 1], whole.intensity_range) for pairs in scored()])
    else:
        columns, results["path"] = min(ROW, len(images)), out
        names = [whole.item_name(index) for index in images.indices.tolist()]
        chunks = (
            iter([pairs_in_rows(np.concatenate(list(scored())), columns)]) if picture else (p[:, 1] for p in scored())
        )
        layout = len(images), columns, whole.intensity_range
        runtime.stream_to_main(chunks, lambda chunks: write_images(out, chunks, *layout, names=names))
    return results | {"psnr": float(np.concatenate(scores).mean())}
