"""Finding a poster's layers in rounds. Each round's layers are inpainted away, so that the next sees under them."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, rescale, snap, union, window
from layered_flux.designs.pictures import size_of
from layered_flux.posters.backing_discs import find_backing, without_backing
from layered_flux.posters.box_overlap import box_area, box_iou, shared_area
from layered_flux.posters.candidates import CLOSE_UP, VIEWS, Candidate, find_candidates
from layered_flux.posters.filling.blending import blend_holes, snap_to_flat_colours
from layered_flux.posters.image_ops import cut_out, relative_to, resize
from layered_flux.posters.masks import dilate
from layered_flux.posters.matting import Estimate
from layered_flux.posters.network_inputs import region_around
from layered_flux.posters.networks import PosterNetworks
from layered_flux.posters.paragraphs import Line, lines_of, paragraphs
from layered_flux.posters.peeling import Peeler
from layered_flux.posters.primitives import fit_primitive
from layered_flux.posters.regions import leftovers, looks_like_a_photograph, plain_regions
from layered_flux.posters.tidying import has_crisp_outline, is_plain_shape, shows_outline

MAX_SIDE = 1100  # A larger picture is scaled down to this before boxes are searched.
MIN_SIDE = 12  # A picture with a shorter side has no layers.
MIN_SCORE = 0.3  # The finder's score that a candidate needs in the first round.
MIN_LATER_SCORE = 0.5  # Later rounds need more, since the finder also sees things in inpainted areas.
MIN_QUALITY = 0.5  # The IoU that the matting network must expect of a candidate's matte.
MIN_LEFTOVER = 0.004  # An object that the finder missed stays in the background below this share of the page.
COVERED = 100  # While boxes are searched, a pixel with more coverage counts as part of the layer.


class _Found(NamedTuple):
    """A candidate that was accepted as a layer. The maps of `estimate` cover `region`."""

    box: Box
    kind: str
    region: Box
    estimate: Estimate


class _Search:
    """The layers found so far, and the picture without them.

    Attributes:
        lines: The lines of text, which are grouped into layers only at the end.
        others: All other layers, from the top down.
        refused: The candidates that were no layers, so that a later round does not examine them again.
    """

    def __init__(self, networks: PosterNetworks, picture: np.ndarray) -> None:
        self.peeler = Peeler(networks.matting, picture)
        self.lines: list[Line] = []
        self.others: list[_Found] = []
        self.refused: list[Candidate] = []

    def remainder(self) -> np.ndarray:
        """Return the picture with the layers found so far inpainted away."""
        picture, hidden = self.peeler.picture, self.peeler.hidden
        filled = blend_holes(picture, ~hidden)
        snap_to_flat_colours(picture, ~hidden, hidden, filled)
        return filled

    def try_all(self, candidates: Iterable[Candidate]) -> None:
        """Keep the candidates that turn out to be layers. Text is tried first, then the others from the top down."""
        for candidate in sorted(candidates, key=lambda x: (x.kind != "text", -x.height)):
            if found := self.examine(candidate):
                self.take(found)

    def examine(self, candidate: Candidate) -> _Found | None:
        """Return the candidate with its box moved to the edges of its matte, or None if it is no layer."""
        box, is_text = candidate.box, candidate.kind == "text"
        if any(other.kind == candidate.kind and box_iou(other.box, box) > 0.85 for other in self.refused):
            return None
        for _ in range(2 if is_text else 4):
            # The network copes with a loose box, but cuts a layer off at a tight one.
            region, estimate = self.peeler.estimate_in(self._loosened(box), sharp=is_text)
            tight = _bounds(estimate.coverage > COVERED, region)
            if min(tight[2] - tight[0], tight[3] - tight[1]) < 3:
                break
            has_settled = box_iou(box, tight) > 0.95
            box = tight
            if has_settled:
                break
        picture, visible = self.peeler.within(region)
        has_strayed = box_iou(box, candidate.box) < 0.2
        if has_strayed or not self._is_layer(candidate, estimate, picture, visible):
            self.refused.append(candidate)
            return None
        kind = "text" if estimate.kind == "text" and candidate.kind == "art" else candidate.kind
        if kind in ("art", "photo") and is_plain_shape(estimate.coverage, picture, visible):
            kind = "shape"
        return _Found(box, kind, region, estimate)

    def _is_layer(self, candidate: Candidate, estimate: Estimate, picture: np.ndarray, visible: np.ndarray) -> bool:
        """Return whether a candidate's coverage is believable. The arrays cover the region of the estimate."""
        solid = estimate.coverage > COVERED
        area, shown = np.count_nonzero(solid), np.count_nonzero(solid & visible)
        if shown < max(30, 0.25 * area) or area > 0.93 * self.peeler.hidden.size:
            return False  # It has been found already, or it is the background.
        # Thin strokes never get a high quality, so a confident finder lowers the bar for them.
        is_thin = candidate.score > 0.5 and np.mean(solid) < 0.2
        if estimate.quality < (MIN_QUALITY / 2 if is_thin else MIN_QUALITY):
            return False
        if candidate.kind == "shape" and not is_plain_shape(estimate.coverage, picture, visible):
            return has_crisp_outline(estimate.coverage, picture, visible)
        return shows_outline(estimate.coverage, picture, visible, share=0.55)

    def touches_art(self, box: Box) -> bool:
        """Return whether a box overlaps clip art that has been found, and so may hold a missed part of that art."""
        art = np.array([self._loosened(x.box) for x in self.others if x.kind == "art"]).reshape(-1, 4)
        return bool((shared_area(art, box) > 0.3 * box_area(box)).any())

    def _loosened(self, box: Box) -> Box:
        """Return the box with a margin of a few percent, within the page."""
        sides = np.subtract(box[2:], box[:2])
        margin = 0.02 * sides + 0.02 * sides.min() + 1
        return snap([*(box[:2] - margin), *(box[2:] + margin)], size_of(self.peeler.picture), 1)

    def take_leftover(self, box: Box) -> None:
        """Make a layer of an object that stands out. A small one beside clip art enlarges that art's box instead."""
        for index, other in enumerate(self.others):
            is_beside = shared_area(box, self._loosened(self._loosened(other.box))) > 0
            if other.kind == "art" and is_beside and box_area(box) < 0.3 * box_area(other.box):
                self.others[index] = other._replace(box=union([box, other.box]))
                return
        if box_area(box) < MIN_LEFTOVER * self.peeler.hidden.size:
            return
        region, estimate = self.peeler.estimate_in(box)
        kind = estimate.kind if estimate.quality > MIN_QUALITY else "art"
        self.take(_Found(box, kind, region, estimate))

    def take(self, found: _Found) -> None:
        """Keep a layer, and hide it and its shadow from later rounds."""
        coverage = found.estimate.coverage
        if found.kind == "text":
            picture, visible = self.peeler.within(found.region)
            self.lines += lines_of(coverage * visible, picture, found.region[:2])
            margin = 2
        else:
            self._insert(found)
            margin = 2 + round(coverage.size**0.5 / 150)  # A coarse matte is less exact in a larger crop.
        self.peeler.hidden[window(found.region)] |= dilate((coverage > 50) | (found.estimate.shadow > 12), margin)

    def _insert(self, found: _Found) -> None:
        """Put a layer under the others, or above one that it occludes. Clip art on a disc becomes two layers."""
        size, coverage = size_of(self.peeler.picture), found.estimate.coverage
        index = len(self.others)
        for number, other in reversed(list(enumerate(self.others))):
            if whole := _completed_under(found, other):
                index = number
                self.others[number] = other._replace(box=snap(whole, size, 1))
        layers = [found]
        if found.kind != "shape":
            backing = find_backing(coverage, *self.peeler.within(found.region), self.peeler.compressed)
            if backing is not None:
                art = without_backing(coverage, backing) > 127
                if art.any():
                    x, y = found.region[:2]
                    disc = snap(np.add(backing.box, (x, y, x, y)).tolist(), size, 1)
                    above = found._replace(box=_bounds(art, found.region), kind="art")
                    layers = [above, found._replace(box=disc, kind="shape")]
        self.others[index:index] = layers


def _completed_under(upper: _Found, lower: _Found) -> Box | None:
    """Return the whole box of `lower` if it is a rectangle or an ellipse that `upper` partly occludes, else None."""
    if lower.kind == "art" or box_area(upper.box) > box_area(lower.box):
        return None
    region = region_around(region_around(lower.region))
    box = relative_to(lower.box, region)
    coverage = cut_out(lower.estimate.coverage, region, lower.region[:2])
    occluder = cut_out(upper.estimate.coverage, region, upper.region[:2]) > 127
    solid = coverage > 127
    if not (dilate(solid, 3) & occluder).any():
        return None
    if fit_primitive(coverage, np.ones_like(occluder), box, 0.01) is not None:
        return None  # The shape is whole as it is.
    drawn = fit_primitive(coverage, ~dilate(occluder, 4), box, 0.01)
    if drawn is None or np.count_nonzero((drawn > 127) & ~solid & occluder) < 0.01 * np.count_nonzero(solid):
        return None
    return _bounds(drawn > 127, region)


def _bounds(mask: np.ndarray, region: Box) -> Box:
    """Return the bounding box, on the page, of a mask that covers `region`."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return region[0] + x, region[1] + y, region[0] + x + width, region[1] + y + height


def choose_boxes(networks: PosterNetworks, picture: np.ndarray) -> list[tuple[Box, str]]:
    """Return the box and the kind of each layer of a picture, from the bottom up."""
    size = size_of(picture)
    scale = min(1, MAX_SIDE / max(size))
    small = round(size[0] * scale), round(size[1] * scale)
    if min(small) < MIN_SIDE:
        return []
    search = _Search(networks, resize(picture, small))
    finder, peeler = networks.finder, search.peeler

    # The first round takes what the finder sees in the whole picture.
    search.try_all(x for x in find_candidates(finder, peeler.picture) if x.score > MIN_SCORE)
    if not search.lines and looks_like_a_photograph(peeler.picture):
        return []  # The finder has only seen the objects that were photographed.

    # The second round looks for small print, and for what lay under the first round's layers.
    remainder = search.remainder()
    later = [x for x in find_candidates(finder, remainder, CLOSE_UP) if x.kind == "text"]
    later += find_candidates(finder, remainder, VIEWS[:2])
    later = [x for x in later if x.kind != "text" or not search.touches_art(x.box)]
    search.try_all(x for x in later if x.score > MIN_LATER_SCORE)

    # The last two rounds do without the finder.
    search.try_all(plain_regions(search.remainder(), peeler.hidden, peeler.compressed))
    for box in leftovers(peeler.picture, peeler.hidden, peeler.compressed):
        search.take_leftover(box)

    layers = [(found.box, found.kind) for found in reversed(search.others)]
    layers += [(box, "text") for box in paragraphs(search.lines)]
    # A margin of one pixel takes in the layer's antialiased edge.
    return [(rescale(snap(np.add(box, (-1, -1, 1, 1)).tolist(), small, 1), small, size), kind) for box, kind in layers]
