"""The first pass, from the top down: each layer is matted in the picture that the layers above it have left."""

from dataclasses import dataclass

import cv2
import numpy as np

from layered_flux.boxes import Box, window
from layered_flux.pictures import size_of
from layered_flux.posters.compression import is_compressed
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.masks import connected_to, grown, shrunk
from layered_flux.posters.matting import Estimate, estimate
from layered_flux.posters.networks import Matting
from layered_flux.posters.primitives import fit_primitive
from layered_flux.posters.shadows import fit_shadow
from layered_flux.posters.veils import Veil, find_veil
from layered_flux.posters.views import crop_of, cut, largest_channel, moved, region_around

FAINT = 24  # Coverage, of 255, below which a pixel still counts as showing what is behind.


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
        """The mask of the box, grown by a margin."""
        mask, (x0, y0, x1, y1) = np.zeros(self.coverage.shape, bool), self.box
        mask[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin] = True
        return mask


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

    def peel(self, box: Box, kind: str = "") -> Peeled:
        """Take off the layer in a box. Without a `kind`, the network's is used."""
        region, found = self.look(box)
        place = window(region)
        before = self.picture[place].copy(), ~self.hidden[place], self.suspect[place].copy()
        kind, box = kind or found.kind, moved(box, region)
        layer = Peeled(region, box, kind, found.quality, *before, found.coverage, self.compressed)
        layer.coverage[~layer.in_box(2 + min(layer.coverage.shape) // 25)] = 0
        if kind == "photo":  # A photograph has no holes.
            outside = connected_to(layer.coverage < 128, ~layer.in_box(-2), 4)
            layer.coverage[~grown(outside, 2)] = 255
        if kind == "shape" and found.opacity > 0.9:
            _follow_colour(layer)
        if kind in ("shape", "photo") and (drawn := fit_primitive(layer.coverage, layer.visible, box)) is not None:
            layer.coverage, layer.is_primitive = drawn, True
        if layer.kind == "shape" and found.opacity < 0.985:
            layer.veil = find_veil(layer.picture, layer.coverage, layer.visible, found.opacity)
        if layer.veil is None:
            layer.shadow = _shadow(layer, found.shadow)
        self._take_off(layer)
        return layer

    def _take_off(self, layer: Peeled) -> None:
        place, covered = window(layer.region), layer.coverage > FAINT
        picture, hidden = self.picture[place], grown(covered, 1)
        reach = grown(covered, 10)
        if layer.kind in ("text", "art"):
            reach |= layer.in_box(6)
        if layer.veil is not None:
            picture[covered] = layer.veil.lifted(layer.picture)[covered]
            if layer.veil.opacity < 0.9:  # Under a denser one, little but noise is left.
                hidden &= ~shrunk(layer.coverage > 230, 2)
        if layer.shadow is not None:
            picture[:] = cv2.divide(picture, cv2.cvtColor(255 - layer.shadow, cv2.COLOR_GRAY2RGB), scale=255)
            reach |= grown(layer.shadow > 0, 6)
        self.hidden[place] |= hidden
        self.suspect[place] |= reach


def _follow_colour(layer: Peeled) -> None:
    """Correct the coverage of a shape that has one colour or gradient: it reaches as far as that does."""
    solid, visible = layer.coverage > 127, layer.visible
    core = shrunk(solid, 2) & visible
    if np.count_nonzero(core) < 200 or (gradient := fit_gradient(layer.picture, core)) is None:
        return
    difference = largest_channel(cv2.absdiff(layer.picture, gradient.draw(*solid.shape)))
    matches = visible & (difference <= 2 + 2 * gradient.noise + 6 * layer.compressed)
    if np.mean(matches[core]) < 0.85:
        return
    # A border in another colour goes all the way round, and must stay.
    rim = solid & ~shrunk(solid, 4) & shrunk(solid, 1) & visible
    if rim.any() and np.mean(matches[rim]) > 0.6:
        foreign = visible & ~grown(matches, 2 + layer.compressed) & (difference > 20)
        layer.coverage[connected_to(foreign, foreign & ~solid)] = 0
    beyond = visible & ~layer.in_box(3)
    if not beyond.any() or np.mean(matches[beyond]) < 0.01:
        layer.coverage[shrunk(connected_to(matches, matches & core), 1) & layer.in_box(3)] = 255


def _shadow(layer: Peeled, seen: np.ndarray) -> np.ndarray | None:
    """The drop shadow that fits what the network has seen of one, if that is more than a trace."""
    beside = layer.visible & ~grown(layer.coverage > FAINT, 1)
    rim = beside & grown(layer.coverage > FAINT, 3)
    if not rim.any() or np.quantile(seen[rim], 0.85) < 8:
        return None
    shadow, explained = fit_shadow(layer.coverage, seen / np.float32(255), beside.astype(np.float32))
    return shadow if explained > 0.5 else None
