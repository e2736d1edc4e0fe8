"""From the finder's votes to candidates: boxes with a kind, a score and a place in the stack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from layered_flux.designs.boxes import Box, snap
from layered_flux.designs.design import KINDS
from layered_flux.designs.pictures import size_of
from layered_flux.posters.networks import CELL, Finder
from layered_flux.posters.views import PAGE_SIZES, nearest_size, resize

# A view's scale, whether it is mirrored, and its order of colours. Their mean is steadier than any one of them.
Views = Sequence[tuple[float, bool, tuple[int, int, int]]]
VIEWS: Views = ((1, False, (0, 1, 2)), (1, True, (2, 0, 1)), (0.8, False, (1, 2, 0)), (1.25, True, (0, 1, 2)))
CLOSE_UP: Views = ((2, False, (0, 1, 2)),)  # For small print.
NEIGHBOURS = 0.8  # Two cells side by side are of one layer if their boxes have at least this IoU.
PARTS = 0.5  # So are two groups of cells, wherever they lie.


class Candidate(NamedTuple):
    """A layer that the finder sees. Of two that overlap, the one with the greater `height` lies on top."""

    box: Box
    kind: str
    score: float
    height: float


class _Cells(NamedTuple):
    """The votes of a grid of cells, row by row. Lengths are in cells."""

    kinds: np.ndarray  # The probabilities of KINDS and of the background, [N, 5].
    boxes: np.ndarray  # [N, 4]
    quality: np.ndarray  # [N]
    height: np.ndarray  # [N]
    centres: np.ndarray  # [N, 2]
    grid: tuple[int, int]  # Columns and rows.

    def box_of(self, group: np.ndarray) -> np.ndarray:
        """A cell knows the edges near it far better than those across the layer, so each edge has its own voters."""
        centres, boxes = self.centres[group], self.boxes[group]
        inward = np.hstack([centres - centres.min(0), centres.max(0) - centres])
        weight = self.quality[group, None] ** 2 / (inward + 1.5) ** 4
        return np.asarray((boxes * weight).sum(0) / weight.sum(0))


@torch.inference_mode()
def _vote(finder: Finder, picture: np.ndarray, views: Views) -> _Cells:
    size = nearest_size(size_of(picture), PAGE_SIZES)
    grid, fields = (round(size[0] * views[0][0] / CELL), round(size[1] * views[0][0] / CELL)), []
    for zoom, mirrored, order in views:
        width, height = (round(length * zoom / 32) * 32 for length in size)
        page = resize(picture, (width, height))[:, :: -1 if mirrored else 1].take(order, -1)
        votes = finder(torch.from_numpy(page)[None].to(next(finder.parameters()).device))
        parts = votes.kinds.softmax(-1), votes.distances, votes.quality.sigmoid()[..., None], votes.height[..., None]
        kinds, distances, quality, heights = (part[0].cpu().numpy() for part in parts)
        distances = distances * np.tile(np.divide(grid, size_of(distances)), 2).astype(np.float32)
        if mirrored:  # Left and right change places.
            distances = distances.take([2, 1, 0, 3], -1)
        channels = np.dstack([kinds, distances, quality, heights])[:, :: -1 if mirrored else 1].transpose(2, 0, 1)
        fields.append([resize(np.ascontiguousarray(channel), grid).ravel() for channel in channels])
    kinds, before, after, rest = np.split(np.mean(fields, 0).T, np.cumsum([len(KINDS) + 1, 2, 2]), 1)
    centres = np.indices(grid[::-1]).reshape(2, -1).T[:, ::-1] + 0.5
    return _Cells(kinds, np.hstack([centres - before, centres + after]), rest[:, 0], rest[:, 1], centres, grid)


def box_area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0))


def shared_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the area in which boxes [..., 4] overlap, with broadcasting."""
    return box_area(np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1))


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = shared_area(a, b)
    return np.asarray(shared / (box_area(a) + box_area(b) - shared).clip(1e-6))


def _patches(cells: _Cells, family: np.ndarray) -> list[np.ndarray]:
    """Return the groups of touching cells that have one `family` [N] and agree on their box. Family 0 is left out."""
    index = np.arange(len(family)).reshape(cells.grid[::-1])
    first, second = np.append(index[:, :-1], index[:-1]), np.append(index[:, 1:], index[1:])
    joined = (family[first] == family[second]) & (box_iou(cells.boxes[first], cells.boxes[second]) > NEIGHBOURS)
    graph = coo_array((np.ones(joined.sum()), (first[joined], second[joined])), shape=(len(family),) * 2)
    labels = np.where(family > 0, connected_components(graph, directed=False)[1], -1)
    return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels[labels >= 0]) >= 3)]


def _merged(cells: _Cells, groups: list[np.ndarray]) -> list[np.ndarray]:
    """Join the groups that vote for much the same box, the most alike first."""
    boxes = [cells.box_of(group) for group in groups]
    while len(groups) > 1:
        alike = np.triu(box_iou(np.array(boxes)[:, None], np.array(boxes)), 1)
        first, second = np.unravel_index(alike.argmax(), alike.shape)
        if alike[first, second] < PARTS:
            break
        groups[first] = np.append(groups[first], groups.pop(second))
        boxes[first] = cells.box_of(groups[first])
        del boxes[second]
    return groups


def find_candidates(finder: Finder, picture: np.ndarray, views: Views = VIEWS) -> list[Candidate]:
    """Group the votes on uint8 [H, W, 3] into layers, the surest first. Their scores lie between 0 and 1."""
    cells, found = _vote(finder, picture, views), []
    text, shape, art, photo, background = cells.kinds.T
    # Clip art and photographs are easily taken for each other, so their cells may join.
    family = np.where(background > 0.5, 0, 1 + np.argmax([text, shape, art + photo], 0))
    patches, scale = _patches(cells, family), np.tile(np.divide(size_of(picture), cells.grid), 2)
    for member in (1, 2, 3):
        for group in _merged(cells, [patch for patch in patches if family[patch[0]] == member]):
            box, kinds = cells.box_of(group), cells.kinds[group].mean(0)
            seen = np.append(cells.centres[group].min(0) - 0.5, cells.centres[group].max(0) + 0.5)
            # A few stray cells vote for a box that is far larger than they are.
            support = min(1, len(group) / (0.15 * box_area(box) + 1)) * min(1, box_iou(seen, box) / 0.6)
            score = float((1 - kinds[-1]) * np.quantile(cells.quality[group], 0.7) * support)
            box = np.append(np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])) * scale
            place = snap(box.round().tolist(), size_of(picture), 1)
            found.append(Candidate(place, KINDS[kinds[:-1].argmax()], score, float(cells.height[group].mean())))
    return sorted(found, key=lambda candidate: -candidate.score)
