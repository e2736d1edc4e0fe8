"""From a model's images, float [B, C, H, W] in [-1, 1], back to pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.formats.casts import real_array

PADDING = 2


def to_pixels(images: ArrayLike, intensity_range: Sequence[float] = EIGHT_BIT) -> np.ndarray:
    """Clamped [B, H, W, C]: uint8 for the range (0, 255), else float32 in the data's own units.

    A range that is so narrow, and so far from zero, that float32 has fewer than 256 values in it gives float64.
    """
    values = real_array(images, "the images", np.float32)
    if values.ndim != 4:
        raise ValueError(f"expected images [B, C, H, W], got {values.shape}")
    values = values.clip(-1, 1).transpose(0, 2, 3, 1)
    low, high = intensity_range
    if (low, high) == EIGHT_BIT:
        return np.ascontiguousarray(np.floor(127.5 * np.nan_to_num(values) + 128), np.uint8)
    largest, single = max(abs(low), abs(high)), np.finfo(np.float32)
    fits = largest <= float(single.max) and high - low >= 256 * max(largest * float(single.eps), float(single.tiny))
    scaled = (values.astype(np.float64) + 1) * ((high - low) / 2) + low
    return np.ascontiguousarray(scaled, np.float32 if fits else np.float64)


def image_grid(images: ArrayLike, columns: int) -> np.ndarray:
    """One picture, uint8 [H, W, 3], of `columns` images a row on white.

    One channel is grey and three are RGB; with any other count, an image's channels stand side by side.
    """
    pixels = to_pixels(images)
    count, height, width, channels = pixels.shape
    if columns < 1 or count < 1:
        raise ValueError(f"a grid needs at least one image and one column, got {count} and {columns}")
    if channels not in (1, 3):
        width *= channels
        pixels = pixels.transpose(0, 1, 3, 2).reshape(count, height, width, 1)
    columns = min(columns, count)
    down, across = height + PADDING, width + PADDING
    grid = np.full((-(-count // columns) * down + PADDING, columns * across + PADDING, 3), 255, np.uint8)
    for index, image in enumerate(pixels):
        top, left = PADDING + index // columns * down, PADDING + index % columns * across
        grid[top : top + height, left : left + width] = image
    return grid
