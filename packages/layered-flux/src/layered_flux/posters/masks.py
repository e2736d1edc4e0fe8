"""Morphology and sampling on boolean masks [H, W]."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box


def box_mask(shape: tuple[int, ...], box: Box, margin: int = 0) -> np.ndarray:
    """Return the mask of a box that is enlarged by `margin` pixels on each side."""
    mask, (x0, y0, x1, y1) = np.zeros(shape, bool), box
    mask[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin] = True
    return mask


def dilate(mask: np.ndarray, pixels: int) -> np.ndarray:
    """Return the mask, dilated by a square of radius `pixels`."""
    square = np.ones((2 * pixels + 1, 2 * pixels + 1), np.uint8)
    return np.asarray(cv2.dilate(np.ascontiguousarray(mask).view(np.uint8), square)).view(bool)


def erode(mask: np.ndarray, pixels: int) -> np.ndarray:
    """Return the mask, eroded by a square of radius `pixels`. The array's own border does not erode it."""
    return ~dilate(~mask, pixels)


def connected_to(mask: np.ndarray, seeds: np.ndarray, connectivity: int = 8) -> np.ndarray:
    """Return the connected components of `mask` that contain at least one pixel of `seeds`."""
    count, labels = cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8), connectivity=connectivity)
    chosen = np.zeros(count, bool)
    chosen[np.asarray(labels[seeds], int)] = True
    chosen[0] = False
    return chosen.take(np.asarray(labels, np.int32))


def sample_pixels(mask: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of at most `count` of a mask's pixels, drawn with a fixed seed."""
    places = np.flatnonzero(mask)
    if len(places) > count:
        places = places[np.random.default_rng(0).integers(len(places), size=count)]
    return np.divmod(places, mask.shape[1])
