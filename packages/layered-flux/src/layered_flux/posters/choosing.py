"""Finding a poster's layers in rounds. What one round finds is painted out, so that the next sees what lay under it."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, rescale, snap, window
from layered_flux.designs.pictures import size_of
from layered_flux.posters.backings import find_backing, without_backing
from layered_flux.posters.filling.blending import snap_to_flat_colours, spread
from layered_flux.posters.finding import CLOSE_UP, VIEWS, Candidate, box_area, box_iou, find_candidates, shared_area
from layered_flux.posters.masks import grown
from layered_flux.posters.matting import Estimate
from layered_flux.posters.networks import PosterNetworks
from layered_flux.posters.paragraphs import Line, lines_of, paragraphs
from layered_flux.posters.peeling import Peeler
from layered_flux.posters.primitives import fit_primitive
from layered_flux.posters.regions import leftovers, looks_like_a_photograph, plain_regions
from layered_flux.posters.tidying import has_crisp_outline, is_plain_shape, shows_outline
from layered_flux.posters.views import cut, moved, region_around, resize

MAX_SIDE = 1100  # Boxes are searched at this size at most.
LEAST_SCORE = 0.3  # Of the finder.
LEAST_LATER_SCORE = 0.5  # In a picture that was painted over, it also sees things that are not there.
LEAST_QUALITY = 0.5  # Of the matting network.
LEAST_LEFTOVER = 0.004  # Of the page. Smaller things that the finder did not see stay in the background.
SMALLEST = 12  # A picture with a shorter side has no layers.


class _Found(NamedTuple):
    box: Box
    kind: str
    region: Box
    estimate: Estimate


class _Search:
    """The layers found so far, from the top down, and the picture without them."""

    def __init__(self, networks: PosterNetworks, picture: np.ndarray) -> None:
        self.peeler = Peeler(networks.matting, picture)
        self.lines: list[Line] = []
        self.others: list[_Found] = []
        self.refused: list[Candidate] = []

    def remainder(self) -> np.ndarray:
        """Return the picture with the layers found so far painted out."""
        picture, hidden = self.peeler.picture, self.peeler.hidden
        filled = spread(picture, ~hidden)
        snap_to_flat_colours(picture, ~hidden, hidden, filled)
        return filled

    def try_all(self, candidates: Iterable[Candidate]) -> None:
        """Take those candidates that turn out to be layers, from the top down."""
        for candidate in sorted(candidates, key=lambda x: (x.kind != "text", -x.height)):
            if found := self.examine(candidate):
                self.take(found)

    def examine(self, candidate: Candidate) -> _Found | None:
        """Let the matting network move a candidate's box to the layer's edges, and say whether there is a layer."""
        box, is_text = candidate.box, candidate.kind == "text"
        if any(x.kind == candidate.kind and box_iou(np.array(x.box), np.array(box)) > 0.85 for x in self.refused):
            return None
        for _ in range(2 if is_text else 4):
            # The network copes with a loose box, but cuts a layer off at a tight one.
            region, estimate = self.peeler.look(self._loosened(box), sharp=is_text)
            tight = _bounds(estimate.coverage > 100, region)
            if min(tight[2] - tight[0], tight[3] - tight[1]) < 3:
                break
            earlier, box = box, tight
            if box_iou(np.array(earlier), np.array(box)) > 0.95:
                break
        picture, visible = self.peeler.picture[window(region)], ~self.peeler.hidden[window(region)]
        has_strayed = box_iou(np.array(box), np.array(candidate.box)) < 0.2
        if has_strayed or not self._is_layer(candidate, estimate, picture, visible):
            self.refused.append(candidate)
            return None
        kind = "text" if estimate.kind == "text" and candidate.kind == "art" else candidate.kind
        if kind in ("art", "photo") and is_plain_shape(estimate.coverage, picture, visible):
            kind = "shape"
        return _Found(box, kind, region, estimate)

    def _is_layer(self, candidate: Candidate, estimate: Estimate, picture: np.ndarray, visible: np.ndarray) -> bool:
        """Return whether a candidate's coverage is believable. The arrays cover the region of the estimate."""
        solid = estimate.coverage > 100
        area, shown = np.count_nonzero(solid), np.count_nonzero(solid & visible)
        if shown < max(30, 0.25 * area) or area > 0.93 * self.peeler.hidden.size:
            return False  # It has been found already, or it is the background.
        # Thin strokes never get a high quality, so for them the finder's word counts more.
        is_thin = candidate.score > 0.5 and np.mean(solid) < 0.2
        if estimate.quality < (LEAST_QUALITY / 2 if is_thin else LEAST_QUALITY):
            return False
        if candidate.kind == "shape" and not is_plain_shape(estimate.coverage, picture, visible):
            return has_crisp_outline(estimate.coverage, picture, visible)
        return shows_outline(estimate.coverage, picture, visible, 0.55)

    def touches_art(self, box: Box) -> bool:
        """Return whether a box lies at some clip art that has been found, and so may hold a missed end of that."""
        art = np.array([self._loosened(x.box) for x in self.others if x.kind == "art"]).reshape(-1, 4)
        return bool((shared_area(art, np.array(box)) > 0.3 * box_area(np.array(box))).any())

    def _loosened(self, box: Box) -> Box:
        sides = np.subtract(box[2:], box[:2])
        margin = 0.02 * sides + 0.02 * sides.min() + 1
        return snap([*(box[:2] - margin), *(box[2:] + margin)], size_of(self.peeler.picture), 1)

    def take_leftover(self, box: Box) -> None:
        """Make a layer of something that stands out, unless it is a missed end of some clip art."""
        for index, other in enumerate(self.others):
            both = np.array([box, other.box])
            is_beside = shared_area(both[0], np.array(self._loosened(self._loosened(other.box)))) > 0
            if other.kind == "art" and is_beside and box_area(both[0]) < 0.3 * box_area(both[1]):
                union = tuple(np.append(both[:, :2].min(0), both[:, 2:].max(0)).tolist())
                self.others[index] = other._replace(box=union)
                return
        if box_area(np.array(box)) < LEAST_LEFTOVER * self.peeler.hidden.size:
            return
        region, estimate = self.peeler.look(box)
        self.take(_Found(box, estimate.kind if estimate.quality > LEAST_QUALITY else "art", region, estimate))

    def take(self, found: _Found) -> None:
        """Keep a layer, and hide it from the rounds to come."""
        place, coverage = window(found.region), found.estimate.coverage
        if found.kind == "text":
            self.lines += lines_of(coverage * ~self.peeler.hidden[place], self.peeler.picture[place], found.region[:2])
        else:
            self._insert(found)
        margin = 2 if found.kind == "text" else 2 + round(coverage.size**0.5 / 150)
        self.peeler.hidden[place] |= grown((coverage > 50) | (found.estimate.shadow > 12), margin)

    def _insert(self, found: _Found) -> None:
        """Put a layer under the others, unless it hides a part of one. Clip art on a disc becomes two layers."""
        place, coverage, (x, y) = window(found.region), found.estimate.coverage, found.region[:2]
        picture, visible = self.peeler.picture[place], ~self.peeler.hidden[place]
        index = len(self.others)
        for number, other in reversed(list(enumerate(self.others))):
            if whole := _completed_under(found, other):
                index, self.others[number] = number, other._replace(box=snap(whole, size_of(self.peeler.picture), 1))
        backing = find_backing(coverage, picture, visible, self.peeler.compressed) if found.kind != "shape" else None
        if backing is None or not (art := without_backing(coverage, backing) > 127).any():
            self.others.insert(index, found)
            return
        disc = snap(np.add(backing.box, (x, y, x, y)).tolist(), size_of(self.peeler.picture), 1)
        above = found._replace(box=_bounds(art, found.region), kind="art")
        self.others[index:index] = [above, found._replace(box=disc, kind="shape")]


def _completed_under(upper: _Found, lower: _Found) -> Box | None:
    """Return the whole box of `lower`, if it is a rectangle or an ellipse only once it goes on under `upper`."""
    if lower.kind == "art" or box_area(np.array(upper.box)) > box_area(np.array(lower.box)):
        return None
    region = region_around(region_around(lower.region))
    own, other = (cut(x.estimate.coverage, region, x.region[:2]) for x in (lower, upper))
    box, covers = moved(lower.box, region), other > 127
    if not (grown(own > 127, 3) & covers).any() or fit_primitive(own, np.ones_like(covers), box, 0.01) is not None:
        return None
    drawn = fit_primitive(own, ~grown(covers, 4), box, 0.01)
    if drawn is None or np.count_nonzero((drawn > 127) & (own < 128) & covers) < 0.01 * np.count_nonzero(own > 127):
        return None
    return _bounds(drawn > 127, region)


def _bounds(mask: np.ndarray, region: Box) -> Box:
    """Return the box on the page around a mask of a region."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return region[0] + x, region[1] + y, region[0] + x + width, region[1] + y + height


def choose_boxes(networks: PosterNetworks, picture: np.ndarray) -> list[tuple[Box, str]]:
    """Return the box and the kind of each layer of uint8 [H, W, 3], from the bottom up."""
    size = size_of(picture)
    scale = min(1, MAX_SIDE / max(size))
    small = round(size[0] * scale), round(size[1] * scale)
    if min(small) < SMALLEST:
        return []
    search = _Search(networks, resize(picture, small))
    finder, peeler = networks.finder, search.peeler
    search.try_all(x for x in find_candidates(finder, peeler.picture) if x.score > LEAST_SCORE)
    if not search.lines and looks_like_a_photograph(peeler.picture):
        return []  # What the finder sees there are the things that were photographed.
    remainder = search.remainder()
    later = [x for x in find_candidates(finder, remainder, CLOSE_UP) if x.kind == "text"]
    later += find_candidates(finder, remainder, VIEWS[:2])
    later = [x for x in later if x.kind != "text" or not search.touches_art(x.box)]
    search.try_all(x for x in later if x.score > LEAST_LATER_SCORE)
    search.try_all(plain_regions(search.remainder(), peeler.hidden, peeler.compressed))
    for box in leftovers(peeler.picture, peeler.hidden, peeler.compressed):
        search.take_leftover(box)
    layers = [*((x.box, x.kind) for x in search.others[::-1]), *((box, "text") for box in paragraphs(search.lines))]
    return [(rescale(snap(np.add(box, (-1, -1, 1, 1)).tolist(), small, 1), small, size), kind) for box, kind in layers]
