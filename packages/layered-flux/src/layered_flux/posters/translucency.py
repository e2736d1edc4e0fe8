"""Measuring translucent panels. Under one, a pixel is opacity · colour + (1 − opacity) · what lies behind."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.masks import erode, sample_pixels

STEP = 2.5  # Pairs of pixels are compared at this distance on either side of the outline.


class Translucency(NamedTuple):
    """The opacity and the flat colour of a translucent panel."""

    opacity: float
    colour: np.ndarray  # [3], up to 255.

    def removed_from(self, picture: np.ndarray) -> np.ndarray:
        """Return a picture as it would be without the panel over it."""
        matrix = np.column_stack([np.eye(3), -self.opacity * self.colour]) / (1 - self.opacity)
        return cv2.transform(picture, matrix)


def _pairs(picture: np.ndarray, solid: np.ndarray, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the colours [N, 3] just inside and just outside the outline, in their order along it."""
    outlines = cv2.findContours(solid.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    points = max(outlines, key=len)[:, 0].astype(float)
    tangents = np.roll(points, -3, 0) - np.roll(points, 3, 0)
    outward = tangents[:, ::-1] * [-1, 1] / (np.hypot(*tangents.T)[:, None] + 1e-9)
    inner, outer = (np.rint(points + (0.5 + side * STEP) * outward).astype(int) for side in (-1, 1))
    on_page = ((np.minimum(inner, outer) >= 0) & (np.maximum(inner, outer) < solid.shape[::-1])).all(1)
    inside, outside = (tuple(x[on_page].T[::-1]) for x in (inner, outer))
    usable = visible[inside] & visible[outside] & solid[inside] & ~solid[outside]
    return picture[inside][usable].astype(float), picture[outside][usable].astype(float)


def measure_translucency(
    picture: np.ndarray, coverage: np.ndarray, visible: np.ndarray, guess: float | None
) -> Translucency | None:
    """Measure a panel's opacity and colour from how the picture continues across its outline.

    Args:
        picture: The region around the panel.
        coverage: The panel's matte.
        visible: The mask of what no upper layer occludes.
        guess: The opacity that the matting network sees, or None if it sees no panel. Then the evidence must be strong.

    Returns:
        The measurement, or None if nothing shows through the panel.
    """
    solid = coverage > 127
    core = erode(solid, 3) & visible
    within = picture[sample_pixels(core, 20_000)]
    if len(within) < max(300, min(20_000, 0.3 * np.count_nonzero(solid & visible))):
        return None
    inside, outside = _pairs(picture, solid, visible)
    if len(inside) < 40:
        return None
    # Detail that changes between the two pixels of a pair says nothing, so it is averaged out.
    inside, outside = (gaussian_filter1d(x, 3, axis=0) for x in (inside, outside))
    weight = np.ones((len(inside), 1))
    for _ in range(4):  # Fit inside = transmittance · outside + constant, with less weight on outliers in each round.
        means = [np.average(x, 0, weight[:, 0]) for x in (inside, outside)]
        a, b = ((x - mean) * np.sqrt(weight / weight.mean()) for x, mean in zip((inside, outside), means, strict=True))
        # Both sides are equally noisy, so the slope is the ratio of their spreads and not that of a regression.
        transmittance = float(np.sqrt(np.square(a).sum() / (np.square(b).sum() + 1e-9)))
        correlation = (a * b).sum() / (np.sqrt(np.square(a).sum() * np.square(b).sum()) + 1e-9)
        residuals = np.abs(inside - means[0] - transmittance * (outside - means[1])).max(1, keepdims=True)
        weight = 1 / (1 + (residuals / (3 * np.median(residuals) + 1)) ** 2)
    # A gradient in front of another seems to continue too, so for a smooth panel the network must agree.
    gradient = fit_gradient(picture, core)
    is_smooth = gradient is not None and gradient.noise <= 1
    if guess is None:
        guess, min_correlation = 1, 0.85
    else:
        min_correlation = 0.4 if guess < 0.95 else 0.6
    is_measured = b.std() > 2 and a.std() > 0.5 and correlation > min_correlation
    if is_smooth and guess > 0.8:
        return None
    if not is_measured:  # Use the network's opacity, but only if it is low and some detail shows through the panel.
        if guess > 0.7 or np.median(np.abs(within - np.median(within, 0))) < 2:
            return None
        transmittance = 1 - guess
    if not 0.04 < transmittance < 0.9:
        return None
    colour = (means[0] - transmittance * means[1]) / (1 - transmittance)
    translucency = Translucency(1 - transmittance, colour.clip(0, 255))
    # Both the panel's colour and the colours behind it must lie roughly within 0 to 255.
    behind = (within - translucency.opacity * translucency.colour) / transmittance
    is_possible = np.abs(colour - translucency.colour).max() < 40 and np.mean(np.abs(behind - 127.5) > 160) < 0.05
    return translucency if is_possible else None
