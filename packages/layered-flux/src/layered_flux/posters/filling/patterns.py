"""Inpainting patterns: those that repeat, and rays from a centre."""

import itertools

import cv2
import numpy as np
from scipy import fft

from layered_flux.posters.masks import erode, sample_pixels

WINDOW = 1100  # Repeats are searched in a window of at most this many pixels a side.
MAX_MISMATCH = 0.08  # A pattern's squared error may be this share of the error that is expected without a pattern.


def _grey(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _repeats(picture: np.ndarray, known: np.ndarray) -> list[tuple[int, int]]:
    """Return the shifts (down, across) under which the known pixels match themselves, the best first."""
    corners = itertools.product(*(np.linspace(0, max(length - WINDOW, 0), 3).astype(int) for length in known.shape))
    windows = [(slice(y, y + WINDOW), slice(x, x + WINDOW)) for y, x in corners]
    part = max(windows, key=lambda window: np.count_nonzero(known[window]))  # The best known of nine windows.
    mask, grey = known[part].astype(np.float32), _grey(picture[part])
    if mask.sum() < 2000:
        return []
    values = (grey - grey[known[part]].mean()) * mask
    shape = [fft.next_fast_len(length * 7 // 4, True) for length in mask.shape]
    mask_fft, values_fft, squares_fft = (fft.rfft2(x, shape) for x in (mask, values, values**2))
    reach = [length * 3 // 4 - 1 for length in mask.shape]
    lags = np.ix_(*(np.arange(-r, r + 1) for r in reach))
    # The masked sum of squared differences for every shift at once (Padfield, 2012).
    counts = fft.irfft2((mask_fft * mask_fft.conj()).real, shape)[lags]
    energies = fft.irfft2(2 * (squares_fft * mask_fft.conj()).real, shape)[lags] / np.maximum(counts, 1)
    errors = energies - fft.irfft2(2 * (values_fft * values_fft.conj()).real, shape)[lags] / np.maximum(counts, 1)
    # Two blank areas match too, so the parts that overlap must hold a fair share of the pattern.
    enough = (counts > 0.04 * mask.sum()) & (energies > np.square(values).sum() / mask.sum())
    if not enough[::3, ::3].any():
        return []
    errors = np.where(enough, errors, np.inf).astype(np.float32)
    # A repeat must be a dip among the shifts around it, which a smooth picture's small shifts are not.
    around = cv2.blur(np.where(enough, errors, 0), (41, 41))
    typical = np.minimum(around, np.median(errors[::3, ::3][enough[::3, ::3]]))
    is_dip = (errors <= cv2.erode(errors, np.ones((5, 5), np.uint8))) & (errors < MAX_MISMATCH * typical)
    is_dip[reach[0] - 4 : reach[0] + 5, reach[1] - 4 : reach[1] + 5] = False  # Shifts near zero always match.
    dips = np.argwhere(is_dip & (typical > 2))
    # Stripes match under thousands of shifts. Noise in the ranking keeps a varied selection of them.
    rank = errors[dips[:, 0], dips[:, 1]].clip(0.05) * np.random.default_rng(0).uniform(1, 1.5, len(dips))
    return [(int(y), int(x)) for y, x in dips[np.argsort(rank)[:150]] - reach]


def continue_repeats(picture: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    """Return a picture with its `wanted` pixels copied from whole repeats away, or None if it does not repeat."""
    shifts = _repeats(picture, known)
    if len(shifts) < 4:
        return None
    filled, known = picture.copy(), known.copy()
    rows, columns = np.nonzero(wanted & ~known)
    for _ in range(8):  # Later rounds copy from copies, to reach the middle of a large hole.
        source, before = known.copy(), len(rows)
        for down, across in shifts:
            y, x = rows + down, columns + across
            found = (y >= 0) & (y < known.shape[0]) & (x >= 0) & (x < known.shape[1])
            found[found] = source[y[found], x[found]]
            filled[rows[found], columns[found]] = filled[y[found], x[found]]
            known[rows[found], columns[found]] = True
            rows, columns = rows[~found], columns[~found]
            if not len(rows):
                return filled
        if len(rows) == before:
            break
    return None


def continue_rays(picture: np.ndarray, known: np.ndarray) -> np.ndarray | None:
    """Return a picture redrawn as rays, whose colour depends only on the direction from a centre, or else None."""
    grey = cv2.GaussianBlur(_grey(picture), (0, 0), 1.5)
    dx, dy = cv2.Scharr(grey, -1, 1, 0), cv2.Scharr(grey, -1, 0, 1)
    strength, clear = cv2.magnitude(dx, dy), erode(known, 5)
    rows, columns = sample_pixels(clear & (strength > max(20, 0.4 * np.max(strength, where=clear, initial=0))), 4000)
    if len(rows) < 500:
        return None
    # Every edge points at the centre, so the centre is the robust least-squares intersection of the edges' lines.
    points = np.stack([columns, rows], 1)
    normals = np.stack([dx[rows, columns], dy[rows, columns]], 1) / strength[rows, columns, None]
    weight = np.ones((len(rows), 1))
    for _ in range(6):
        centre = np.linalg.lstsq(normals * weight, (normals * points * weight).sum(1))[0]
        distances = np.hypot(*(points - centre).T) + 20
        misses = np.abs(((points - centre) * normals).sum(1)) / distances
        weight = (1 / (1 + (misses / 0.05) ** 2) / distances)[:, None]
    if np.quantile(misses, 0.75) > 0.06 or np.abs(centre).max() > 3 * max(known.shape):
        return None
    # Tabulate the mean known colour in each direction from the centre.
    bins = 4 * max(known.shape)
    x, y = (np.arange(n, dtype=np.float32) - np.float32(c) for n, c in zip(known.shape[::-1], centre, strict=True))
    directions = ((np.arctan2(y[:, None], x) / np.pi + 1) * (bins / 2)).astype(np.int32) % bins
    seen, colours = directions[known], picture[known]
    counts = np.bincount(seen, minlength=bins)
    sums = [np.bincount(seen, channel, bins)[counts > 0] / counts[counts > 0] for channel in colours.T]
    table = np.stack([np.interp(np.arange(bins), np.flatnonzero(counts), s, period=bins) for s in sums], 1)
    _repeat_around(table, counts > 0)
    if np.square(colours[::7] - table[seen[::7]]).mean() > MAX_MISMATCH * colours[::7].var(0).mean():
        return None
    return np.asarray(table.round().astype(np.uint8).take(directions, 0))


def _repeat_around(table: np.ndarray, seen: np.ndarray) -> None:
    """Fill, in place, the directions of a colour table [N, 3] that were never `seen`, if it has rotational symmetry."""
    bins, places = len(table), np.arange(len(table))
    for rays in range(64, 2, -1):
        others = (places + round(bins / rays)) % bins
        both = seen & seen[others]
        if both.any() and np.square(table - table[others])[both].mean() < 0.15 * table[seen].var(0).mean():
            for turn in range(1, rays):
                others = (places + round(turn * bins / rays)) % bins
                copied = ~seen & seen[others]
                table[copied] = table[others[copied]]
                seen = seen | copied
            return
