"""Small operations on boolean masks [H, W]."""

import cv2
import numpy as np


def grown(mask: np.ndarray, pixels: int) -> np.ndarray:
    """The mask, dilated by a square."""
    square = np.ones((2 * pixels + 1, 2 * pixels + 1), np.uint8)
    return np.asarray(cv2.dilate(np.ascontiguousarray(mask).view(np.uint8), square)).view(bool)


def shrunk(mask: np.ndarray, pixels: int) -> np.ndarray:
    """The mask, eroded by a square. The array's own border does not erode it."""
    return ~grown(~mask, pixels)


def connected_to(mask: np.ndarray, seeds: np.ndarray, connectivity: int = 8) -> np.ndarray:
    """The islands of `mask` that hold at least one of `seeds`."""
    count, labels = cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8), connectivity=connectivity)
    chosen = np.zeros(count, bool)
    chosen[labels[seeds]] = True
    chosen[0] = False
    return np.asarray(chosen[labels])


def sample(mask: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of at most `count` of a mask's pixels, spread over it and always the same."""
    places = np.flatnonzero(mask)
    if len(places) > count:
        places = places[np.random.default_rng(0).integers(len(places), size=count)]
    return np.divmod(places, mask.shape[1])
