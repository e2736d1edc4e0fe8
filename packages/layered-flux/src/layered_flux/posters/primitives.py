"""Recognising rectangles and ellipses, so that their outlines are clean and go on under whatever hides them."""

from collections.abc import Callable

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.designs.boxes import Box
from layered_flux.posters.masks import connected_to, grown, sample, shrunk
from layered_flux.posters.views import local_range

# Each takes its parameters, x and y, and returns the distance to its outline, which is negative inside.
Distance = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _rounded_rectangle(parameters: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """By its four edges, the radius of its corners and how far its right edge is turned down, all in pixels."""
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
    """By its four edges. The distance is right to first order."""
    left, top, right, bottom = parameters.tolist()
    across, down = max((right - left) / 2, 0.5), max((bottom - top) / 2, 0.5)
    u, v = (x - (left + across)) / across, (y - (top + down)) / down
    radius = np.hypot(u, v) + 1e-6
    return np.asarray((radius - 1) * radius / (np.hypot(u / across, v / down) + 1e-6 / across))


def _starts(solid: np.ndarray, visible: np.ndarray) -> list[tuple[Distance, np.ndarray]]:
    x, y, width, height = cv2.boundingRect(solid.view(np.uint8))
    edges = np.array([x, y, x + width, y + height]) - 0.5

    def corner(area: float) -> float:
        return float(np.sqrt(max(area - np.count_nonzero(solid), 1) / (4 - np.pi)))

    starts: list[tuple[Distance, np.ndarray]] = [
        (_rounded_rectangle, np.append(edges, [corner(width * height), 0])),
        (_ellipse, edges),
    ]
    shown = shrunk(solid, 2) & visible
    centre, sides, degrees = cv2.minAreaRect(cv2.findNonZero((shown if shown.any() else solid).view(np.uint8)))
    quarters = round(degrees / 90)
    half = (np.array(sides[::-1] if quarters % 2 else sides) + 5) / 2
    if abs(degrees := degrees - 90 * quarters) > 0.7:
        turned = [*(centre - half), *(centre + half), 2, np.radians(degrees) * half[0]]
        starts.append((_rounded_rectangle, np.array(turned)))
    return starts


def fit_primitive(coverage: np.ndarray, visible: np.ndarray, box: Box, leniency: float = 0.003) -> np.ndarray | None:
    """Return the coverage of the rectangle or ellipse that has a layer's visible outline, or None if there is none.

    Args:
        coverage: uint8 [H, W], with a guess for the hidden parts, which decides where nothing shows.
        visible: bool [H, W].
        box: The layer's. A side that does not show at all is put there.
        leniency: The share of the layer that may differ from the fit.
    """
    solid = coverage > 127
    *_, width, height = cv2.boundingRect(solid.view(np.uint8))
    if np.count_nonzero(solid) < max(60, 0.5 * width * height):
        return None
    edge = grown(solid, 1) & ~shrunk(solid, 1)
    # The two pixels astride the outline say where it is. A pixel half covered lies right on it.
    shown, guessed = sample(edge & shrunk(visible, 1), 500), sample(edge & ~visible, 100)
    rows, columns = (np.concatenate(pair) for pair in zip(shown, guessed, strict=True))
    if not len(rows):
        return None
    weight = np.where(np.arange(len(rows)) < len(shown[0]), 1, 0.02)
    # Blurred, the coverage falls off in a line across two pixels, whichever way the outline runs.
    distances = 3 * (0.5 - cv2.blur(coverage, (3, 3))[rows, columns] / 255)
    best, least = None, 0.12 + 5 * leniency
    for distance, start in _starts(solid, visible):

        def errors(parameters: np.ndarray, distance: Distance = distance, start: np.ndarray = start) -> np.ndarray:
            to_box = (parameters[:4] - np.subtract(box, 0.5)) * (0 if len(start) > 4 and start[5] else 0.5)
            to_outline = weight * (distance(parameters, columns, rows) - distances)
            return np.concatenate([to_outline, to_box, 0.02 * (parameters - start)])

        parameters = least_squares(errors, start, loss="cauchy", f_scale=0.7, max_nfev=20).x
        off = np.abs(distance(parameters, columns, rows) - distances)
        misses = np.average(np.minimum(off / (1.5 + 0.002 * max(solid.shape)), 1) ** 2, weights=weight)
        if misses < least:
            best, least = (distance, parameters), misses
    if best is None:
        return None
    x, y = (np.arange(length, dtype=np.float32) for length in solid.shape[::-1])
    drawn = cv2.convertScaleAbs((0.5 - best[0](best[1], x, y[:, None])).clip(0, 1), alpha=255)
    differing = np.count_nonzero(shrunk(((drawn > 127) != solid) & visible, 1))
    return drawn if differing < leniency * np.count_nonzero(solid & visible) + 1 else None


def snap_to_edges(drawn: np.ndarray, picture: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Move the outline of a coverage to the outermost sharp edge of the picture within a few pixels of it.

    The network sees a large photograph at a fraction of its size, and may take the start of its shadow for its frame.
    """
    solid = drawn > 127
    reach = 3 + min(solid.shape) // 80
    band = grown(solid, reach) & ~shrunk(solid, reach)
    steps = local_range(picture, 2)
    rows, columns = sample(solid & ~shrunk(solid, 1) & shrunk(visible, reach), 400)
    if not len(rows):
        return drawn
    strength = np.median(cv2.dilate(steps * band, np.ones((2 * reach + 1,) * 2, np.uint8))[rows, columns])
    if strength < 60:
        return drawn
    outside = connected_to(band & (steps < 0.4 * strength) & visible, band & ~grown(solid, reach - 1), 4)
    # Where the flood has run through the whole band there is no edge, and the outline stays.
    leaks = grown(outside & ~shrunk(solid, reach) & shrunk(solid, reach - 1), reach)
    return np.where(band & shrunk(visible, 2) & ~leaks, ~outside * np.uint8(255), drawn)
