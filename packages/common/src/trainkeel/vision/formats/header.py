"""What a stored image is: its size, its number type and which axis holds the channels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.config import MAX_IMAGE_BYTES, MAX_PIXELS

MORE_FRAMES = "only the first of several frames is read"
MORE_BITS = "only 8 of the stored bits are read"


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    deep: bool  # Anything but 8-bit values.
    left_out: str = ""  # What the file holds and reading drops, for the log.

    @classmethod
    def checked(cls, shape: Sequence[int], dtype: np.dtype[Any], name: str) -> "Header":
        """The header of an image of `shape` [H, W, C], if it is within the limits."""
        height, width, channels = shape
        if dtype.kind not in "buif":
            raise UserError(f"{name} holds values of type {dtype}, not real numbers")
        if min(shape) < 1:
            raise UserError(f"{name} has no pixels: its shape is {tuple(shape)}")
        if height * width > MAX_PIXELS:
            raise UserError(f"{name} has {height}×{width} pixels, more than the limit of {MAX_PIXELS:,}")
        if math.prod(shape) * dtype.itemsize > MAX_IMAGE_BYTES:
            raise UserError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES:,} bytes for one image")
        return cls(height, width, channels, dtype not in (np.uint8, np.bool_))


def channels_first(shape: Sequence[int], channels: int | None, name: str) -> bool:
    """Whether the three axes of an image are CHW and not HWC. `channels` is the configured count, if any."""
    first, middle, last = shape
    clues = [
        (first == channels, last == channels),
        (first in (1, 3), last in (1, 3)),
        (middle == last, first == middle),  # A square image.
        (first <= 4, last <= 4),
        (first <= 16, last <= 16),
    ]
    for for_first, for_last in clues:
        if for_first != for_last:
            return for_first
    fix = f"set data.channels to {first} or {last}" if first != last else "pad or cut the images so that they differ"
    raise UserError(f"{name}: in the shape {tuple(shape)} the first or the last axis could be the channels; {fix}")


def image_shape(shape: Sequence[int], channels: int | None, name: str) -> tuple[int, int, int]:
    """[H, W, C] of an image that is stored as HW, HWC or CHW."""
    if len(shape) == 2:
        return shape[0], shape[1], 1
    if len(shape) != 3:
        raise UserError(f"{name} has the shape {tuple(shape)}; one image is [H, W], [H, W, C] or [C, H, W]")
    a, b, c = shape
    return (b, c, a) if channels_first(shape, channels, name) else (a, b, c)


def channels_last(image: np.ndarray, channels: int | None, name: str) -> np.ndarray:
    """A view [H, W, C] of an image that is stored as HW, HWC or CHW."""
    if image_shape(image.shape, channels, name) == image.shape:
        return image
    return image[..., None] if image.ndim == 2 else image.transpose(1, 2, 0)


def is_one_image(shape: tuple[int, ...], channels: int | None) -> bool:
    """Whether an array is a single image and not a stack of grey ones."""
    if len(shape) == 3:
        return shape[2] <= 3 or (channels != 1 and channels in shape[::2])
    return len(shape) == 2
