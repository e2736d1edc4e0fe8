"""The exact coverage and the colours of an opaque layer, once what lies behind it is known."""

import cv2
import numpy as np

from layered_flux.posters.filling.complete import EXACT, Fill, Inpainter, complete
from layered_flux.posters.masks import connected_to, grown, sample, shrunk
from layered_flux.posters.peeling import UNSURE, Peeled
from layered_flux.posters.unmixing import Pixels
from layered_flux.posters.views import largest_channel


class Body:
    """A layer without its shadow.

    Args:
        back: What is behind it, with its shadow, uint8 [H, W, 3].
        error: How far off that may be, uint8 [H, W].
        shade: Where the picture is no more than a darker background, bool [H, W].
    """

    def __init__(
        self, peeled: Peeled, back: np.ndarray, error: np.ndarray, shade: np.ndarray, inpainter: Inpainter | None
    ) -> None:
        self.peeled, self.back, self.error, self.shade, self.inpainter = peeled, back, error, shade, inpainter
        self.seen, self.visible = peeled.picture, peeled.visible

    def solve(self) -> tuple[np.ndarray, Fill]:
        """Return the coverage, uint8 [H, W], and the colours."""
        peeled, coverage = self.peeled, self.peeled.coverage
        if peeled.quality < UNSURE:  # Then the layer is rather whatever differs from a background that is known.
            exact = self.visible & (self.error <= EXACT) & peeled.in_box()
            difference = largest_channel(cv2.absdiff(self.seen, self.back)) * exact
            share = cv2.divide(difference, cv2.dilate(difference, np.ones((7, 7), np.uint8)), scale=255)
            coverage = np.where(exact, share * (difference > 6 + 20 * peeled.compressed), coverage)
        if not (coverage > 60).any():
            return np.zeros_like(coverage), Fill(self.back.copy(), self.error)
        if (peeled.kind in ("text", "art") or peeled.quality < UNSURE) and (fill := self._ink(coverage)) is not None:
            return self._projected(coverage, fill, peeled.in_box(2) | (coverage > 0)), fill
        coverage = self._settled(coverage)
        core = shrunk(coverage > 230, 1) & self.visible
        if np.count_nonzero(core) < 0.15 * np.count_nonzero((coverage > 127) & self.visible):
            if (fill := self._ink(coverage)) is not None:
                return self._projected(coverage, fill, grown(coverage > 0, 2)), fill
            core = (coverage >= 0.8 * coverage.max()) & self.visible
        inpainter = self.inpainter if peeled.kind == "photo" else None
        wanted = (coverage > 0) & ~self.visible
        suspect = peeled.suspect | ~shrunk(coverage > 230, 3 if peeled.compressed else 1)
        fill = complete(self.seen, core, wanted, suspect, peeled.compressed, peeled.kind == "shape", inpainter)
        if fill.is_plain:
            zone = grown(coverage > 0, 2) & ~shrunk(coverage == 255, 3)
            return self._projected(coverage, fill, zone), fill
        if peeled.kind != "art":
            _continue_border(fill.colours, coverage, core, wanted)
        edge = self.visible & (coverage > 0) & ~core
        fill.colours[edge] = self._pixels(coverage, edge).front(fill.colours[edge].astype(np.float32)).round()
        return coverage, fill

    def _pixels(self, coverage: np.ndarray, where: np.ndarray | tuple[np.ndarray, np.ndarray]) -> Pixels:
        seen, back, guess, error = (x[where].astype(np.float32) for x in (self.seen, self.back, coverage, self.error))
        return Pixels(seen, back, guess / 255, error, self.peeled.compressed)

    def _ink(self, coverage: np.ndarray) -> Fill | None:
        """Return the fill of a layer in one colour, if it is that."""
        if np.count_nonzero((coverage > 60) & self.visible) < 10:
            return None
        pixels = self._pixels(coverage, sample(grown(coverage > 60, 3) & self.visible, 20_000))
        # Solid clip art must keep its few pixels in other colours, such as an outline.
        is_thin = np.count_nonzero(shrunk(coverage > 127, 2)) < 0.1 * np.count_nonzero(coverage > 127)
        colour = pixels.ink(0.15 if self.peeled.kind == "text" or is_thin else 0.03)
        if colour is None:
            return None
        colours = np.tile(colour.round().astype(np.uint8), (*coverage.shape, 1))
        return Fill(colours, np.zeros_like(coverage), True)

    def _settled(self, coverage: np.ndarray) -> np.ndarray:
        """Correct the network's coverage where what is behind is known exactly, and make up its mind elsewhere."""
        peeled = self.peeled
        if peeled.is_primitive:
            return coverage
        difference = largest_channel(cv2.absdiff(self.seen, self.back))
        exact, slack = self.visible & (self.error <= EXACT), self.error.clip(0, EXACT)
        tolerance = 8 + 6 * slack + 24 * peeled.compressed + 12 * (peeled.shadow is not None)
        differs = exact & (difference > tolerance) & peeled.in_box(2) & ~self.shade
        same = exact & (difference <= 1 + 2 * slack)
        coverage = coverage.copy()
        # The network calls a gap solid that it could not see into. Equal colours prove it wrong, unless they are
        # white or black, which any drawing may have.
        is_common = (largest_channel(self.back) < 8) | (largest_channel(255 - self.back) < 8)
        gaps = same & (coverage < np.where(is_common | peeled.compressed, 235, 256))
        coverage[connected_to(gaps, same & (coverage < 128), 4)] = 0
        # What differs from the background and hangs on the layer is part of it. Its own rim is only partly covered.
        solid = coverage > np.where(self.visible | (peeled.quality > 0.7), 127, 90)
        attached = connected_to(differs | solid, solid)
        solid |= attached & shrunk(differs | solid, 1)
        # Away from the outline, a pixel is either in or out. Grey values there are the network's doubt, not glass.
        coverage[solid & (coverage <= 127)] = 200
        coverage[shrunk(solid, 1)] = 255
        coverage[~grown(solid, 1) & ~grown(differs, 1)] = 0
        if peeled.kind == "art":  # Strings and whiskers are taken to be solid where they differ most.
            thin = attached & ~grown(solid, 1)
            share = cv2.divide(difference, cv2.dilate(difference, np.ones((5, 5), np.uint8)), scale=230)
            coverage[thin] = np.maximum(coverage, share)[thin]
        guessed = ~self.visible
        coverage[guessed] = cv2.GaussianBlur(solid * np.uint8(255), (0, 0), 0.6)[guessed]
        return coverage

    def _projected(self, coverage: np.ndarray, fill: Fill, zone: np.ndarray) -> np.ndarray:
        """Within a zone, compute the coverage from the colours in front and behind."""
        zone = zone & self.visible
        coverage = coverage.copy()
        coverage[zone] = (255 * self._pixels(coverage, zone).alpha(fill.colours[zone].astype(np.float32))).round()
        return coverage


def _continue_border(colours: np.ndarray, coverage: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> None:
    """If a layer has a plain border, such as a photograph's white frame, paint it through the `wanted` pixels."""
    if not wanted.any():
        return
    depth = cv2.distanceTransform((coverage > 127).view(np.uint8), cv2.DIST_L2, 5)
    if not (rim := known & (depth < 3.5)).any():
        return
    colour = np.median(colours[rim], 0)
    near = known & (depth < 0.12 * min(depth.shape))
    rings, matches = depth[near].astype(int), largest_channel(np.abs(colours[near] - colour)) < 30
    is_other = np.bincount(rings, ~matches) > 0.3 * np.bincount(rings)
    if is_other[3:].any() and not is_other[:3].any():
        colours[wanted & (depth < is_other.argmax())] = colour
