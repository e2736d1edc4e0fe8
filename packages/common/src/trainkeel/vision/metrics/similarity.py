"""Measure how close two batches of images are, image by image."""

import numpy as np
from numpy.typing import ArrayLike

from trainkeel.vision.formats.casts import real_array

MAX_PSNR = 100.0


def psnr(a: ArrayLike, b: ArrayLike, data_range: float = 2.0) -> np.ndarray:
    """Compute the peak signal-to-noise ratio of each image, 10·log10(range² / MSE).

    Args:
        a: An array or a tensor of images [B, C, H, W].
        b: The images to compare with, in the same shape.
        data_range: The distance from black to white. The default suits images in [-1, 1].

    Returns:
        Decibels, float64 [B]. They are capped at 100, so that their mean stays finite for equal images.

    Raises:
        ValueError: The batches do not have one shape with four axes.

    Example:
        >>> black = np.full((1, 3, 8, 8), -1.0)
        >>> psnr(black, black + 0.2).round(3).tolist()
        [20.0]
    """
    x, y = _pair(a, b)
    error = np.square((x - y) / data_range).mean(axis=(1, 2, 3))
    return np.asarray(-10 * np.log10(np.maximum(error, 10 ** (-MAX_PSNR / 10))))


def ssim(a: ArrayLike, b: ArrayLike, data_range: float = 2.0) -> np.ndarray:
    """Compute the structural similarity of each image (Wang et al., 2004), averaged over channels and windows.

    The window is an 11×11 Gaussian with σ = 1.5, cut down to the image where that is smaller. The luminance term
    depends on where zero lies, and values are used as given. Published figures have black at zero: to compare with
    them, pass images in [-1, 1] as `ssim(a + 1, b + 1)`. torchmetrics also counts windows that reach past the border,
    where it mirrors the image, so it gives other figures for small images.

    Args:
        a: An array or a tensor of images [B, C, H, W].
        b: The images to compare with, in the same shape.
        data_range: The distance from black to white. The default suits images in [-1, 1].

    Returns:
        The similarity, float64 [B], which is 1 for equal images.

    Raises:
        ValueError: The batches do not have one shape with four axes.
    """
    x, y = _pair(a, b)
    rows, columns = _windows(x.shape[2]), _windows(x.shape[3])

    def local_mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(rows @ values @ columns.T)

    mean_x, mean_y = local_mean(x), local_mean(y)
    product = mean_x * mean_y
    squares = mean_x**2 + mean_y**2
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    luminance = (2 * product + c1) / (squares + c1)
    structure = (2 * (local_mean(x * y) - product) + c2) / (local_mean(x * x + y * y) - squares + c2)
    return np.asarray((luminance * structure).mean(axis=(1, 2, 3)))


def _windows(length: int) -> np.ndarray:
    """Return one row of Gaussian weights for each position where the window fits, [positions, length]."""
    width = min(11, length)
    offsets = np.arange(length) - np.arange(length - width + 1)[:, None] - (width - 1) / 2
    weights = np.exp(-0.5 * (offsets / 1.5) ** 2) * (np.abs(offsets) < width / 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _pair(a: ArrayLike, b: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = real_array(a, "a"), real_array(b, "b")
    if x.ndim != 4 or x.shape != y.shape:
        raise ValueError(f"expected two batches of one shape [B, C, H, W], got {x.shape} and {y.shape}")
    return x, y
