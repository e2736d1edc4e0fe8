"""How close two batches of images are. Shapes are [B, C, H, W]; results are float64 [B]."""

import numpy as np
from numpy.typing import ArrayLike

from trainkeel.vision.formats.casts import real_array

MAX_PSNR = 100.0


def psnr(a: ArrayLike, b: ArrayLike, data_range: float = 2.0) -> np.ndarray:
    """Peak signal-to-noise ratio per image, 10·log10(range² / MSE), capped at 100 dB so that means stay finite."""
    x, y = _pair(a, b)
    error = np.square((x - y) / data_range).mean(axis=(1, 2, 3))
    return np.asarray(-10 * np.log10(np.maximum(error, 10 ** (-MAX_PSNR / 10))))


def ssim(a: ArrayLike, b: ArrayLike, data_range: float = 2.0) -> np.ndarray:
    """Structural similarity per image (Wang et al., 2004), a mean over channels and whole windows.

    The window is an 11×11 Gaussian with σ = 1.5, cut down to the image where that is smaller. The luminance term
    depends on where zero lies, and values are used as given. Published figures have black at zero: to compare with
    them, pass images in [-1, 1] as `ssim(a + 1, b + 1)`. torchmetrics also counts windows that reach past the border,
    where it mirrors the image, so it gives other figures for small images.
    """
    x, y = _pair(a, b)
    rows, columns = _windows(x.shape[2]), _windows(x.shape[3])

    def local_mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(rows @ values @ columns.T)

    mean_x, mean_y = local_mean(x), local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    luminance = (2 * product + c1) / (squares + c1)
    structure = (2 * (local_mean(x * y) - product) + c2) / (local_mean(x * x + y * y) - squares + c2)
    return np.asarray((luminance * structure).mean(axis=(1, 2, 3)))


def _windows(length: int) -> np.ndarray:
    """One row of Gaussian weights for each place where the window fits, [places, length]."""
    width = min(11, length)
    offsets = np.arange(length) - np.arange(length - width + 1)[:, None] - (width - 1) / 2
    weights = np.exp(-0.5 * (offsets / 1.5) ** 2) * (np.abs(offsets) < width / 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _pair(a: ArrayLike, b: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = real_array(a, "a"), real_array(b, "b")
    if x.ndim != 4 or x.shape != y.shape:
        raise ValueError(f"expected two batches of one shape [B, C, H, W], got {x.shape} and {y.shape}")
    return x, y
