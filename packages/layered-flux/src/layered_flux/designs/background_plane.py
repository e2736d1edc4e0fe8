"""Fit a plane to a picture's background colours, as the simplest guess at what lies behind the layers."""

from collections.abc import Iterable

import numpy as np

from layered_flux.designs.boxes import Box, window

MAX_POINTS = 2**14


def fit_plane(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fit a least-squares plane to each channel of uint8 [H, W, 3], using the pixels where `known` is true.

    Returns:
        The plane's colours, float32 [H, W, 3] in [0, 1].
    """
    height, width = known.shape
    rows, columns = np.nonzero(known)
    stride = 1 + len(rows) // MAX_POINTS
    rows, columns = rows[::stride], columns[::stride]
    y, x = (np.linspace(-1, 1, length, dtype=np.float32)[:, None] for length in (height, width))
    terms = np.hstack([np.ones((len(rows), 1)), y[rows], x[columns]])
    ridge = np.diag([0, 1e-3, 1e-3])  # A single row of pixels leaves the slope across it undetermined.
    level, down, across = np.linalg.solve(terms.T @ terms + ridge, terms.T @ image[rows, columns] / 255).astype("f4")
    return np.asarray((level + y * down)[:, None] + x * across).clip(0, 1)


def plane_outside(image: np.ndarray, boxes: Iterable[Box]) -> np.ndarray:
    """Fit a plane to the pixels outside all boxes, or to the border if the boxes cover everything."""
    known = np.ones(image.shape[:2], bool)
    for box in boxes:
        known[window(box)] = False
    return fit_plane(image, known if known.any() else border(image))


def border(image: np.ndarray) -> np.ndarray:
    """Return the mask of the image's outermost pixels, bool [H, W]."""
    edge = np.ones(image.shape[:2], bool)
    edge[1:-1, 1:-1] = False
    return edge


def distance(image: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return the largest channel difference, [H, W], between uint8 pixels and colours in [0, 1]."""
    difference = np.abs(image / np.float32(255) - colours)
    return np.asarray(np.maximum(np.maximum(difference[..., 0], difference[..., 1]), difference[..., 2]))
