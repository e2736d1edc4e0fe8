"""Completing bands and waves: shapes that run across the page along one of its edges."""

import numpy as np

from layered_flux.designs.boxes import Box

LENGTH_SCALES = (0.08, 0.14, 0.22, 0.35, 0.6)  # Those of the Gaussian processes that are tried, in shares of the width.
MAX_SURPRISE = 9  # Three standard deviations, squared.


def continue_band(coverage: np.ndarray, visible: np.ndarray, box: Box) -> None:
    """If a shape runs across the page with one smooth edge, such as a wave, draw the edge's hidden parts in place."""
    for turned, flipped in ((False, False), (False, True), (True, False), (True, True)):
        # Each of the four views puts another side of the page at the bottom. Writing to a view changes `coverage`.
        alpha, shown = (coverage.T, visible.T) if turned else (coverage, visible)
        if flipped:
            alpha, shown = alpha[::-1], shown[::-1]
        height, width = alpha.shape
        near, far = (box[0], box[2]) if turned else (box[1], box[3])
        top = height - far if flipped else near
        if np.mean(alpha[-1] > 127) < 0.9 or top < 2 or height < 8 or width < 40:
            continue
        # The edge is seen in a column if the five pixels around its topmost solid one are visible.
        columns = np.arange(width)
        first = np.argmax((alpha > 127) & shown, 0).clip(2, height - 3)
        around = first + np.arange(-2, 3)[:, None], columns
        is_seen = shown[around].all(0) & (alpha[first - 2, columns] < 64) & (alpha[first + 2, columns] > 192)
        edge = first + 3 - alpha[around].sum(0) / 255  # Its height, to a fraction of a pixel.
        if not 0.03 < is_seen.mean() < 0.98:
            continue
        curve = _smooth_curve(columns[is_seen] / width, edge[is_seen], columns / width, top)
        drawn = ((np.arange(height)[:, None] + 1 - curve).clip(0, 1) * 255).astype(np.uint8)
        if np.mean(np.abs(drawn.astype(int) - alpha)[shown] > 127) < 0.01:
            alpha[~shown] = drawn[~shown]
            return


def _smooth_curve(x: np.ndarray, y: np.ndarray, places: np.ndarray, top: float) -> np.ndarray:
    """Return, at `places`, the mean of the likeliest Gaussian process through the points (x, y).

    The curve is expected to reach `top` somewhere, since the shape's box does.
    """
    stride = max(1, len(x) // 80)
    x, y = x[::stride], y[::stride]
    mean = y.mean()
    prior_variance = y.var() + (mean - top) ** 2 + 4

    def kernel(offsets: np.ndarray, length: float) -> np.ndarray:
        return np.asarray(prior_variance * np.exp(-np.square(offsets / length) / 2))

    fits = []
    for length in LENGTH_SCALES:
        across = kernel(places[:, None] - x, length)
        inverse = np.linalg.inv(kernel(x[:, None] - x, length) + 0.2 * np.eye(len(x)))
        curve = mean + across @ inverse @ (y - mean)
        cost = (y - mean) @ inverse @ (y - mean) - np.linalg.slogdet(inverse)[1]  # −2 log-likelihood, plus a constant.
        # Condition the curve on reaching the top at the place where that is the least surprising.
        variance = (prior_variance - ((across @ inverse) * across).sum(1)).clip(0.2)
        surprise = np.square((curve - top).clip(0)) / variance
        peak = int(surprise.argmin())
        if surprise[peak] < MAX_SURPRISE:  # Otherwise the box is merely loose.
            covariance = kernel(places - places[peak], length) - across @ inverse @ across[peak]
            curve -= covariance / variance[peak] * max(curve[peak] - top, 0)
        fits.append((cost + min(surprise[peak], MAX_SURPRISE), curve))
    return np.asarray(min(fits, key=lambda fit: fit[0])[1].clip(top))
