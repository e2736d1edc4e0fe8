"""Translucent panels. Under one, a pixel is opacity · colour + (1 − opacity) · what lies behind."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.masks import sample, shrunk

STEP = 2.5  # How far to either side of the outline a pair of pixels is taken.


class Veil(NamedTuple):
    opacity: float
    colour: np.ndarray  # [3], up to 255.

    def lifted(self, picture: np.ndarray) -> np.ndarray:
        """Return what uint8 [H, W, 3] would be without this veil."""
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


def find_veil(picture: np.ndarray, coverage: np.ndarray, visible: np.ndarray, guess: float | None) -> Veil | None:
    """Measure a panel's opacity and colour from how the picture goes on across its outline.

    Args:
        guess: The opacity that the matting network sees, or None if it sees no panel. Then the evidence must be strong.

    Returns:
        None if the panel is opaque, or might as well be, because nothing shows through it.
    """
    solid = coverage > 127
    core = shrunk(solid, 3) & visible
    within = picture[sample(core, 20_000)]
    if len(within) < max(300, min(20_000, 0.3 * np.count_nonzero(solid & visible))):
        return None
    inside, outside = _pairs(picture, solid, visible)
    if len(inside) < 40:
        return None
    # Detail that changes between the two pixels of a pair says nothing, so it is averaged out.
    inside, outside = (gaussian_filter1d(x, 3, axis=0) for x in (inside, outside))
    weight = np.ones((len(inside), 1))
    for _ in range(4):
        means = [np.average(x, 0, weight[:, 0]) for x in (inside, outside)]
        a, b = ((x - mean) * np.sqrt(weight / weight.mean()) for x, mean in zip((inside, outside), means, strict=True))
        # Both sides are equally noisy, so the slope is the ratio of their spreads and not that of a regression.
        through = float(np.sqrt(np.square(a).sum() / (np.square(b).sum() + 1e-9)))
        agreement = (a * b).sum() / (np.sqrt(np.square(a).sum() * np.square(b).sum()) + 1e-9)
        left = np.abs(inside - means[0] - through * (outside - means[1])).max(1, keepdims=True)
        weight = 1 / (1 + (left / (3 * np.median(left) + 1)) ** 2)
    # A gradient in front of another seems to go on too, so a smooth panel needs the network's word as well.
    gradient = fit_gradient(picture, core)
    is_smooth = gradient is not None and gradient.noise <= 1
    least_agreement = 0.85 if guess is None else 0.4 if guess < 0.95 else 0.6
    is_measured = b.std() > 2 and a.std() > 0.5 and agreement > least_agreement
    guess = 1 if guess is None else guess
    if is_smooth and guess > 0.8:
        return None
    if not is_measured:
        if guess > 0.7 or np.median(np.abs(within - np.median(within, 0))) < 2:
            return None
        through = 1 - guess
    if not 0.04 < through < 0.9:
        return None
    colour = (means[0] - through * means[1]) / (1 - through)
    veil = Veil(1 - through, colour.clip(0, 255))
    behind = (within - veil.opacity * veil.colour) / through
    is_possible = np.abs(colour - veil.colour).max() < 40 and np.mean(np.abs(behind - 127.5) > 160) < 0.05
    return veil if is_possible else None
