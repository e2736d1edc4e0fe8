"""What can be had from the boxes without a model. A model is of use only where it beats all three."""

from collections.abc import Callable, Sequence

import numpy as np

from layered_flux.designs.background_plane import distance, plane_outside
from layered_flux.designs.boxes import Box, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import opaque, to_bytes

TOLERANCE = 0.05  # In any channel.
Keyed = tuple[np.ndarray, np.ndarray]  # The result of `_keyed`, which two baselines share.


def crop(image: np.ndarray, boxes: Sequence[Box]) -> Design:
    """Each layer is the image, opaque inside its box."""
    return Design(opaque(image), tuple(Layer(opaque(image[window(box)]), box) for box in boxes))


def colour_key(image: np.ndarray, boxes: Sequence[Box], keyed: Keyed | None = None) -> Design:
    """Each layer is the pixels in its box that are off the background's plane."""
    background, front = keyed or _keyed(image, boxes)
    return Design(background, tuple(_masked(image, front[window(box)], box) for box in boxes))


def commonest_colour(image: np.ndarray, boxes: Sequence[Box], keyed: Keyed | None = None) -> Design:
    """From the top, each layer takes the commonest colour among the keyed pixels in its box that are left."""
    background, front = keyed or _keyed(image, boxes)
    left, layers = front.copy(), []
    for box in reversed(boxes):
        pixels, mask = image[window(box)], left[window(box)].copy()
        if mask.any():
            codes = pixels[mask] @ np.array([2**16, 2**8, 1])
            values, counts = np.unique(codes, return_counts=True)
            commonest = (values[counts.argmax()] >> np.array([16, 8, 0])).astype(np.uint8)
            mask &= distance(pixels, commonest / np.float32(255)) <= TOLERANCE
        left[window(box)] &= ~mask
        layers.append(_masked(image, mask, box))
    return Design(background, tuple(reversed(layers)))


def all_baselines(image: np.ndarray, boxes: Sequence[Box]) -> dict[str, Design]:
    """Return the result of each of the `BASELINES` by its name."""
    image = np.ascontiguousarray(image)
    keyed = _keyed(image, boxes)
    designs = crop(image, boxes), colour_key(image, boxes, keyed), commonest_colour(image, boxes, keyed)
    return dict(zip(BASELINES, designs, strict=True))


def _keyed(image: np.ndarray, boxes: Sequence[Box]) -> Keyed:
    """The background, with the plane wherever something in a box is off it, and where that is."""
    plane, boxed = plane_outside(image, boxes), np.zeros(image.shape[:2], bool)
    for box in boxes:
        boxed[window(box)] = True
    front = boxed & (distance(image, plane) > TOLERANCE)
    return opaque(np.where(front[..., None], to_bytes(plane), image)), front


def _masked(image: np.ndarray, mask: np.ndarray, box: Box) -> Layer:
    return Layer(np.dstack([image[window(box)], mask * np.uint8(255)]), box)


BASELINES: dict[str, Callable[[np.ndarray, Sequence[Box]], Design]] = {
    "crop": crop,
    "colour key": colour_key,
    "commonest colour": commonest_colour,
}
