"""Bands and waves: shapes that run across the page along one of its edges."""

import numpy as np

from layered_flux.designs.boxes import Box

LENGTHS = (0.08, 0.14, 0.22, 0.35, 0.6)  # How quickly a wave may bend, in shares of its width.


def continue_band(coverage: np.ndarray, visible: np.ndarray, box: Box) -> None:
    """If a shape runs across the page with one smooth edge, such as a wave, draw that edge where it is hidden."""
    for turned, flipped in ((False, False), (False, True), (True, False), (True, True)):
        alpha, shown = ((x.T if turned else x)[:: -1 if flipped else 1] for x in (coverage, visible))
        height, width = alpha.shape
        near, far = (box[0], box[2]) if turned else (box[1], box[3])
        top = height - far if flipped else near
        if np.mean(alpha[-1] > 127) < 0.9 or top < 2 or height < 8 or width < 40:
            continue
        # The edge shows in a column if the clear pixels just above the topmost solid one do.
        first, columns = np.argmax((alpha > 127) & shown, 0).clip(2, height - 3), np.arange(width)
        around = first + np.arange(-2, 3)[:, None], columns
        is_seen = shown[around].all(0) & (alpha[first - 2, columns] < 64) & (alpha[first + 2, columns] > 192)
        edge = first + 3 - alpha[around].sum(0) / 255
        if not 0.03 < is_seen.mean() < 0.98:
            continue
        curve = _smooth_curve(columns[is_seen] / width, edge[is_seen], columns / width, top)
        drawn = ((np.arange(height)[:, None] + 1 - curve).clip(0, 1) * 255).astype(np.uint8)
        if np.mean(np.abs(drawn.astype(int) - alpha)[shown] > 127) < 0.01:
            alpha[~shown] = drawn[~shown]
            return


def _smooth_curve(x: np.ndarray, y: np.ndarray, places: np.ndarray, top: float) -> np.ndarray:
    """The likeliest Gaussian process through some points, at `places`. Somewhere it rises to `top`, as its box does."""
    x, y = (values[:: max(1, len(x) // 80)] for values in (x, y))
    mean, fits = y.mean(), []
    for length in LENGTHS:
        gram, across = (
            (y.var() + (mean - top) ** 2 + 4) * np.exp(-np.square((a[:, None] - x) / length) / 2) for a in (x, places)
        )
        inverse = np.linalg.inv(gram + 0.2 * np.eye(len(x)))
        curve = mean + across @ inverse @ (y - mean)
        cost = (y - mean) @ inverse @ (y - mean) - np.linalg.slogdet(inverse)[1]
        # Pull the curve up to the top where that is the least surprising.
        variance = (gram[0, 0] - ((across @ inverse) * across).sum(1)).clip(0.2)
        surprise = np.square((curve - top).clip(0)) / variance
        peak = int(surprise.argmin())
        pull = gram[0, 0] * np.exp(-np.square((places - places[peak]) / length) / 2) - across @ inverse @ across[peak]
        if surprise[peak] < 9:  # Otherwise the box is merely loose.
            curve -= pull / variance[peak] * max(curve[peak] - top, 0)
        fits.append((cost + min(surprise[peak], 9), curve))
    return np.asarray(min(fits, key=lambda fit: fit[0])[1].clip(top))
