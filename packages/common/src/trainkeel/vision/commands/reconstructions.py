"""The `reconstruct` command of every image package, given its autoencoder. This imports torch."""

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
from trainkeel.vision.sources.selection import without_built_in

ROW = 8  # Pairs in a row of the picture.
PICTURED = 32


def check_reconstruct_request(out: PathLike | None, n: int | None, inputs: Iterable[object]) -> Path | None:
    if n is not None and n < 1:
        raise UserError(f"--n must be at least 1, got {n}")
    return None if out is None else check_output(out, ".npz", ".png", inputs=without_built_in(inputs))


def write_reconstructions(
    whole: ImageSet, n: int | None, out: Path | None, runtime: Runtime, trips: Callable[[Subset], Iterator[Tensor]]
) -> dict[str, Any]:
    """Reconstruct at most `n` images into `out`; without it, return them as `images`.

    Args:
        trips: Gives this rank's batches of images and their reconstructions, [B, 2, C, H, W].
    """
    picture = out is not None and out.suffix.lower() == ".png"
    images, scores = Subset(whole, n or (PICTURED if picture else None)), []
    check_image_file(out, 2 * len(images), whole.shape)

    def scored() -> Iterator[np.ndarray]:
        for pairs in finite_images(in_turns(trips(images), len(images), runtime, "reconstructing"), "reconstructions"):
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
