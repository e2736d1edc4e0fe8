"""Draw a model's samples across ranks, and write or return them, for the `sample` command. This module needs torch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.logs.media import Image
from trainkeel.notebook.results import as_table
from trainkeel.seeding import derive_seed
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands.output import finite_images, write_images
from trainkeel.vision.data.display import image_grid, to_pixels

MAX_SAMPLES = 10**8
MAX_DISPLAYED = 64  # A notebook stores its pictures, so it shows only the first samples that are returned.


def check_sample_count(count: int) -> None:
    """Refuse a value of `--count` that is out of range."""
    if not 1 <= count <= MAX_SAMPLES:
        raise UserError(f"--count must be from 1 to {MAX_SAMPLES:,}, got {count}")


def seeded_batches(count: int, seed: int, batch_size: int, runtime: Runtime) -> Iterator[tuple[slice, torch.Generator]]:
    """Yield the rows that this rank draws of `count` samples, batch by batch, each with its own noise generator.

    The ranks take batches in turn. A batch's seed depends only on its first row, so the samples are the same for any
    number of ranks. The last slice stops at `count`.
    """
    for start in range(runtime.rank * batch_size, count, runtime.size * batch_size):
        generator = torch.Generator().manual_seed(derive_seed(seed, "sample", start))
        yield slice(start, min(start + batch_size, count)), generator


def write_samples(
    batches: Iterator[Tensor],
    count: int,
    out: Path | None,
    runtime: Runtime,
    intensity_range: Sequence[float],
    columns: int,
    results: Mapping[str, Any],
    **arrays: np.ndarray,
) -> dict[str, Any]:
    """Gather the samples of all ranks in order, and write them to `out` or return them.

    Args:
        batches: This rank's images [B, C, H, W] in [-1, 1], drawn as `seeded_batches` says.
        count: The number of samples over all ranks.
        out: A .png or .npz file that `check_image_file` has accepted, or None.
        runtime: The ranks that draw.
        intensity_range: The stored values that -1 and 1 stand for.
        columns: The number of images in a row of a .png.
        results: What the command returns besides the samples.
        arrays: Further arrays to store in an .npz or to return, such as `labels`.

    Returns:
        The `results` with `out` as `path`, or without `out` with the pixels [count, H, W, C] as `images` and the
        `arrays`. A notebook displays this dict as a picture and a table.

    Raises:
        RunError: A sample holds NaN or infinity.
    """
    chunks = finite_images(in_turns(batches, count, runtime, "sampling"), "samples")
    picture = partial(_picture, intensity_range=intensity_range, columns=columns)
    if out is None:
        pixels = np.concatenate([to_pixels(chunk, intensity_range) for chunk in chunks])
        return as_table({**results, "images": pixels, **arrays}, picture)
    runtime.stream_to_main(chunks, lambda images: write_images(out, images, count, columns, intensity_range, **arrays))
    return as_table({**results, "path": out}, picture)


def _picture(results: Mapping[str, Any], intensity_range: Sequence[float], columns: int) -> bytes | None:
    """Return a PNG file of the samples: the one that was written, or a grid of the first that were returned."""
    if "images" not in results:
        path = Path(results["path"])
        return path.read_bytes() if path.suffix.lower() == ".png" and path.is_file() else None
    if columns > 16:  # So wide a grid is only a square of many samples, and its columns stand for nothing.
        columns = 8
    low, high = intensity_range
    pixels = np.asarray(results["images"][: MAX_DISPLAYED // columns * columns], np.float64)  # [n, H, W, C]
    return Image(image_grid((2 * (pixels - low) / (high - low) - 1).transpose(0, 3, 1, 2), columns)).data
