"""Small operations on boolean masks [H, W]."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box


def box_mask(shape: tuple[int, ...], box: Box, margin: int = 0) -> np.ndarray:
    """Return the mask of a box that is grown by a margin."""
    mask, (x0, y0, x1, y1) = np.zeros(shape, bool), box
    mask[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin] = True
    return mask


def grown(mask: np.ndarray, pixels: int) -> np.ndarray:
    """Return the mask, dilated by a square."""
    square = np.ones((2 * pixels + 1, 2 * pixels + 1), np.uint8)
    return np.asarray(cv2.dilate(np.ascontiguousarray(mask).view(np.uint8), square)).view(bool)


def shrunk(mask: np.ndarray, pixels: int) -> np.ndarray:
    """Return the mask, eroded by a square. The array's own border does not erode it."""
    return ~grown(~mask, pixels)


def connected_to(mask: np.ndarray, seeds: np.ndarray, connectivity: int = 8) -> np.ndarray:
    """Return the islands of `mask` that hold at least one of `seeds`."""
    count, labels = cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8), connectivity=connectivity)
    chosen = np.zeros(count, bool)
    chosen[np.asarray(labels[seeds], int)] = True
    chosen[0] = False
    return chosen.take(np.asarray(labels, np.int32))


def sample(mask: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of at most `count` of a mask's pixels, spread over it and always the same."""
    places = np.flatnonzero(mask)
    if len(places) > count:
        places = places[np.random.default_rng(0).integers(len(places), size=count)]
    return np.divmod(places, mask.shape[1])
