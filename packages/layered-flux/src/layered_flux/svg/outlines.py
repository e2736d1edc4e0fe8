"""Tracing a coverage into outlines that are accurate to a fraction of a pixel. Points are [N, 2] as (x, y)."""

import cv2
import numpy as np
from scipy import ndimage
from skimage.measure import find_contours

from layered_flux.svg.curves import Segment, arc_lengths, fit_curves, unit
from layered_flux.svg.raster import coverage_of

SPACING = 0.5  # Pixels from one point of an outline to the next.
MIN_AREA = 0.25  # A smaller speck, in square pixels, is noise.
FAINTEST = 0.4  # A line that covers less than half of this is not traced.
CORRECTIONS = 4  # The number of rounds in which the outlines are rendered and moved towards the coverage.
CORNER_REACH = 3  # Points on each side of a corner that the pixel grid may have rounded off.
CORNER_ANGLE = np.radians(30)  # An outline that turns by less has no corner there.
# The fit's tolerance grows with an outline's length, so that small letters are fitted most closely. Both are in pixels.
LENGTHS, TOLERANCES = (150, 800), (0.14, 0.35)
MIN_LINE = 8  # A straight part of fewer pixels is fitted as a part of a curve.


def trace(coverage: np.ndarray) -> list[list[Segment]]:
    """Return the closed outlines, as lines and cubic curves, whose fill gives `coverage` [H, W] in [0, 1]."""
    # A hairline never covers half of a pixel, so it is first traced too thick, at half of its own strength.
    levels = coverage / np.maximum(cv2.dilate(coverage, np.ones((3, 3), np.uint8)), FAINTEST)
    # A pixel's value belongs to its centre, and the margin closes the outlines that touch the edge.
    contours = [points[:, ::-1] - 0.5 for points in find_contours(np.pad(levels, 1), 0.5, fully_connected="high")]
    polygons = [_evenly_spaced(points) for points in contours if cv2.contourArea(points.astype(np.float32)) >= MIN_AREA]
    for _ in range(CORRECTIONS):
        polygons = _corrected(polygons, coverage)
    return [_fitted(points) for points in polygons]


def _tangents(points: np.ndarray) -> np.ndarray:
    """Return the unit tangent at each point of a closed outline."""
    return unit(np.roll(points, -2, 0) - np.roll(points, 2, 0))


def _evenly_spaced(points: np.ndarray) -> np.ndarray:
    """Return a closed outline, resampled with points about `SPACING` apart."""
    closed = np.vstack([points, points[:1]])
    along = arc_lengths(closed)
    places = np.linspace(0, along[-1], max(round(along[-1] / SPACING), 8), endpoint=False)
    return np.stack([np.interp(places, along, closed[:, axis]) for axis in (0, 1)], 1)


def _corrected(polygons: list[np.ndarray], coverage: np.ndarray) -> list[np.ndarray]:
    """Return the outlines with each point moved out where too little is covered, and in where too much is.

    The contour of half coverage alone makes thin strokes too thin, and rounds corners off.
    """
    lacking = coverage - coverage_of(polygons, coverage.shape)
    moved = []
    for points in polygons:
        outward = _tangents(points)[:, ::-1] * (1, -1)
        shift = ndimage.map_coordinates(lacking, points[:, ::-1].T - 0.5, order=1, mode="nearest")
        moved.append(_evenly_spaced(points + outward * shift[:, None]))
    return moved


def _fitted(points: np.ndarray) -> list[Segment]:
    """Return the segments of an outline, which is cut at its corners and at the ends of its straight parts."""
    count, corners = len(points), _corners(points)
    points = _sharpened(points, corners)
    tolerance = float(np.interp(count * SPACING, LENGTHS, TOLERANCES))
    lines = _straight_parts(points, corners, tolerance)
    points = _straightened(points, lines)
    knots = sorted({*corners, *lines, *lines.values()}) or [0]
    tangents = _tangents(points)
    for start, end in lines.items():  # A curve leaves a line without a kink.
        tangents[[start, end]] = unit(points[end] - points[start])
    segments: list[Segment] = []
    for start, end in zip(knots, [*knots[1:], knots[0]], strict=True):
        length = (end - start) % count or count  # With a single knot, the piece goes all the way round.
        piece = points[(start + np.arange(length + 1)) % count]
        if lines.get(start) == end:
            segments.append(piece[[0, -1]])
            continue
        reach = min(CORNER_REACH + 1, len(piece) - 1)
        leaving = unit(piece[reach] - piece[0]) if start in corners else tangents[start]
        arriving = unit(piece[-1] - piece[-1 - reach]) if end in corners else tangents[end]
        segments += fit_curves(piece, leaving, arriving, tolerance)
    return segments


def _turn(points: np.ndarray, reach: int) -> np.ndarray:
    """Return the angle by which the outline turns at each point, between its neighbours at a distance of `reach`."""
    before, after = unit(points - np.roll(points, reach, 0)), unit(np.roll(points, -reach, 0) - points)
    return np.asarray(np.arccos((before * after).sum(1).clip(-1, 1)))


def _corners(points: np.ndarray) -> list[int]:
    """Return the indices of an outline's corners: the sharpest turns, at least `CORNER_REACH` points apart."""
    if len(points) < 6 * CORNER_REACH:
        return []
    near, far = _turn(points, CORNER_REACH), _turn(points, 2 * CORNER_REACH)
    # Over twice the distance, a curve turns twice as far and a corner hardly further.
    candidates = np.flatnonzero((near > CORNER_ANGLE) & (far < 1.5 * near) & (far > 0.7 * near))
    corners: list[int] = []
    free = near == ndimage.maximum_filter1d(near, 2 * CORNER_REACH + 1, mode="wrap")
    for index in candidates:
        if free[index]:
            corners.append(int(index))
            free[np.arange(index - CORNER_REACH, index + CORNER_REACH + 1) % len(points)] = False
    return corners


def _sharpened(points: np.ndarray, corners: list[int]) -> np.ndarray:
    """Return the outline with each corner moved to where its two sides meet."""
    sharp = points.copy()
    for corner in corners:
        far_before, before, after, far_after = points[(corner + np.array([-5, -2, 2, 5])) % len(points)]
        sides = np.stack([before - far_before, far_after - after], 1)
        if abs(np.linalg.det(sides)) < 0.1:  # The sides are nearly parallel.
            continue
        tip = before + sides[:, 0] * np.linalg.solve(sides, after - before)[0]
        if np.hypot(*(tip - points[corner])) < 1:
            sharp[(corner + np.arange(-1, 2)) % len(points)] = (before + tip) / 2, tip, (tip + after) / 2
    return sharp


def _straight_parts(points: np.ndarray, corners: list[int], tolerance: float) -> dict[int, int]:
    """Return the index of the last point of each long straight part, by the index of its first."""
    count, rough = len(points), points.astype(np.float32)
    # Douglas-Peucker simplification returns points, so they are looked up to get their indices.
    index_of = {point.tobytes(): index for index, point in enumerate(rough)}
    kept = np.array([index_of[point.tobytes()] for point in cv2.approxPolyDP(rough, tolerance, True)[:, 0]])
    for corner in corners:  # A line that ends near a corner ends in it.
        kept = kept[np.abs((kept - corner + count // 2) % count - count // 2) > CORNER_REACH]
    knots = np.array(sorted({*kept.tolist(), *corners}))
    lengths = (np.roll(knots, -1) - knots) % count
    # The chords of a wide arc are long too, but about as long as their neighbours.
    shortest = np.minimum(np.roll(lengths, 1), np.roll(lengths, -1))
    between_corners = np.isin(knots, corners) & np.isin(np.roll(knots, -1), corners)
    straight = (lengths * SPACING >= MIN_LINE) & (between_corners | (lengths >= 3 * shortest))
    return dict(zip(knots[straight].tolist(), np.roll(knots, -1)[straight].tolist(), strict=True))


def _straightened(points: np.ndarray, lines: dict[int, int]) -> np.ndarray:
    """Return the outline with the ends of each straight part moved onto the line that fits its middle best.

    An end that is a tenth of a pixel off would otherwise shift a whole edge.
    """
    fits, straight = [], points.copy()
    for start, end in lines.items():
        middle = points[(start + np.arange(CORNER_REACH + 1, (end - start) % len(points) - CORNER_REACH)) % len(points)]
        centre = middle.mean(0)
        normal = np.linalg.eigh((middle - centre).T @ (middle - centre))[1][:, 0]  # The direction of least variance.
        fits.append(([start, end], centre, normal))
    for ends, centre, normal in fits * 3:  # An end that two lines share comes closer to both with each round.
        straight[ends] -= np.outer((straight[ends] - centre) @ normal, normal)
    return straight
