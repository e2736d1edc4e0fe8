"""Write an autoencoder's reconstructions, for the `reconstruct` command. This module needs torch."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.io.atomic import PathLike, check_output
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands.output import check_image_file, finite_images, pairs_in_rows, write_images
from trainkeel.vision.data.display import to_pixels
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.subsets import Subset
from trainkeel.vision.metrics.similarity import psnr
from trainkeel.vision.sources.dispatch import without_built_in

GRID_COLUMNS = 8
GRID_IMAGES = 32  # The default number of images for a .png.


def check_reconstruct_request(out: PathLike | None, n: int | None, inputs: Iterable[object]) -> Path | None:
    """Check `--count` and `--out` before any work is done, and return `out` as a path."""
    if n is not None and n < 1:
        raise UserError(f"--count must be at least 1, got {n}")
    return None if out is None else check_output(out, ".npz", ".png", inputs=without_built_in(inputs))


def write_reconstructions(
    whole: ImageSet,
    n: int | None,
    out: Path | None,
    runtime: Runtime,
    reconstruct: Callable[[Subset], Iterator[Tensor]],
) -> dict[str, Any]:
    """Reconstruct images across the ranks, and write the results to `out` or return them.

    Args:
        whole: The images to choose from.
        n: The most images to use, evenly spaced. None means 32 for a .png, and else all.
        out: A file that `check_reconstruct_request` has accepted, or None.
        runtime: The ranks that share the work.
        reconstruct: Yields this rank's batches of images and their reconstructions, [B, 2, C, H, W].

    Returns:
        `data`, `n`, the mean `psnr`, and `path` or, without `out`, the pixels [n, H, W, C] as `images`.
    """
    as_grid = out is not None and out.suffix.lower() == ".png"
    images = Subset(whole, n or (GRID_IMAGES if as_grid else None))
    count = len(images)
    check_image_file(out, 2 * count, whole.shape)
    scores = []

    def scored_pairs() -> Iterator[np.ndarray]:
        for pairs in finite_images(in_turns(reconstruct(images), count, runtime, "reconstructing"), "reconstructions"):
            scores.append(psnr(pairs[:, 0], pairs[:, 1]))
            yield pairs

    results: dict[str, Any] = {"data": whole.name, "n": count}
    chunks: Iterator[np.ndarray] = (pairs[:, 1] for pairs in scored_pairs())
    if out is None:
        results["images"] = np.concatenate([to_pixels(chunk, whole.intensity_range) for chunk in chunks])
    else:
        columns = min(GRID_COLUMNS, count)
        if as_grid:
            chunks = iter([pairs_in_rows(np.concatenate(list(scored_pairs())), columns)])
        names = [whole.item_name(index) for index in images.indices.tolist()]
        runtime.stream_to_main(
            chunks, lambda x: write_images(out, x, count, columns, whole.intensity_range, names=names)
        )
        results["path"] = out
    return results | {"psnr": float(np.concatenate(scores).mean())}
