"""Solving the exact coverage and the colours of an opaque layer, once what lies behind it is known."""

import cv2
import numpy as np

from layered_flux.posters.filling.complete import EXACT, Fill, Inpainter, complete
from layered_flux.posters.image_ops import colour_distance, largest_channel
from layered_flux.posters.masks import connected_to, dilate, erode, sample_pixels
from layered_flux.posters.peeling import UNSURE, Peeled
from layered_flux.posters.unmixing import Pixels


class Body:
    """The matting problem of a layer's body, which is the layer without its shadow.

    Args:
        peeled: The layer after the first pass.
        back: What is behind it, darkened by its shadow, uint8 [H, W, 3].
        error: How far off each pixel of `back` may be, uint8 [H, W].
        shade: The mask of the pixels that are only a darkened background.
        inpainter: Fills the hidden parts of a photograph.
    """

    def __init__(
        self, peeled: Peeled, back: np.ndarray, error: np.ndarray, shade: np.ndarray, inpainter: Inpainter | None
    ) -> None:
        self.peeled, self.inpainter = peeled, inpainter
        self.back, self.error, self.shade = back, error, shade
        self.seen, self.visible = peeled.picture, peeled.visible

    def solve(self) -> tuple[np.ndarray, Fill]:
        """Return the coverage, uint8 [H, W], and the colours, with the hidden parts inpainted."""
        peeled, coverage = self.peeled, self.peeled.coverage
        is_unsure = peeled.quality < UNSURE
        if is_unsure:  # Wherever the background is known, difference matting is better than such a matte.
            exact = self.visible & (self.error <= EXACT) & peeled.in_box()
            difference = colour_distance(self.seen, self.back) * exact
            share = _share_of_local_peak(difference, side=7, scale=255)
            coverage = np.where(exact, share * (difference > (26 if peeled.compressed else 6)), coverage)
        if not (coverage > 60).any():
            return np.zeros_like(coverage), Fill(self.back.copy(), self.error)

        # For a layer in one colour, each pixel's alpha follows from that colour and the background.
        may_be_ink = peeled.kind in ("text", "art") or is_unsure
        if may_be_ink and (fill := self._ink(coverage)):
            return self._projected(coverage, fill, peeled.in_box(2) | (coverage > 0)), fill
        coverage = self._settled(coverage)
        core = erode(coverage > 230, 1) & self.visible  # These pixels have the layer's own colours, unmixed.
        is_thin = np.count_nonzero(core) < 0.15 * np.count_nonzero((coverage > 127) & self.visible)
        if is_thin:
            if fill := self._ink(coverage):
                return self._projected(coverage, fill, dilate(coverage > 0, 2)), fill
            core = (coverage >= 0.8 * coverage.max()) & self.visible

        # Any other layer is inpainted from its core.
        inpainter = self.inpainter if peeled.kind == "photo" else None
        wanted = (coverage > 0) & ~self.visible
        suspect = peeled.suspect | ~erode(coverage > 230, 3 if peeled.compressed else 1)
        fill = complete(self.seen, core, wanted, suspect, peeled.compressed, peeled.kind == "shape", inpainter)
        if fill.is_plain:
            edge = dilate(coverage > 0, 2) & ~erode(coverage == 255, 3)
            return self._projected(coverage, fill, edge), fill
        if peeled.kind != "art":
            _continue_border(fill.colours, coverage, core, wanted)
        edge = self.visible & (coverage > 0) & ~core
        fill.colours[edge] = self._pixels(coverage, edge).front(fill.colours[edge].astype(np.float32)).round()
        return coverage, fill

    def _pixels(self, coverage: np.ndarray, where: np.ndarray | tuple[np.ndarray, np.ndarray]) -> Pixels:
        """Return the pixels at a mask, or at some rows and columns, ready for unmixing."""
        seen, back, guess, error = (x[where].astype(np.float32) for x in (self.seen, self.back, coverage, self.error))
        return Pixels(seen, back, guess / 255, error, self.peeled.compressed)

    def _ink(self, coverage: np.ndarray) -> Fill | None:
        """Return a flat fill if the layer has a single colour, else None."""
        if np.count_nonzero((coverage > 60) & self.visible) < 10:
            return None
        pixels = self._pixels(coverage, sample_pixels(dilate(coverage > 60, 3) & self.visible, 20_000))
        # Solid clip art must keep its few pixels in other colours, such as an outline.
        is_thin = np.count_nonzero(erode(coverage > 127, 2)) < 0.1 * np.count_nonzero(coverage > 127)
        colour = pixels.ink(0.15 if self.peeled.kind == "text" or is_thin else 0.03)
        if colour is None:
            return None
        colours = np.tile(colour.round().astype(np.uint8), (*coverage.shape, 1))
        return Fill(colours, np.zeros_like(coverage), is_plain=True)

    def _settled(self, coverage: np.ndarray) -> np.ndarray:
        """Return the network's coverage, corrected where the background is known and made binary away from edges."""
        peeled = self.peeled
        if peeled.is_primitive:
            return coverage
        difference = colour_distance(self.seen, self.back)
        exact = self.visible & (self.error <= EXACT)
        slack = self.error.clip(0, EXACT)
        tolerance = 8 + 6 * slack + 24 * peeled.compressed + 12 * (peeled.shadow is not None)
        differs = exact & (difference > tolerance) & peeled.in_box(2) & ~self.shade
        same = exact & (difference <= 1 + 2 * slack)
        coverage = coverage.copy()
        # The network closes gaps that are too narrow for it to see. The background's exact colour in a gap proves it
        # wrong, unless that colour is white or black, which any drawing may have.
        is_common = (largest_channel(self.back) < 8) | (largest_channel(255 - self.back) < 8)
        gaps = same & (coverage < np.where(is_common | peeled.compressed, 235, 256))
        coverage[connected_to(gaps, same & (coverage < 128), 4)] = 0
        # What differs from the background and touches the layer is part of it. Its rim is only partly covered.
        solid = coverage > np.where(self.visible | (peeled.quality > 0.7), 127, 90)
        attached = connected_to(differs | solid, solid)
        solid |= attached & erode(differs | solid, 1)
        # Away from the outline, a pixel is either in or out. Partial alpha there is uncertainty, not transparency.
        coverage[solid & (coverage <= 127)] = 200
        coverage[erode(solid, 1)] = 255
        coverage[~dilate(solid, 1) & ~dilate(differs, 1)] = 0
        if peeled.kind == "art":  # Strings and whiskers are taken to be solid where they differ most.
            thin = attached & ~dilate(solid, 1)
            coverage[thin] = np.maximum(coverage, _share_of_local_peak(difference, side=5, scale=230))[thin]
        guessed = ~self.visible
        coverage[guessed] = cv2.GaussianBlur(solid * np.uint8(255), (0, 0), 0.6)[guessed]
        return coverage

    def _projected(self, coverage: np.ndarray, fill: Fill, zone: np.ndarray) -> np.ndarray:
        """Return the coverage with its visible pixels in `zone` solved from the foreground and background colours."""
        zone = zone & self.visible
        coverage = coverage.copy()
        coverage[zone] = (255 * self._pixels(coverage, zone).alpha(fill.colours[zone].astype(np.float32))).round()
        return coverage


def _share_of_local_peak(values: np.ndarray, side: int, scale: int) -> np.ndarray:
    """Return uint8 values divided by their maximum in a square around each, times `scale`."""
    return cv2.divide(values, cv2.dilate(values, np.ones((side, side), np.uint8)), scale=scale)


def _continue_border(colours: np.ndarray, coverage: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> None:
    """If a layer has a plain border, such as a photograph's white frame, paint it through the `wanted` pixels."""
    if not wanted.any():
        return
    depth = cv2.distanceTransform((coverage > 127).view(np.uint8), cv2.DIST_L2, 5)
    rim = known & (depth < 3.5)
    if not rim.any():
        return
    colour = np.median(colours[rim], 0)
    near = known & (depth < 0.12 * min(depth.shape))
    # The border ends at the first ring, counted inwards from the outline, in which other colours are common.
    rings = depth[near].astype(int)
    matches = largest_channel(np.abs(colours[near] - colour)) < 30
    is_other = np.bincount(rings, ~matches) > 0.3 * np.bincount(rings)
    if is_other[3:].any() and not is_other[:3].any():
        colours[wanted & (depth < is_other.argmax())] = colour
