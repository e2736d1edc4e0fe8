"""Write a model's images as a .png grid or an .npz file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.errors import RunError, UserError
from trainkeel.io.array_writer import write_npz
from trainkeel.io.atomic import PathLike, atomic_file, check_output
from trainkeel.logs.media import Image
from trainkeel.vision.data.display import image_grid, to_pixels

MAX_GRID_VALUES = 2**27  # The most values, over all images and channels, in one .png grid.


def check_image_file(
    out: PathLike | None, count: int, shape: Sequence[int], inputs: Iterable[object] = ()
) -> Path | None:
    """Return `out` as a path, if `count` images of this shape can be written there without harm to the `inputs`."""
    path = None if out is None else check_output(out, ".npz", ".png", inputs=inputs)
    if path and path.suffix.lower() == ".png" and count * int(np.prod(shape)) > MAX_GRID_VALUES:
        raise UserError(f"{path}: {count} images are too many for one picture; write an .npz, or lower --count")
    return path


def finite_images(chunks: Iterable[np.ndarray], what: str) -> Iterator[np.ndarray]:
    """Pass the chunks on, but stop at NaN or infinity, which rounding would turn into valid pixels."""
    for chunk in chunks:
        if not np.isfinite(chunk).all():
            raise RunError(f"some {what} hold NaN or infinity; check the model's weights, or try run.precision=fp32")
        yield chunk


def write_images(
    out: Path, images: Iterable[np.ndarray], count: int, columns: int, intensity_range: Sequence[float], **others: Any
) -> None:
    """Write chunks of images [B, C, H, W] in [-1, 1] as a .png grid, or as `arr_0` [n, H, W, C] of an .npz.

    An .npz file is streamed. It holds values in the `intensity_range`, and the `others` arrays beside them.
    """
    if out.suffix.lower() == ".npz":
        write_npz(out, "arr_0", count, (to_pixels(chunk, intensity_range) for chunk in images), others)
        return
    with atomic_file(out) as file:
        file.write(Image(image_grid(np.concatenate(list(images)), columns)).data)


def pairs_in_rows(pairs: np.ndarray, columns: int) -> np.ndarray:
    """Order pairs [n, 2, C, H, W] for a grid, so that each row of images is above their reconstructions."""
    blanks = np.ones((-len(pairs) % columns, *pairs.shape[1:]), pairs.dtype)
    rows = np.concatenate([pairs, blanks]).reshape(-1, columns, *pairs.shape[1:])
    return rows.swapaxes(1, 2).reshape(-1, *pairs.shape[2:])
