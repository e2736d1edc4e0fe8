"""Draw a model's samples across ranks, and write or return them, for the `sample` command. This module needs torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed
from trainkeel.torch import Runtime, in_turns
from trainkeel.vision.commands.output import finite_images, write_images
from trainkeel.vision.data.display import to_pixels

MAX_SAMPLES = 10**8


def check_sample_count(count: int) -> None:
    """Refuse a value of `--n` that is out of range."""
    if not 1 <= count <= MAX_SAMPLES:
        raise UserError(f"--n must be from 1 to {MAX_SAMPLES:,}, got {count}")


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
        arrays: Further arrays to store in an .npz or to return, such as `labels`.

    Returns:
        `{"path": out}`, or without `out` the pixels [count, H, W, C] as `images`, together with the `arrays`.

    Raises:
        RunError: A sample holds NaN or infinity.
    """
    chunks = finite_images(in_turns(batches, count, runtime, "sampling"), "samples")
    if out is None:
        return {"images": np.concatenate([to_pixels(chunk, intensity_range) for chunk in chunks]), **arrays}
    runtime.stream_to_main(chunks, lambda images: write_images(out, images, count, columns, intensity_range, **arrays))
    return {"path": out}
