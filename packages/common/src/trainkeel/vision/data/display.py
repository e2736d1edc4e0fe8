"""Turn a model's images, float [B, C, H, W] in [-1, 1], back into pixels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from trainkeel.vision.data.config import EIGHT_BIT
from trainkeel.vision.formats.casts import real_array

PADDING = 2  # Pixels between the images of a grid.


def to_pixels(images: ArrayLike, intensity_range: Sequence[float] = EIGHT_BIT) -> np.ndarray:
    """Convert a model's images to the values that a file would store.

    Args:
        images: An array or a tensor [B, C, H, W]. Values outside [-1, 1] are clamped.
        intensity_range: The stored values that -1 and 1 stand for.

    Returns:
        Pixels [B, H, W, C]. They are uint8 for the range (0, 255), and else float32 in the data's own units. They are
        float64 if the range is so narrow, and so far from zero, that float32 has fewer than 256 values in it.

    Raises:
        ValueError: The images do not have four axes.
        UserError: The images are not real numbers.

    Example:
        >>> to_pixels([[[[-1.0, 0.0, 1.0]]]]).ravel().tolist()
        [0, 128, 255]
    """
    values = real_array(images, "the images", np.float32)
    if values.ndim != 4:
        raise ValueError(f"expected images [B, C, H, W], got {values.shape}")
    values = values.clip(-1, 1).transpose(0, 2, 3, 1)
    low, high = intensity_range
    if (low, high) == EIGHT_BIT:
        return np.ascontiguousarray(np.floor(127.5 * np.nan_to_num(values) + 128), np.uint8)
    single = np.finfo(np.float32)
    largest = max(abs(low), abs(high))
    spacing = max(largest * float(single.eps), float(single.tiny))  # Between neighbouring float32 values.
    fits = largest <= float(single.max) and high - low >= 256 * spacing
    scaled = (values.astype(np.float64) + 1) * ((high - low) / 2) + low
    return np.ascontiguousarray(scaled, np.float32 if fits else np.float64)


def image_grid(images: ArrayLike, columns: int) -> np.ndarray:
    """Lay images out in rows on a white background.

    One channel is shown as grey and three as RGB. With any other count, an image's channels stand side by side.

    Args:
        images: An array or a tensor [B, C, H, W] in [-1, 1].
        columns: The most images in a row.

    Returns:
        One picture, uint8 [H, W, 3].

    Raises:
        ValueError: There is no image or no column.

    Example:
        >>> image_grid(np.zeros((6, 1, 8, 8)), columns=3).shape
        (22, 32, 3)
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
    grid = np.full((math.ceil(count / columns) * down + PADDING, columns * across + PADDING, 3), 255, np.uint8)
    for index, image in enumerate(pixels):
        top, left = PADDING + index // columns * down, PADDING + index % columns * across
        grid[top : top + height, left : left + width] = image
    return grid
