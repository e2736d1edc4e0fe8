"""Drop shadows: a layer's own coverage, moved, blurred and faded, in black."""

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.posters.views import resize

FIT_PIXELS = 160**2


def _cast(coverage: np.ndarray, dx: float, dy: float, blur: float) -> np.ndarray:
    moved = cv2.warpAffine(coverage, np.array([[1, 0, dx], [0, 1, dy]], float), coverage.shape[::-1])
    return cv2.GaussianBlur(moved, (0, 0), abs(blur) + 0.3)


def fit_shadow(coverage: np.ndarray, darkening: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the drop shadow that best explains how much darker it is around a layer.

    Args:
        coverage: The layer's, uint8 [H, W].
        darkening: The share of the light that is missing, float32 [H, W].
        weight: How far each pixel of `darkening` can be trusted, float32 [H, W].

    Returns:
        The shadow's alpha, uint8 [H, W], and the share of the darkening's energy that it explains.
    """
    scale = min(1.0, (FIT_PIXELS / coverage.size) ** 0.5)
    size = max(1, round(coverage.shape[1] * scale)), max(1, round(coverage.shape[0] * scale))
    body, trust = resize(coverage, size) / np.float32(255), resize(weight, size)
    target = resize(darkening * weight, size) / np.maximum(trust, 1e-6)
    near = (trust > 0.05 * trust.max()) & (_cast(body, 0, 0, 5) > 0.01)
    target, trust = target[near], np.sqrt(trust[near])
    if len(target) < 20:
        return np.zeros_like(coverage), 0.0

    def solved(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        cast = _cast(body, *parameters)[near] * trust
        opacity = float(np.clip(cast @ (target * trust) / (cast @ cast + 1e-9), 0, 0.9))
        return opacity, opacity * cast - target * trust

    starts = [np.array([dx * s, s, s]) for s in (1.0, 2.0, 4.0) for dx in (-1, 0, 1)]
    start = min(starts, key=lambda x: np.square(solved(x)[1]).sum())
    # OpenCV moves a picture in steps of 1/32 pixel, so the derivatives need larger ones. Hence the offset.
    fit = least_squares(lambda x: solved(x - 100)[1], start + 100, diff_step=2e-3, bounds=(85, 115), max_nfev=10)
    opacity, left = solved(parameters := fit.x - 100)
    explained = 1 - np.square(left).sum() / (np.square(target * trust).sum() + 1e-9)
    dx, dy, blur = parameters / scale
    if blur > 6:  # It has no detail that a larger picture could show.
        shadow = resize(_cast(body, *parameters), coverage.shape[::-1])
    else:
        shadow = _cast(coverage / np.float32(255), dx, dy, blur)
    return cv2.convertScaleAbs(shadow, alpha=255 * opacity), float(explained)
