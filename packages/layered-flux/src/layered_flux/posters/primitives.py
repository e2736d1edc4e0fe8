"""Fitting rectangles and ellipses to a matte, so that their outlines are clean and continue under occluders."""

from collections.abc import Callable, Iterator
from functools import partial

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.designs.boxes import Box
from layered_flux.posters.image_ops import local_range
from layered_flux.posters.masks import connected_to, dilate, erode, sample_pixels

# A signed distance function takes a shape's parameters and the points' x and y. It is negative inside the shape.
Distance = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _rounded_rectangle(parameters: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the signed distance to a rounded rectangle, which may be rotated.

    The parameters are its four edges, its corner radius, and how far the rotation drops its right edge. All are in
    pixels, so that the optimizer can treat them alike.
    """
    left, top, right, bottom, radius, drop = parameters.tolist()
    across, down = (right - left) / 2, (bottom - top) / 2
    x, y = x - (left + across), y - (top + down)
    if drop:
        cos, sin = float(np.cos(drop / max(across, 1))), float(np.sin(drop / max(across, 1)))
        x, y = x * cos + y * sin, y * cos - x * sin
    radius = min(abs(radius), across, down)
    x, y = np.abs(x) - (across - radius), np.abs(y) - (down - radius)
    return np.asarray(np.hypot(x.clip(0), y.clip(0)) + np.minimum(np.maximum(x, y), 0) - radius)


def _ellipse(parameters: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the signed distance, to first order, to the ellipse whose bounding box is `parameters`."""
    left, top, right, bottom = parameters.tolist()
    across, down = max((right - left) / 2, 0.5), max((bottom - top) / 2, 0.5)
    u, v = (x - (left + across)) / across, (y - (top + down)) / down
    radius = np.hypot(u, v) + 1e-6
    return np.asarray((radius - 1) * radius / (np.hypot(u / across, v / down) + 1e-6 / across))


def _starts(solid: np.ndarray, visible: np.ndarray) -> Iterator[tuple[Distance, np.ndarray]]:
    """Yield the shapes to try, with initial parameters: a rectangle, an ellipse and perhaps a rotated rectangle."""
    x, y, width, height = cv2.boundingRect(solid.view(np.uint8))
    edges = np.array([x, y, x + width, y + height]) - 0.5

    # Rounding the corners with a radius r takes (4 − π) r² from a rectangle's area.
    radius = float(np.sqrt(max(width * height - int(np.count_nonzero(solid)), 1) / (4 - np.pi)))
    yield _rounded_rectangle, np.append(edges, [radius, 0])
    yield _ellipse, edges

    shown = erode(solid, 2) & visible
    centre, sides, degrees = cv2.minAreaRect(cv2.findNonZero((shown if shown.any() else solid).view(np.uint8)))
    quarters = round(degrees / 90)
    half = (np.array(sides[::-1] if quarters % 2 else sides) + 5) / 2
    degrees -= 90 * quarters
    if abs(degrees) > 0.7:
        turned = [*(centre - half), *(centre + half), 2, np.radians(degrees) * half[0]]
        yield _rounded_rectangle, np.array(turned)


def fit_primitive(coverage: np.ndarray, visible: np.ndarray, box: Box, leniency: float = 0.003) -> np.ndarray | None:
    """Return the coverage of the rectangle or ellipse that has a layer's visible outline, or None if there is none.

    Args:
        coverage: The layer's matte. Its guess at the hidden parts counts only a little.
        visible: The mask of what no upper layer occludes.
        box: The layer's box. A side of the shape that is wholly hidden is put on the box's side.
        leniency: The share of the layer that may differ from the fit.
    """
    solid = coverage > 127
    *_, width, height = cv2.boundingRect(solid.view(np.uint8))
    if np.count_nonzero(solid) < max(60, 0.5 * width * height):
        return None
    edge = dilate(solid, 1) & ~erode(solid, 1)
    # The two pixels astride the outline say where it is. A pixel half covered lies right on it.
    shown, guessed = sample_pixels(edge & erode(visible, 1), 500), sample_pixels(edge & ~visible, 100)
    rows, columns = (np.concatenate(pair) for pair in zip(shown, guessed, strict=True))
    if not len(rows):
        return None
    weight = np.where(np.arange(len(rows)) < len(shown[0]), 1, 0.02)
    # Blurred, the coverage falls off in a line across two pixels, whichever way the outline runs.
    distances = 3 * (0.5 - cv2.blur(coverage, (3, 3))[rows, columns] / 255)
    best = None
    least_error = 0.12 + 5 * leniency  # A fit with a larger error is refused.
    for distance, start in _starts(solid, visible):

        def errors(parameters: np.ndarray, distance: Distance = distance, start: np.ndarray = start) -> np.ndarray:
            is_rotated = len(start) > 4 and start[5]  # Then the shape's sides do not lie on the box.
            to_box = (parameters[:4] - np.subtract(box, 0.5)) * (0 if is_rotated else 0.5)
            to_outline = weight * (distance(parameters, columns, rows) - distances)
            return np.concatenate([to_outline, to_box, 0.02 * (parameters - start)])

        parameters = least_squares(errors, start, loss="cauchy", f_scale=0.7, max_nfev=20).x
        residuals = np.abs(distance(parameters, columns, rows) - distances)
        error = np.average(np.minimum(residuals / (1.5 + 0.002 * max(solid.shape)), 1) ** 2, weights=weight)
        if error < least_error:
            best, least_error = partial(distance, parameters), error
    if best is None:
        return None
    x, y = (np.arange(length, dtype=np.float32) for length in solid.shape[::-1])
    drawn = cv2.convertScaleAbs((0.5 - best(x, y[:, None])).clip(0, 1), alpha=255)
    differing = np.count_nonzero(erode(((drawn > 127) != solid) & visible, 1))
    return drawn if differing < leniency * np.count_nonzero(solid & visible) + 1 else None


def snap_to_edges(drawn: np.ndarray, picture: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Return a coverage with its outline moved to the picture's outermost sharp edge within a few pixels.

    The network sees a large photograph at a fraction of its size, and may take the start of its shadow for its frame.
    """
    solid = drawn > 127
    reach = 3 + min(solid.shape) // 80
    band = dilate(solid, reach) & ~erode(solid, reach)
    edge_strength = local_range(picture, 2)
    rows, columns = sample_pixels(solid & ~erode(solid, 1) & erode(visible, reach), 400)
    if not len(rows):
        return drawn
    strength = np.median(cv2.dilate(edge_strength * band, np.ones((2 * reach + 1,) * 2, np.uint8))[rows, columns])
    if strength < 60:
        return drawn
    # A flood fill from outside the band stops at the first strong edge.
    outside = connected_to(band & (edge_strength < 0.4 * strength) & visible, band & ~dilate(solid, reach - 1), 4)
    # Where the flood has run through the whole band there is no edge, and the outline stays.
    leaks = dilate(outside & ~erode(solid, reach) & erode(solid, reach - 1), reach)
    return np.where(band & erode(visible, 2) & ~leaks, ~outside * np.uint8(255), drawn)
