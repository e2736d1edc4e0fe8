"""Grouping lines of text as a designer would: neighbours in one size and colour are one layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse.csgraph import connected_components

from layered_flux.designs.boxes import Box
from layered_flux.posters.masks import grown


class Line(NamedTuple):
    """A line of text, or several that touch.

    Attributes:
        stroke, letter: The width of its strokes and the height of its taller letters, in pixels.
        ink, paper: Its colour and the one around it, [3].
    """

    box: Box
    stroke: float
    letter: float
    ink: np.ndarray
    paper: np.ndarray


def _runs(filled: np.ndarray | np.bool_, gap: float = 0) -> list[slice]:
    """Return the stretches of a row of booleans that are true, but for gaps of at most `gap`."""
    places = np.flatnonzero(filled)
    groups = np.split(places, np.flatnonzero(np.diff(places) > gap + 1) + 1)
    return [slice(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def lines_of(coverage: np.ndarray, picture: np.ndarray, origin: tuple[int, int]) -> Iterator[Line]:
    """Cut text at empty rows and wide gaps. `coverage` is uint8 [H, W], and `picture` has its corner at `origin`."""
    solid = coverage > 90
    around = ~grown(solid, 2)
    for rows in _runs(solid.any(1)):
        height = rows.stop - rows.start
        for columns in _runs(solid[rows].any(0), 1.5 * height):
            part = np.ascontiguousarray(solid[rows, columns])
            if height < 3 or np.count_nonzero(part) < 12:
                continue
            alpha = coverage[rows, columns] / np.float32(255)
            outline = np.hypot(*np.gradient(np.pad(alpha, 1))).sum()
            heights = cv2.connectedComponentsWithStats(part.view(np.uint8))[2][1:, cv2.CC_STAT_HEIGHT]
            ink = np.median(picture[rows, columns][alpha >= 0.9 * alpha.max()], 0)
            near = slice(max(rows.start - 4, 0), rows.stop + 4), columns
            paper = np.median(picture[near][around[near]], 0) if around[near].any() else ink
            box = origin[0] + columns.start, origin[1] + rows.start, origin[0] + columns.stop, origin[1] + rows.stop
            yield Line(box, float(2 * alpha.sum() / outline), float(np.quantile(heights, 0.85)), ink, paper)


def _belong_together(a: Line, b: Line) -> bool:
    across, down = (max(a.box[i], b.box[i]) - min(a.box[i + 2], b.box[i + 2]) for i in (0, 1))  # The gaps.
    small, large = sorted([a.letter, b.letter])
    if across < 0 and down < -0.5 * small:  # One is a piece of the other, or its outline.
        return True
    is_alike = np.abs(a.ink - b.ink).max() < 60 and np.abs(a.paper - b.paper).max() < 70
    if small < 0.45 * large:  # Dots and accents above a line.
        return bool(is_alike and across < 0 and down < 0.25 * large and small < 2 * max(a.stroke, b.stroke))
    is_alike &= large < 1.55 * small and max(a.stroke, b.stroke) < 1.3 * min(a.stroke, b.stroke) + 0.2
    return bool(is_alike and ((across < 0 and down < 1.4 * large) or (down < -0.5 * small and across < large)))


def paragraphs(lines: Sequence[Line]) -> list[Box]:
    """Return the box of each group of lines."""
    if not lines:
        return []
    together = np.array([[_belong_together(a, b) for a in lines] for b in lines])
    count, labels = connected_components(together, directed=False)
    boxes = np.array([line.box for line in lines])
    groups = (boxes[labels == label] for label in range(count))
    return [tuple(np.append(group[:, :2].min(0), group[:, 2:].max(0)).tolist()) for group in groups]
