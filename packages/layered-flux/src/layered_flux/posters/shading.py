"""Measuring a layer's shadow, where what lies behind the layer is known exactly."""

import cv2
import numpy as np

from layered_flux.posters.filling.complete import EXACT
from layered_flux.posters.image_ops import colour_distance, largest_channel
from layered_flux.posters.masks import connected_to, dilate, erode
from layered_flux.posters.peeling import FAINT, Peeled
from layered_flux.posters.shadows import fit_shadow


class Shading:
    """How much darker the picture is than what lies behind a layer.

    Attributes:
        darkening: The share of the light that is missing, uint8 [H, W].
        is_shade: The mask of the smoothly darkened background that is connected to the outside of the layer.
        exact: The mask of the visible pixels whose background is known exactly.
        light: The background's brightness, uint8 [H, W].
        lost: By how many levels the picture is darker than that, uint8 [H, W].
    """

    def __init__(self, peeled: Peeled, back: np.ndarray, error: np.ndarray) -> None:
        self.peeled = peeled
        self.exact = peeled.visible & (error <= EXACT)
        self.light = cv2.cvtColor(back, cv2.COLOR_RGB2GRAY)
        self.lost = cv2.subtract(self.light, cv2.cvtColor(peeled.picture, cv2.COLOR_RGB2GRAY))
        self.darkening = cv2.divide(self.lost, self.light, scale=255)
        tolerance = 14 if peeled.compressed else 4
        off_hue = colour_distance(peeled.picture, scaled(back, 255 - self.darkening))
        # A grey object on white has the hue of a shadow too, but it begins with a sharp edge.
        slope = cv2.morphologyEx(self.darkening, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
        is_smooth = cv2.multiply(slope, self.light, scale=1 / 255) <= cv2.add(self.light // 12, (tolerance,))
        may_be_shade = self.exact & (off_hue <= tolerance) & is_smooth & (self.darkening < 200)
        unsure = may_be_shade & (peeled.coverage < 245)
        self.is_shade = connected_to(unsure, unsure & (peeled.coverage < FAINT) & (self.lost <= tolerance), 4)
        if peeled.kind == "art" and not peeled.compressed:
            # The network also closes gaps, such as a handle's. A coloured background is recognised through them.
            is_coloured = largest_channel(back) - (255 - largest_channel(255 - back)) >= 10
            darkest = 0 if peeled.shadow is None else int(peeled.shadow.max()) + 20
            gaps = may_be_shade & is_coloured & (off_hue <= 1) & (self.darkening <= darkest + 2)
            self.is_shade |= connected_to(gaps, erode(gaps, 2), 4)

    def shadow(self, coverage: np.ndarray) -> np.ndarray | None:
        """Return the alpha of the shadow of a layer with this coverage, uint8 [H, W], or None if it has none."""
        peeled, covered = self.peeled, coverage > FAINT
        beside = peeled.visible & ~dilate(covered, 1)
        rim = beside & dilate(covered, 4)
        if not rim.any() or np.mean(self.exact[rim]) < 0.6 or np.median(self.light[rim]) < 20:
            return peeled.shadow  # The background is too uncertain or too dark to measure on, so the network decides.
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
    """Return colours uint8 [H, W, 3] multiplied by shares uint8 [H, W], in which 255 means 1."""
    return cv2.multiply(colours, cv2.cvtColor(share, cv2.COLOR_GRAY2RGB), scale=1 / 255)
