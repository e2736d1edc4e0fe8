"""Resize and crop one image, [H, W, C] in uint8 or float32, as Dhariwal and Nichol (2021) do."""

import math

import numpy as np
from PIL import Image

Size = tuple[int, int]  # Height, width.

MAX_RESIZED_PIXELS = 2**26


def center_crop(image: np.ndarray, size: Size) -> np.ndarray:
    """Shrink or enlarge the image until it just covers `size`, and cut out the middle."""
    return _middle(_cover(image, size), size)


def random_crop(image: np.ndarray, size: Size, draws: np.ndarray) -> np.ndarray:
    """Resize the image to cover between 1 and 1.25 times `size`, and cut out `size` at a random position.

    `draws` are three numbers in [0, 1), which choose the zoom, the top and the left.
    """
    side = min(size)
    zoomed = side + int(draws[0] * (min(largest_zoom(size)) - side + 1))
    image = _cover(image, (size[0] * zoomed // side, size[1] * zoomed // side))
    top = int(draws[1] * (image.shape[0] - size[0] + 1))
    left = int(draws[2] * (image.shape[1] - size[1] + 1))
    return image[top : top + size[0], left : left + size[1]]


def native_crop(image: np.ndarray, size: Size, draws: np.ndarray | None) -> np.ndarray:
    """Cut out `size` at the place that `draws` choose, or in the middle. Only a smaller image is resized first."""
    if image.shape[0] < size[0] or image.shape[1] < size[1]:
        image = _cover(image, size)
    if draws is None:
        return _middle(image, size)
    top, left = (int(draw * (have - need + 1)) for draw, have, need in zip(draws[1:], image.shape, size, strict=False))
    return image[top : top + size[0], left : left + size[1]]


def ten_crops(image: np.ndarray, size: Size) -> np.ndarray:
    """Return the corners and the middle of a centre crop at 1.1 × `size`, then its mirror image's: [10, H, W, C]."""
    height, width = size
    large = center_crop(image, (height * 11 // 10, width * 11 // 10))
    bottom, right = large.shape[0] - height, large.shape[1] - width
    corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (round(bottom / 2), round(right / 2))]
    return np.stack([view[y : y + height, x : x + width] for view in (large, large[:, ::-1]) for y, x in corners])


def resize_whole(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize without cutting, so the aspect ratio may change."""
    return _resize(halve(image, size), size, Image.Resampling.BICUBIC)


def largest_zoom(size: Size) -> Size:
    """Return the largest size that a crop to `size` is cut from. Halving down to it first changes no crop."""
    side = min(size)
    zoomed = math.ceil(side * 5 / 4)
    return size[0] * zoomed // side, size[1] * zoomed // side


def halvings(stored: Size, size: Size) -> list[Size]:
    """Return the sizes that `halve` takes an image through."""
    height, width = stored
    steps = []
    while height >= 2 * size[0] and width >= 2 * size[1]:
        height, width = height // 2, width // 2
        steps.append((height, width))
    return steps


def halve(image: np.ndarray, size: Size) -> np.ndarray:
    """Halve the image with a box filter while it is at least twice as large as `size`."""
    for step in halvings((image.shape[0], image.shape[1]), size):
        image = _resize(image, step, Image.Resampling.BOX)
    return image


def _cover(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize the image, keeping its aspect ratio, until it just covers `size`."""
    image = halve(image, size)
    height, width = image.shape[:2]
    scale = max(size[0] / height, size[1] / width)
    if height * width * scale**2 > MAX_RESIZED_PIXELS:  # A thin strip, enlarged whole, would fill the memory.
        height, width = min(height, math.ceil(4 * size[0] / scale)), min(width, math.ceil(4 * size[1] / scale))
        image = _middle(image, (height, width))
    return _resize(image, (round(height * scale), round(width * scale)), Image.Resampling.BICUBIC)


def _middle(image: np.ndarray, size: Size) -> np.ndarray:
    top, left = (image.shape[0] - size[0]) // 2, (image.shape[1] - size[1]) // 2
    return image[top : top + size[0], left : left + size[1]]


def _resize(image: np.ndarray, size: Size, method: Image.Resampling) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    # Pillow resizes RGB at once; it has no mode for several float channels, and would take a fourth for alpha.
    planes = [image] if image.dtype == np.uint8 and image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    return np.dstack([np.asarray(Image.fromarray(plane).resize((size[1], size[0]), method)) for plane in planes])
