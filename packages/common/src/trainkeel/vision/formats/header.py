"""Describe a stored image: its size, its number type and which axis holds its channels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.formats.limits import MAX_IMAGE_BYTES, MAX_PIXELS

MORE_FRAMES = "only the first of several frames is read"
MORE_BITS = "only 8 of the stored bits are read"


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    height: int
    width: int
    channels: int
    deep: bool  # Whether the values are anything but 8-bit or boolean, such as 16-bit or float.
    left_out: str = ""  # A phrase for the log that says what decoding drops of the file, if anything.

    @classmethod
    def checked(cls, shape: Sequence[int], dtype: np.dtype[Any], name: str) -> "Header":
        """Return the header of an image of `shape` [H, W, C], and refuse one that is empty or too large."""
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
    """Return whether an image's three axes are CHW and not HWC. `channels` is the configured count, if any."""
    first, middle, last = shape
    # Each clue says whether the first axis, and whether the last, looks like the channels. The strongest comes first.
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
    """Return (H, W, C) for an image that is stored as HW, HWC or CHW."""
    if len(shape) == 2:
        return shape[0], shape[1], 1
    if len(shape) != 3:
        raise UserError(f"{name} has the shape {tuple(shape)}; one image is [H, W], [H, W, C] or [C, H, W]")
    first, middle, last = shape
    return (middle, last, first) if channels_first(shape, channels, name) else (first, middle, last)


def channels_last(image: np.ndarray, channels: int | None, name: str) -> np.ndarray:
    """Return a view [H, W, C] of an image that is stored as HW, HWC or CHW."""
    if image_shape(image.shape, channels, name) == image.shape:
        return image
    return image[..., None] if image.ndim == 2 else image.transpose(1, 2, 0)


def is_one_image(shape: tuple[int, ...], channels: int | None) -> bool:
    """Return whether an array of this shape is a single image and not a stack of grey ones."""
    if len(shape) == 3:
        return shape[2] <= 3 or (channels != 1 and channels in shape[::2])
    return len(shape) == 2
