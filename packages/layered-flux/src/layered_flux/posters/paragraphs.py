"""Grouping lines of text as a designer would: neighbours in one size and colour are one layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse.csgraph import connected_components

from layered_flux.designs.boxes import Box, union
from layered_flux.posters.masks import dilate


class Line(NamedTuple):
    """A line of text, or several that touch.

    Attributes:
        stroke: The width of its strokes, in pixels.
        letter: The height of its taller letters, in pixels.
        ink: Its colour, [3].
        paper: The colour around it, [3].
    """

    box: Box
    stroke: float
    letter: float
    ink: np.ndarray
    paper: np.ndarray


def _runs(filled: np.ndarray | np.bool_, gap: float = 0) -> list[slice]:
    """Return the runs of true values in a row of booleans, bridging gaps of at most `gap`."""
    places = np.flatnonzero(filled)
    groups = np.split(places, np.flatnonzero(np.diff(places) > gap + 1) + 1)
    return [slice(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def lines_of(coverage: np.ndarray, picture: np.ndarray, origin: tuple[int, int]) -> Iterator[Line]:
    """Yield the lines of a text's coverage, cut at empty rows and wide gaps. Its corner is at `origin` on the page."""
    solid = coverage > 90
    around = ~dilate(solid, 2)
    for rows in _runs(solid.any(1)):
        height = rows.stop - rows.start
        for columns in _runs(solid[rows].any(0), 1.5 * height):
            part = np.ascontiguousarray(solid[rows, columns])
            if height < 3 or np.count_nonzero(part) < 12:
                continue
            alpha = coverage[rows, columns] / np.float32(255)
            perimeter = np.hypot(*np.gradient(np.pad(alpha, 1))).sum()
            stroke = float(2 * alpha.sum() / perimeter)  # A long stroke's area is its width times half its perimeter.
            heights = cv2.connectedComponentsWithStats(part.view(np.uint8))[2][1:, cv2.CC_STAT_HEIGHT]
            ink = np.median(picture[rows, columns][alpha >= 0.9 * alpha.max()], 0)
            near = slice(max(rows.start - 4, 0), rows.stop + 4), columns
            paper = np.median(picture[near][around[near]], 0) if around[near].any() else ink
            box = origin[0] + columns.start, origin[1] + rows.start, origin[0] + columns.stop, origin[1] + rows.stop
            yield Line(box, stroke, float(np.quantile(heights, 0.85)), ink, paper)


def _belong_together(a: Line, b: Line) -> bool:
    """Return whether two lines are parts of one paragraph."""
    gap_x, gap_y = (max(a.box[i], b.box[i]) - min(a.box[i + 2], b.box[i + 2]) for i in (0, 1))  # Negative is overlap.
    small, large = sorted([a.letter, b.letter])
    same_column, same_row = gap_x < 0, gap_y < -0.5 * small
    if same_column and same_row:  # One is a piece of the other, or its outline.
        return True
    same_colours = np.abs(a.ink - b.ink).max() < 60 and np.abs(a.paper - b.paper).max() < 70
    thin, thick = sorted([a.stroke, b.stroke])
    if small < 0.45 * large:  # The smaller one may be the dots and accents above a line.
        return bool(same_colours and same_column and gap_y < 0.25 * large and small < 2 * thick)
    same_font = large < 1.55 * small and thick < 1.3 * thin + 0.2
    is_adjacent = (same_column and gap_y < 1.4 * large) or (same_row and gap_x < large)
    return bool(same_colours and same_font and is_adjacent)


def paragraphs(lines: Sequence[Line]) -> list[Box]:
    """Return the box of each group of lines."""
    if not lines:
        return []
    together = np.array([[_belong_together(a, b) for a in lines] for b in lines])
    count, labels = connected_components(together, directed=False)
    return [union([lines[index].box for index in np.flatnonzero(labels == label).tolist()]) for label in range(count)]
