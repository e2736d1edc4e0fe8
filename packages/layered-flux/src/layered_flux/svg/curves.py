"""Fitting lines and cubic Bézier curves (Schneider, Graphics Gems, 1990). Points are [N, 2] as (x, y)."""

from collections.abc import Sequence

import numpy as np

Segment = np.ndarray  # The two ends of a line, or the four control points of a curve.
ROUNDS = 6  # A curve is fitted and reparameterised this many times at most, before its points are split.


def unit(vectors: np.ndarray) -> np.ndarray:
    """Return vectors [..., 2] scaled to the length 1. A zero vector stays zero."""
    return np.asarray(vectors / np.maximum(np.hypot(vectors[..., :1], vectors[..., 1:]), 1e-9))


def arc_lengths(points: np.ndarray) -> np.ndarray:
    """Return the distance [N] from the first point to each one, along the polyline through them."""
    return np.concatenate([[0], np.hypot(*np.diff(points, axis=0).T).cumsum()])


def fit_curves(points: np.ndarray, leaving: np.ndarray, arriving: np.ndarray, tolerance: float) -> list[Segment]:
    """Return a few segments that pass within `tolerance` of all points, and leave and arrive in these directions."""
    chord = points[-1] - points[0]
    across = (points - points[0]) @ (unit(chord)[::-1] * (-1, 1))  # Each point's distance from the chord.
    along = arc_lengths(points)
    if len(points) < 4 or (np.abs(across).max() <= tolerance and np.hypot(*chord) >= 0.8 * along[-1]):
        return [points[[0, -1]]]
    times = along / max(along[-1], 1e-9)
    for _ in range(ROUNDS):
        weights = _bernstein(times)
        curve = _least_squares(points, weights, leaving, arriving, along[-1])
        offsets = weights @ curve - points
        errors = np.hypot(*offsets.T)
        if errors.max() <= tolerance:
            return [curve]
        if errors.max() > 0.1 * along[-1]:
            break
        # A Newton step moves each point's parameter towards the nearest place on the curve.
        speed = 3 * np.stack([(1 - times) ** 2, 2 * times * (1 - times), times**2], 1) @ np.diff(curve, axis=0)
        times = (times - (offsets * speed).sum(1) / np.maximum(np.square(speed).sum(1), 1e-9)).clip(0, 1)
    # One curve is not enough, so split at the worst point. A cut near an end would leave a sliver.
    margin = max(len(points) // 5, 1)
    cut = int(np.clip(errors.argmax(), margin, len(points) - 1 - margin))
    reach = min(margin, 8)
    tangent = unit(points[cut + reach] - points[cut - reach])
    first = fit_curves(points[: cut + 1], leaving, tangent, tolerance)
    return first + fit_curves(points[cut:], tangent, arriving, tolerance)


def polygon_of(outline: Sequence[Segment]) -> np.ndarray:
    """Return points along a closed outline, close enough together to draw it."""
    parts = []
    for segment in outline:
        steps = 4 + int(2 * np.sqrt(np.hypot(*np.diff(segment, axis=0).T).sum()))
        parts.append(segment[:1] if len(segment) == 2 else _bernstein(np.arange(steps) / steps) @ segment)
    return np.concatenate(parts)


def _bernstein(times: np.ndarray) -> np.ndarray:
    """Return the weights [N, 4] of a cubic curve's control points at parameters [N]."""
    rest = 1 - times
    return np.array([rest * rest * rest, 3 * rest * rest * times, 3 * rest * times * times, times * times * times]).T


def _least_squares(
    points: np.ndarray, weights: np.ndarray, leaving: np.ndarray, arriving: np.ndarray, length: float
) -> Segment:
    """Return the curve with the given ends and directions whose two handles have the best lengths."""
    start, end = points[0], points[-1]
    rest = points - weights @ np.array([start, start, end, end])
    terms = np.stack([np.outer(weights[:, 1], leaving).ravel(), np.outer(weights[:, 2], -arriving).ravel()], 1)
    first, second = np.linalg.solve(terms.T @ terms + 1e-9 * np.eye(2), terms.T @ rest.ravel())
    if not (0 < first < length and 0 < second < length):  # Such handles would make a loop.
        first = second = length / 3
    return np.array([start, start + first * leaving, end - second * arriving, end])
