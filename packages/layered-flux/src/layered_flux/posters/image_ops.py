"""Resizing, cropping and comparing pictures."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, Size
from layered_flux.designs.pictures import size_of


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Return the pixels at another size, averaged along an axis that shrinks and interpolated along one that grows."""
    width, height = size_of(pixels)
    if width >= size[0] and height >= size[1]:
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if width > size[0] or height > size[1]:
        pixels = resize(pixels, (min(width, size[0]), min(height, size[1])))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def cut_out(pixels: np.ndarray, region: Box, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
    """Return a copy of a region, padded with zeros. The array's top left corner lies at `origin` on the page."""
    x0, y0, x1, y1 = region[0] - origin[0], region[1] - origin[1], region[2] - origin[0], region[3] - origin[1]
    part = np.zeros((y1 - y0, x1 - x0, *pixels.shape[2:]), pixels.dtype)
    left, top, right, bottom = max(x0, 0), max(y0, 0), min(x1, pixels.shape[1]), min(y1, pixels.shape[0])
    if left < right and top < bottom:
        part[top - y0 : bottom - y0, left - x0 : right - x0] = pixels[top:bottom, left:right]
    return part


def relative_to(box: Box, region: Box) -> Box:
    """Return a box on the page in the coordinates of a region."""
    return box[0] - region[0], box[1] - region[1], box[2] - region[0], box[3] - region[1]


def largest_channel(values: np.ndarray) -> np.ndarray:
    """Return the maximum over the colours of [H, W, 3]. It is ten times as fast as `values.max(-1)`."""
    return np.asarray(np.maximum(np.maximum(values[..., 0], values[..., 1]), values[..., 2]))


def colour_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the largest difference in any channel between two pictures, uint8 [H, W]."""
    return largest_channel(cv2.absdiff(a, b))


def local_range(picture: np.ndarray, side: int) -> np.ndarray:
    """Return an edge strength [H, W]: the morphological gradient over a square, in the channel that varies most."""
    return largest_channel(cv2.morphologyEx(picture, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8)))


def denoised_edges(picture: np.ndarray, compressed: bool) -> np.ndarray:
    """Return the edge strength [H, W] of a picture, after blurring its JPEG noise if it has any."""
    return local_range(cv2.blur(picture, (3, 3)) if compressed else picture, 3)
