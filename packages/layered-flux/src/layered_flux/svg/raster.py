"""Rasterising outlines as a renderer does, to compare them with the pixels that they were traced from."""

from collections.abc import Sequence

import numpy as np

SCANLINES = 16  # Each row of pixels is sampled by this many scanlines. Along a scanline the coverage is exact.


def coverage_of(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the share of each pixel, float32 [H, W], that lies inside closed polygons of points [N, 2] as (x, y).

    Holes must wind the other way than the outlines around them.
    """
    height, width = shape
    if not polygons:
        return np.zeros(shape, np.float32)
    starts, ends = np.concatenate(polygons), np.concatenate([np.roll(points, -1, 0) for points in polygons])
    first, last = (np.ceil(x[:, 1] * SCANLINES - 0.5).clip(0, height * SCANLINES).astype(int) for x in (starts, ends))

    # These arrays have one entry for each place where an edge crosses a scanline.
    counts = np.abs(last - first)
    edge = np.repeat(np.arange(len(counts)), counts)
    line = np.minimum(first, last)[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    (x0, y0), (x1, y1) = starts[edge].T, ends[edge].T
    x = (x0 + ((line + 0.5) / SCANLINES - y0) * (x1 - x0) / (y1 - y0)).clip(0, width)

    # A crossing turns the coverage on or off for the rest of its row.
    cell = line // SCANLINES * (width + 2) + x.astype(int)
    step = np.sign(y1 - y0) / SCANLINES
    changes = np.zeros(height * (width + 2), np.float32)
    beyond = step * (x - np.floor(x))
    np.add.at(changes, cell, (step - beyond).astype(np.float32))  # With values of another type it is far slower.
    np.add.at(changes, cell + 1, beyond.astype(np.float32))
    coverage = np.abs(changes.reshape(height, -1).cumsum(1)[:, :width])
    return np.asarray(np.minimum(coverage, 1, out=coverage))
