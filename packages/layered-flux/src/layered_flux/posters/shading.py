"""Measuring a layer's shadow, where what lies behind the layer is known exactly."""

import cv2
import numpy as np

from layered_flux.posters.filling.complete import EXACT
from layered_flux.posters.masks import connected_to, grown, shrunk
from layered_flux.posters.peeling import FAINT, Peeled
from layered_flux.posters.shadows import fit_shadow
from layered_flux.posters.views import largest_channel


class Shading:
    """How much darker the picture is than what lies behind a layer.

    Attributes:
        darkening: The share of the light that is missing, uint8 [H, W].
        is_shade: The pixels that are the background, smoothly darkened, all the way from outside the layer.
    """

    def __init__(self, peeled: Peeled, back: np.ndarray, error: np.ndarray) -> None:
        self.peeled, self.exact = peeled, peeled.visible & (error <= EXACT)
        seen, self.light = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (peeled.picture, back))
        self.lost = cv2.subtract(self.light, seen)
        self.darkening = cv2.divide(self.lost, self.light, scale=255)
        tolerance = 14 if peeled.compressed else 4
        off_hue = largest_channel(cv2.absdiff(peeled.picture, scaled(back, 255 - self.darkening)))
        # A grey object on white has the hue of a shadow too, but it begins with a step.
        steps = cv2.morphologyEx(self.darkening, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
        is_smooth = cv2.multiply(steps, self.light, scale=1 / 255) <= cv2.add(self.light // 12, (tolerance,))
        could_be = self.exact & (off_hue <= tolerance) & is_smooth & (self.darkening < 200)
        unsure = could_be & (peeled.coverage < 245)
        self.is_shade = connected_to(unsure, unsure & (peeled.coverage < FAINT) & (self.lost <= tolerance), 4)
        if peeled.kind == "art" and not peeled.compressed:
            # The network also closes gaps, such as a handle's. A background of a telling hue shows through them.
            is_telling = largest_channel(back) - (255 - largest_channel(255 - back)) >= 10
            darkest = 0 if peeled.shadow is None else int(peeled.shadow.max()) + 20
            gaps = could_be & is_telling & (off_hue <= 1) & (self.darkening <= darkest + 2)
            self.is_shade |= connected_to(gaps, shrunk(gaps, 2), 4)

    def shadow(self, coverage: np.ndarray) -> np.ndarray | None:
        """Return the alpha of the shadow of a layer with this coverage, uint8 [H, W], or None if it has none."""
        peeled, covered = self.peeled, coverage > FAINT
        beside = peeled.visible & ~grown(covered, 1)
        rim = beside & grown(covered, 4)
        if not rim.any() or np.mean(self.exact[rim]) < 0.6 or np.median(self.light[rim]) < 20:
            return peeled.shadow
        if np.quantile(self.lost[rim], 0.85) < (7 if peeled.compressed else 2.5):
            return None
        weight = np.square(self.light / np.float32(255)) * (beside & self.exact)
        shadow, explained = fit_shadow(coverage, self.darkening / np.float32(255), weight)
        if explained > (0.7 if peeled.compressed else 0.9):
            return shadow
        if peeled.compressed or peeled.kind != "art":
            return shadow if explained > 0.7 else peeled.shadow
        # Clip art often has a shadow drawn in, such as one on the floor. It is taken as it is.
        drawn = self.darkening * (self.is_shade & peeled.in_box(2) & (self.lost > 1))
        return np.where(beside, drawn, cv2.dilate(drawn, np.ones((5, 5), np.uint8)))


def scaled(colours: np.ndarray, share: np.ndarray) -> np.ndarray:
    """uint8 [H, W, 3] times uint8 [H, W], in which 255 is 1."""
    return cv2.multiply(colours, cv2.cvtColor(share, cv2.COLOR_GRAY2RGB), scale=1 / 255)
