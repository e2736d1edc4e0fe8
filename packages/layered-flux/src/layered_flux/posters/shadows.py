"""Fitting a drop shadow, which is modelled as the layer's own coverage in black: shifted, blurred and faded."""

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.posters.image_ops import resize

FIT_PIXELS = 160**2  # A larger layer is scaled down to this many pixels for the fit.


def _cast(coverage: np.ndarray, dx: float, dy: float, blur: float) -> np.ndarray:
    """Return the coverage, shifted and blurred. The lengths are in pixels."""
    shifted = cv2.warpAffine(coverage, np.array([[1, 0, dx], [0, 1, dy]], float), coverage.shape[::-1])
    return cv2.GaussianBlur(shifted, (0, 0), abs(blur) + 0.3)


def fit_shadow(coverage: np.ndarray, darkening: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the drop shadow that best explains how much darker it is around a layer.

    Args:
        coverage: The layer's matte, uint8 [H, W].
        darkening: The share of the light that is missing, float32 [H, W].
        weight: How far each pixel of `darkening` can be trusted, float32 [H, W].

    Returns:
        The shadow's alpha, uint8 [H, W], and the share of the darkening's energy that it explains.
    """
    scale = min(1.0, (FIT_PIXELS / coverage.size) ** 0.5)
    size = max(1, round(coverage.shape[1] * scale)), max(1, round(coverage.shape[0] * scale))
    body = resize(coverage, size) / np.float32(255)
    trust = resize(weight, size)
    target = resize(darkening * weight, size) / np.maximum(trust, 1e-6)
    near = (trust > 0.05 * trust.max()) & (_cast(body, 0, 0, 5) > 0.01)
    target, trust = target[near], np.sqrt(trust[near])
    if len(target) < 20:
        return np.zeros_like(coverage), 0.0

    def solved(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the best opacity for a shift and a blur, and the weighted residuals."""
        cast = _cast(body, *parameters)[near] * trust
        opacity = float(np.clip(cast @ (target * trust) / (cast @ cast + 1e-9), 0, 0.9))
        return opacity, opacity * cast - target * trust

    starts = [np.array([dx * s, s, s]) for s in (1.0, 2.0, 4.0) for dx in (-1, 0, 1)]
    start = min(starts, key=lambda x: np.square(solved(x)[1]).sum())
    # OpenCV shifts in steps of 1/32 pixel, so finite differences need larger steps. SciPy's step is relative to the
    # parameter, and an offset of 100 makes it about 0.2 pixels.
    fit = least_squares(lambda x: solved(x - 100)[1], start + 100, diff_step=2e-3, bounds=(85, 115), max_nfev=10)
    parameters = fit.x - 100
    opacity, residuals = solved(parameters)
    explained = 1 - np.square(residuals).sum() / (np.square(target * trust).sum() + 1e-9)
    dx, dy, blur = parameters / scale
    if blur > 6:  # Such a soft shadow loses nothing by being enlarged.
        shadow = resize(_cast(body, *parameters), coverage.shape[::-1])
    else:
        shadow = _cast(coverage / np.float32(255), dx, dy, blur)
    return cv2.convertScaleAbs(shadow, alpha=255 * opacity), float(explained)
