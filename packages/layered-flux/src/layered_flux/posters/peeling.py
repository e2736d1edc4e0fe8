"""The first pass, from the top down: each layer is matted, and then masked out for the layers below it."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, window
from layered_flux.designs.pictures import size_of
from layered_flux.posters import tidying
from layered_flux.posters.backing_discs import find_backing, without_backing
from layered_flux.posters.bands import continue_band
from layered_flux.posters.box_overlap import box_iou
from layered_flux.posters.image_ops import cut_out, local_range, relative_to
from layered_flux.posters.masks import box_mask, dilate, erode
from layered_flux.posters.matting import Estimate, estimate
from layered_flux.posters.network_inputs import crop_of, region_around
from layered_flux.posters.networks import Matting
from layered_flux.posters.primitives import fit_primitive, snap_to_edges
from layered_flux.posters.shadows import fit_shadow
from layered_flux.posters.translucency import Translucency, measure_translucency

FAINT = 24  # Up to this coverage, a pixel still counts as showing what is behind the layer.
UNSURE = 0.45  # A matte whose predicted IoU is below this is used only as a hint.
# The share of a layer that may differ from a rectangle or an ellipse that replaces it.
LENIENCY = {"shape": 0.003, "art": 0.002, "photo": 0.05}


@dataclass
class Peeled:
    """One layer after the first pass. The arrays cover `region`, a part of the page.

    Attributes:
        box: The layer's box, in the region's pixels.
        quality: The IoU that the matting network expects of the coverage.
        picture: uint8 [H, W, 3], without the shadows and the translucent panels above.
        visible: The mask of what no upper layer occludes.
        suspect: The mask of where an upper layer may have left a trace.
        is_primitive: Whether the coverage is that of a fitted rectangle or ellipse.
        shadow: The alpha of the layer's drop shadow, uint8 [H, W], if it has one.
        translucency: The layer's opacity and colour, if it is a translucent panel.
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
    translucency: Translucency | None = None

    def in_box(self, margin: int = 0) -> np.ndarray:
        """Return the mask of the box, enlarged by `margin` pixels."""
        return box_mask(self.coverage.shape, self.box, margin)


class Peeler:
    """A picture from which layers are removed one by one, from the top down.

    Attributes:
        picture: uint8 [H, W, 3]. The removed layers' shadows and translucent panels are divided out of it.
        hidden: The mask of what the removed layers occlude.
        suspect: The mask of where they may have left a trace, such as a missed part or JPEG ringing.
    """

    def __init__(self, matting: Matting, picture: np.ndarray) -> None:
        self.matting, self.picture = matting, picture.copy()
        self.compressed = is_compressed(picture)
        self.hidden, self.suspect = np.zeros((2, *picture.shape[:2]), bool)

    def within(self, region: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return a view of the picture in a region, and the mask of what is visible there."""
        return self.picture[window(region)], ~self.hidden[window(region)]

    def estimate_in(self, box: Box, sharp: bool = True) -> tuple[Box, Estimate]:
        """Run the matting network on a box, and return the region that its maps cover and its estimate."""
        page, around = (0, 0, *size_of(self.picture)), region_around(box)
        hidden = cut_out(self.hidden, around).view(np.uint8)
        crop = crop_of(cut_out(self.picture, around), hidden, relative_to(box, around), relative_to(page, around))
        found = estimate(self.matting, crop, sharp)
        region = max(around[0], 0), max(around[1], 0), min(around[2], page[2]), min(around[3], page[3])
        coverage, shadow = (cut_out(x, region, around[:2]) for x in (found.coverage, found.shadow))
        return region, found._replace(coverage=coverage, shadow=shadow)

    def peel(self, box: Box, kind: str, below: Sequence[Box]) -> Peeled:
        """Remove the layer in a box and return it, given the boxes `below` it. An empty `kind` is predicted."""
        region, found = self.estimate_in(box)
        box = relative_to(box, region)
        picture, visible = self.within(region)
        picture, suspect = picture.copy(), self.suspect[window(region)].copy()
        is_guessed = not kind
        kind = kind or found.kind
        if is_guessed and kind in ("art", "photo") and tidying.is_plain_shape(found.coverage, picture, visible):
            kind = "shape"
        layer = Peeled(region, box, kind, found.quality, picture, visible, suspect, found.coverage, self.compressed)

        # The network mattes clip art together with a disc behind it. If the disc has its own box, it is cut out.
        others = np.array([relative_to(other, region) for other in below]).reshape(-1, 4)
        if kind == "art" and (box_iou(others, box) > 0.3).any():
            backing = find_backing(layer.coverage, picture, visible, self.compressed)
            if backing and (box_iou(others, backing.box) > 0.8).any():
                layer.coverage = without_backing(layer.coverage, backing)

        _tidy(layer, is_opaque=found.opacity > 0.9)
        if layer.quality >= UNSURE and kind == "shape":
            layer.translucency = measure_translucency(picture, layer.coverage, visible, found.opacity)
        elif kind != "text":
            _reconsider_as_translucent(layer)
            if is_guessed and layer.translucency:
                layer.kind = "shape"
        if layer.translucency is None:
            layer.shadow = _shadow(layer, found.shadow)
        self._remove(layer)
        return layer

    def _remove(self, layer: Peeled) -> None:
        """Mark what a layer hides, and divide its shadow or its tint out of the picture."""
        place, covered = window(layer.region), layer.coverage > FAINT
        picture, hidden = self.picture[place], dilate(covered, 1)
        reach = dilate(covered, 10)
        # The rest of the box may hold a missed shadow, so it is suspect too, except for the middle of a hollow frame.
        beside = layer.kind in ("text", "art") or dilate(covered, 10 + min(covered.shape) // 16)
        reach |= layer.in_box(6) & beside
        if layer.translucency is not None:
            picture[covered] = layer.translucency.removed_from(layer.picture)[covered]
            if layer.translucency.opacity < 0.9:  # Under a more opaque panel, little but noise is left.
                hidden &= ~erode(layer.coverage > 230, 2)
        if layer.shadow is not None:
            picture[:] = cv2.divide(picture, cv2.cvtColor(255 - layer.shadow, cv2.COLOR_GRAY2RGB), scale=255)
            reach |= dilate(layer.shadow > 0, 6)
        self.hidden[place] |= hidden
        self.suspect[place] |= reach


def _tidy(layer: Peeled, is_opaque: bool) -> None:
    """Correct a layer's coverage in place, by what is known of its kind."""
    coverage, visible = layer.coverage, layer.visible
    coverage[~layer.in_box(2 + min(coverage.shape) // 25)] = 0
    if layer.kind == "text":
        tidying.fill_outlined_letters(coverage)
        return
    if layer.kind == "shape" and not tidying.shows_outline(coverage, layer.picture, visible):
        # The network has taken the box itself for a panel. The layer is whatever lies scattered in it.
        layer.coverage = tidying.enclosed_objects(layer.picture, visible, layer.box)
        layer.quality = 0
        return
    if layer.quality < UNSURE:
        return
    if layer.kind == "shape" and is_opaque:
        tidying.follow_colour(coverage, layer.picture, visible, layer.box, layer.compressed)
    tidying.close_holes(coverage, None if layer.kind == "photo" else visible)
    drawn = fit_primitive(coverage, visible, layer.box, LENIENCY[layer.kind])
    if drawn is not None:
        layer.coverage, layer.is_primitive = drawn, True
        if layer.kind == "photo":
            snapped = snap_to_edges(drawn, layer.picture, visible)
            if np.count_nonzero(erode((snapped > 127) != (drawn > 127), 1)) > 20:
                again = fit_primitive(snapped, visible, layer.box, LENIENCY["photo"])
                layer.coverage = drawn if again is None else again
    elif layer.kind == "shape":
        continue_band(coverage, visible, layer.box)


def _reconsider_as_translucent(layer: Peeled) -> None:
    """Turn a layer into a translucent panel if the picture continues across its outline.

    To the network, a faint panel on a photograph looks like a photograph itself.
    """
    drawn = fit_primitive(layer.coverage, layer.visible, layer.box, LENIENCY["photo"])
    if drawn is None:
        return
    layer.translucency = measure_translucency(layer.picture, drawn, layer.visible, guess=None)
    if layer.translucency:
        layer.coverage, layer.is_primitive = drawn, True


def _shadow(layer: Peeled, seen: np.ndarray) -> np.ndarray | None:
    """Return the drop shadow that fits the network's shadow map `seen`, or None if that is faint or fits none."""
    beside = layer.visible & ~dilate(layer.coverage > FAINT, 1)
    rim = beside & dilate(layer.coverage > FAINT, 3)
    if not rim.any() or np.quantile(seen[rim], 0.85) < 8:
        return None
    shadow, explained = fit_shadow(layer.coverage, seen / np.float32(255), beside.astype(np.float32))
    return shadow if explained > 0.5 else None


def is_compressed(picture: np.ndarray) -> bool:
    """Return whether a picture has JPEG ringing. Without it, many pixels beside a sharp edge are perfectly flat."""
    edges = local_range(picture, 3)
    is_sharp = edges > 60
    beside = edges[dilate(is_sharp, 2) & ~dilate(is_sharp, 1)]
    return bool(len(beside) and np.mean(beside <= 1) < 0.2)
