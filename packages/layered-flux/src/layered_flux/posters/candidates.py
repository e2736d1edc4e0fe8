"""Grouping the finder's votes into candidates: boxes with a kind, a score and a place in the stack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from layered_flux.designs.boxes import Box, snap
from layered_flux.designs.design import KINDS
from layered_flux.designs.pictures import size_of
from layered_flux.posters.box_overlap import box_area, box_iou
from layered_flux.posters.image_ops import resize
from layered_flux.posters.network_inputs import PAGE_SIZES, nearest_size
from layered_flux.posters.networks import CELL, Finder

# Test-time augmentation: the votes are averaged over views. Each has a zoom, a mirror flag and an order of channels.
Views = Sequence[tuple[float, bool, tuple[int, int, int]]]
VIEWS: Views = ((1, False, (0, 1, 2)), (1, True, (2, 0, 1)), (0.8, False, (1, 2, 0)), (1.25, True, (0, 1, 2)))
CLOSE_UP: Views = ((2, False, (0, 1, 2)),)  # For small print.
NEIGHBOUR_IOU = 0.8  # Two adjacent cells belong to one layer if the IoU of their boxes is above this.
GROUP_IOU = 0.5  # Two groups of cells, wherever they lie, belong to one layer from this IoU on.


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
        """Return the box [4] that a group of cells votes for, given their indices.

        A cell places a near edge far better than a distant one, so each edge is weighted towards the cells beside it.
        """
        centres, boxes = self.centres[group], self.boxes[group]
        inward = np.hstack([centres - centres.min(0), centres.max(0) - centres])
        weight = self.quality[group, None] ** 2 / (inward + 1.5) ** 4
        return np.asarray((boxes * weight).sum(0) / weight.sum(0))


@torch.inference_mode()
def _vote(finder: Finder, picture: np.ndarray, views: Views) -> _Cells:
    """Return the finder's votes, averaged over the views on the grid of the first one."""
    size = nearest_size(size_of(picture), PAGE_SIZES)
    first_zoom = views[0][0]
    grid = round(size[0] * first_zoom / CELL), round(size[1] * first_zoom / CELL)
    fields = []  # [views, channels, N]
    for zoom, mirrored, order in views:
        direction = -1 if mirrored else 1
        width, height = (round(length * zoom / 32) * 32 for length in size)
        page = resize(picture, (width, height))[:, ::direction].take(order, -1)
        votes = finder(torch.from_numpy(page)[None].to(next(finder.parameters()).device))
        parts = votes.kinds.softmax(-1), votes.distances, votes.quality.sigmoid()[..., None], votes.height[..., None]
        kinds, distances, quality, heights = (part[0].cpu().numpy() for part in parts)
        distances = distances * np.tile(np.divide(grid, size_of(distances)), 2).astype(np.float32)
        if mirrored:  # Left and right change places.
            distances = distances.take([2, 1, 0, 3], -1)
        channels = np.dstack([kinds, distances, quality, heights])[:, ::direction].transpose(2, 0, 1)
        fields.append([resize(np.ascontiguousarray(channel), grid).ravel() for channel in channels])
    kinds, to_start, to_end, rest = np.split(np.mean(fields, 0).T, np.cumsum([len(KINDS) + 1, 2, 2]), 1)
    centres = np.indices(grid[::-1]).reshape(2, -1).T[:, ::-1] + 0.5
    boxes = np.hstack([centres - to_start, centres + to_end])
    return _Cells(kinds, boxes, quality=rest[:, 0], height=rest[:, 1], centres=centres, grid=grid)


def _connected_groups(cells: _Cells, family: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each group of at least three adjacent cells of one `family` [N] that agree on their box.

    Family 0, the background, is left out.
    """
    index = np.arange(len(family)).reshape(cells.grid[::-1])
    # These are all pairs of horizontal neighbours, then all pairs of vertical ones.
    first, second = np.append(index[:, :-1], index[:-1]), np.append(index[:, 1:], index[1:])
    joined = (family[first] == family[second]) & (box_iou(cells.boxes[first], cells.boxes[second]) > NEIGHBOUR_IOU)
    graph = coo_array((np.ones(joined.sum()), (first[joined], second[joined])), shape=(len(family),) * 2)
    labels = np.where(family > 0, connected_components(graph, directed=False)[1], -1)
    return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels[labels >= 0]) >= 3)]


def _merged(cells: _Cells, groups: list[np.ndarray]) -> list[np.ndarray]:
    """Return the groups after joining those that vote for much the same box, the most alike first."""
    boxes = [cells.box_of(group) for group in groups]
    while len(groups) > 1:
        alike = np.triu(box_iou(np.array(boxes)[:, None], np.array(boxes)), 1)
        first, second = np.unravel_index(alike.argmax(), alike.shape)
        if alike[first, second] < GROUP_IOU:
            break
        groups[first] = np.append(groups[first], groups.pop(second))
        boxes[first] = cells.box_of(groups[first])
        del boxes[second]
    return groups


def find_candidates(finder: Finder, picture: np.ndarray, views: Views = VIEWS) -> list[Candidate]:
    """Return the layers that the finder sees in a picture, by falling score. The scores lie between 0 and 1."""
    cells = _vote(finder, picture, views)
    text, shape, art, photo, background = cells.kinds.T
    # Clip art and photographs are easily taken for each other, so their cells are one family and may join.
    family = np.where(background > 0.5, 0, 1 + np.argmax([text, shape, art + photo], 0))
    groups = _connected_groups(cells, family)
    to_pixels = np.tile(np.divide(size_of(picture), cells.grid), 2)
    found = []
    for member in (1, 2, 3):
        for group in _merged(cells, [group for group in groups if family[group[0]] == member]):
            box, kinds = cells.box_of(group), cells.kinds[group].mean(0)
            extent = np.append(cells.centres[group].min(0) - 0.5, cells.centres[group].max(0) + 0.5)
            # The score falls if a few stray cells vote for a box that is far larger than they are.
            support = min(1, len(group) / (0.15 * box_area(box) + 1)) * min(1, box_iou(extent, box) / 0.6)
            score = float((1 - kinds[-1]) * np.quantile(cells.quality[group], 0.7) * support)
            box = np.append(np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])) * to_pixels
            place = snap(box.round().tolist(), size_of(picture), 1)
            found.append(Candidate(place, KINDS[kinds[:-1].argmax()], score, float(cells.height[group].mean())))
    return sorted(found, key=lambda candidate: -candidate.score)
