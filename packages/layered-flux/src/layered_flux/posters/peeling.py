"""The first pass, from the top down: each layer is matted in the picture that the layers above it have left."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, window
from layered_flux.designs.pictures import size_of
from layered_flux.posters import tidying
from layered_flux.posters.backings import find_backing, without_backing
from layered_flux.posters.bands import continue_band
from layered_flux.posters.compression import is_compressed
from layered_flux.posters.finding import box_iou
from layered_flux.posters.masks import box_mask, grown, shrunk
from layered_flux.posters.matting import Estimate, estimate
from layered_flux.posters.networks import Matting
from layered_flux.posters.primitives import fit_primitive, snap_to_edges
from layered_flux.posters.shadows import fit_shadow
from layered_flux.posters.veils import Veil, find_veil
from layered_flux.posters.views import crop_of, cut, moved, region_around

FAINT = 24  # Coverage, of 255, below which a pixel still counts as showing what is behind.
UNSURE = 0.45  # A coverage of less quality is a mere hint.
# The share of a layer that may differ from a rectangle or an ellipse that replaces it.
LENIENCY = {"shape": 0.003, "art": 0.002, "photo": 0.05}


@dataclass
class Peeled:
    """One layer after the first pass. The arrays cover `region`, a part of the page.

    Attributes:
        box: The layer's box, in the region's pixels.
        picture: uint8 [H, W, 3], without the shadows and the translucent panels above.
        visible, suspect: As they stood in `Peeler` when it came to this layer.
        coverage, shadow: uint8 [H, W].
        is_primitive: Whether the coverage is that of a fitted rectangle or ellipse.
    """

    region: Box
    box: Box
    kind: str
    quality: float
    picture: np.ndarray
    visible: np.ndarray
    suspect: np.ndarray
    coverage: np.ndarray
    compressed: bool
    is_primitive: bool = False
    shadow: np.ndarray | None = None
    veil: Veil | None = None

    def in_box(self, margin: int = 0) -> np.ndarray:
        """Return the mask of the box, grown by a margin."""
        return box_mask(self.coverage.shape, self.box, margin)


class Peeler:
    """A picture from which layers are taken one by one.

    Attributes:
        picture: uint8 [H, W, 3]. Shadows and translucent panels are taken out of it.
        hidden: Where a layer that was peeled off left nothing to see; bool [H, W].
        suspect: Where it may have left a trace, which is in and around its box.
    """

    def __init__(self, matting: Matting, picture: np.ndarray) -> None:
        self.matting, self.picture = matting, picture.copy()
        self.compressed = is_compressed(picture)
        self.hidden, self.suspect = np.zeros((2, *picture.shape[:2]), bool)

    def look(self, box: Box, sharp: bool = True) -> tuple[Box, Estimate]:
        """Ask the network about a box. Returns the region of the page that its maps cover, and its estimate."""
        page, around = (0, 0, *size_of(self.picture)), region_around(box)
        hidden = cut(self.hidden, around).view(np.uint8)
        crop = crop_of(cut(self.picture, around), hidden, moved(box, around), moved(page, around))
        found = estimate(self.matting, crop, sharp)
        region = max(around[0], 0), max(around[1], 0), min(around[2], page[2]), min(around[3], page[3])
        coverage, shadow = (cut(x, region, around[:2]) for x in (found.coverage, found.shadow))
        return region, found._replace(coverage=coverage, shadow=shadow)

    def peel(self, box: Box, kind: str, below: Sequence[Box]) -> Peeled:
        """Take off the layer in a box, given the boxes `below` it. Without a `kind`, the network's is used."""
        region, found = self.look(box)
        place = window(region)
        before = self.picture[place].copy(), ~self.hidden[place], self.suspect[place].copy()
        is_guessed = not kind
        kind, box = kind or found.kind, moved(box, region)
        if is_guessed and kind in ("art", "photo") and tidying.is_plain_shape(found.coverage, *before[:2]):
            kind = "shape"
        layer = Peeled(region, box, kind, found.quality, *before, found.coverage, self.compressed)
        others = np.array([moved(other, region) for other in below]).reshape(-1, 4)
        if kind == "art" and (box_iou(others, np.array(box)) > 0.3).any():
            backing = find_backing(layer.coverage, layer.picture, layer.visible, self.compressed)
            if backing and (box_iou(others, np.array(backing.box)) > 0.8).any():
                layer.coverage = without_backing(layer.coverage, backing)
        _tidy(layer, found.opacity > 0.9)
        if layer.quality >= UNSURE and kind == "shape":
            layer.veil = find_veil(layer.picture, layer.coverage, layer.visible, found.opacity)
        elif kind != "text":
            _reconsider_as_veil(layer)
            layer.kind = "shape" if is_guessed and layer.veil else kind
        if layer.veil is None:
            layer.shadow = _shadow(layer, found.shadow)
        self._take_off(layer)
        return layer

    def _take_off(self, layer: Peeled) -> None:
        """Mark what a layer hides, and divide its shadow or its tint out of the picture."""
        place, covered = window(layer.region), layer.coverage > FAINT
        picture, hidden = self.picture[place], grown(covered, 1)
        reach = grown(covered, 10)
        # A box that reaches past its layer may hold a shadow. But the middle of a hollow frame is none of its concern.
        beside = layer.kind in ("text", "art") or grown(covered, 10 + min(covered.shape) // 16)
        reach |= layer.in_box(6) & beside
        if layer.veil is not None:
            picture[covered] = layer.veil.lifted(layer.picture)[covered]
            if layer.veil.opacity < 0.9:  # Under a denser one, little but noise is left.
                hidden &= ~shrunk(layer.coverage > 230, 2)
        if layer.shadow is not None:
            picture[:] = cv2.divide(picture, cv2.cvtColor(255 - layer.shadow, cv2.COLOR_GRAY2RGB), scale=255)
            reach |= grown(layer.shadow > 0, 6)
        self.hidden[place] |= hidden
        self.suspect[place] |= reach


def _tidy(layer: Peeled, is_opaque: bool) -> None:
    """Correct a layer's coverage by what is known of its kind."""
    coverage, visible = layer.coverage, layer.visible
    coverage[~layer.in_box(2 + min(coverage.shape) // 25)] = 0
    if layer.kind == "text":
        tidying.fill_outlined_letters(coverage)
        return
    if layer.kind == "shape" and not tidying.shows_outline(coverage, layer.picture, visible):
        # The network has taken the box itself for a panel. The layer is whatever lies scattered in it.
        layer.coverage, layer.quality = tidying.islands(layer.picture, visible, layer.box), 0
        return
    if layer.quality < UNSURE:
        return
    if layer.kind == "shape" and is_opaque:
        tidying.follow_colour(coverage, layer.picture, visible, layer.box, layer.compressed)
    tidying.close_holes(coverage, None if layer.kind == "photo" else visible)
    if (drawn := fit_primitive(coverage, visible, layer.box, LENIENCY[layer.kind])) is not None:
        layer.coverage, layer.is_primitive = drawn, True
        if layer.kind == "photo":
            snapped = snap_to_edges(drawn, layer.picture, visible)
            if np.count_nonzero(shrunk((snapped > 127) != (drawn > 127), 1)) > 20:
                again = fit_primitive(snapped, visible, layer.box, LENIENCY["photo"])
                layer.coverage = drawn if again is None else again
    elif layer.kind == "shape":
        continue_band(coverage, visible, layer.box)


def _reconsider_as_veil(layer: Peeled) -> None:
    """A faint panel on a photograph looks like a photograph itself, but the picture goes on across its outline."""
    drawn = fit_primitive(layer.coverage, layer.visible, layer.box, LENIENCY["photo"])
    if drawn is not None and (veil := find_veil(layer.picture, drawn, layer.visible, None)):
        layer.coverage, layer.is_primitive, layer.veil = drawn, True, veil


def _shadow(layer: Peeled, seen: np.ndarray) -> np.ndarray | None:
    """Return the drop shadow that fits what the network has seen of one, if that is more than a trace."""
    beside = layer.visible & ~grown(layer.coverage > FAINT, 1)
    rim = beside & grown(layer.coverage > FAINT, 3)
    if not rim.any() or np.quantile(seen[rim], 0.85) < 8:
        return None
    shadow, explained = fit_shadow(layer.coverage, seen / np.float32(255), beside.astype(np.float32))
    return shadow if explained > 0.5 else None
