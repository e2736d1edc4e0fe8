"""Baselines that make layers from the boxes without a model. A model is only useful if it beats all three."""

from collections.abc import Sequence

import numpy as np

from layered_flux.designs.background_plane import distance, plane_outside
from layered_flux.designs.boxes import Box, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import opaque, to_bytes

BASELINES = ("crop", "colour key", "commonest colour")
TOLERANCE = 0.05  # Colours count as equal if no channel differs by more, on a scale of 0 to 1.


def all_baselines(image: np.ndarray, boxes: Sequence[Box]) -> dict[str, Design]:
    """Return the result of each baseline by its name.

    `crop` takes the opaque image inside each box. `colour key` takes the foreground pixels in each box, which are
    those that differ from a plane fitted to the background. `commonest colour` takes one colour of that foreground.
    """
    image = np.ascontiguousarray(image)
    plane, boxed = plane_outside(image, boxes), np.zeros(image.shape[:2], bool)
    for box in boxes:
        boxed[window(box)] = True
    foreground = boxed & (distance(image, plane) > TOLERANCE)
    background = opaque(np.where(foreground[..., None], to_bytes(plane), image))

    crop = Design(opaque(image), tuple(Layer(opaque(image[window(box)]), box) for box in boxes))
    colour_key = Design(background, tuple(_masked(image, foreground[window(box)], box) for box in boxes))
    commonest_colour = Design(background, _commonest_colours(image, boxes, foreground))
    return dict(zip(BASELINES, (crop, colour_key, commonest_colour), strict=True))


def _commonest_colours(image: np.ndarray, boxes: Sequence[Box], foreground: np.ndarray) -> tuple[Layer, ...]:
    """From the top down, give each layer the commonest colour among the unclaimed foreground pixels in its box."""
    unclaimed, layers = foreground.copy(), []
    for box in reversed(boxes):
        pixels, mask = image[window(box)], unclaimed[window(box)].copy()
        if mask.any():
            codes = pixels[mask] @ np.array([2**16, 2**8, 1])  # Counting integers is faster than counting rows.
            values, counts = np.unique(codes, return_counts=True)
            commonest = (values[counts.argmax()] >> np.array([16, 8, 0])).astype(np.uint8)
            mask &= distance(pixels, commonest / np.float32(255)) <= TOLERANCE
        unclaimed[window(box)] &= ~mask
        layers.append(_masked(image, mask, box))
    return tuple(reversed(layers))


def _masked(image: np.ndarray, mask: np.ndarray, box: Box) -> Layer:
    return Layer(np.dstack([image[window(box)], mask * np.uint8(255)]), box)
