"""The scores that the original project publishes: PSNR, SSIM and mask overlap of the layers and the composite."""

import math
from collections.abc import Sequence
from statistics import fmean

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, Size, overlap, snap
from layered_flux.designs.design import Design
from layered_flux.designs.pictures import GREY
from trainkeel.vision.metrics import MAX_PSNR

LAYER = ("Layer PSNR", "Layer SSIM", "Mask IoU", "Mask Precision", "Mask Recall", "Mask F1")
NAMES = (*LAYER, "Composite PSNR", "Composite SSIM")
THRESHOLD = 0.1  # A pixel is in a layer's mask if its alpha is above this.
WINDOW = 7  # The side of SSIM's window.
BAND = 64  # The number of rows that SSIM is computed on at a time.
_ALPHAS = np.arange(256)[:, None] / 255
_ON_GREY = (np.arange(256) * _ALPHAS + GREY * (1 - _ALPHAS)).astype(np.uint8)  # A lookup table, [alpha, value].
GRIDS = (4, 8, 16)  # The sides of the tokens of the pixel models and of FLUX.
# A score's name and its value, for every layer or design so far.
Scores = list[tuple[str, float]]


def mean_scores(scores: Scores) -> dict[str, float]:
    """Return the mean of each score that has any values."""
    by_name = {name: [value for key, value in scores if key == name] for name in NAMES}
    return {name: fmean(values) for name, values in by_name.items() if values}


def windows_of(boxes: Sequence[Box], size: Size, slots: Sequence[Box] | None) -> list[Box]:
    """Return the windows in which the layers are scored. They always follow from the true `boxes`.

    The published scores crop to the boxes snapped to the model's grid. So if a result's `slots` are exactly the true
    boxes on one of the known grids, those are the windows. Otherwise the true boxes are.
    """
    for grid in GRIDS:
        canvas = size[0] + -size[0] % grid, size[1] + -size[1] % grid
        snapped = [overlap(snap(box, canvas, grid), (0, 0, *size)) or box for box in boxes]
        if slots is not None and snapped == list(slots):
            return snapped
    return list(boxes)


def score_design(truth: Design, result: Design, windows: Sequence[Box], merged: np.ndarray | None = None) -> Scores:
    """Score each layer inside its window, and the composite `merged`, which by default is the result's own."""
    scores: Scores = []
    for true, predicted, box in zip(truth.layers, result.layers, windows, strict=True):
        a, b = true.within(box).pixels, predicted.within(box).pixels
        scores += zip(LAYER, (*_similarity(flattened(a), flattened(b)), *_overlap(a, b)), strict=True)
    whole = _similarity(truth.image, flattened(result.merged if merged is None else merged))
    scores += zip(NAMES[len(LAYER) :], whole, strict=True)
    return scores


def flattened(pixels: np.ndarray) -> np.ndarray:
    """Composite RGBA on grey, truncating rather than rounding as the published scores do."""
    if pixels[..., 3].min() == 255:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB))
    rows = pixels[..., 3].astype(np.uint16) << 8
    return np.dstack([_ON_GREY.take(rows | pixels[..., channel]) for channel in range(3)])


def _similarity(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Return PSNR and SSIM of two uint8 pictures [H, W, 3]."""
    error = cv2.norm(a, b, cv2.NORM_L2SQR) / a.size / 255**2
    if error == 0:
        return MAX_PSNR, 1.0
    # A crop that is smaller than SSIM's window is mirrored out to it.
    margins = [(0, max(WINDOW - side, 0)) for side in a.shape[:2]] + [(0, 0)]
    a, b = (np.pad(x, margins, "symmetric") for x in (a, b))
    # Bands of rows fit the processor's cache. They overlap so that each window lies wholly in one of them.
    starts = range(0, len(a) - WINDOW + 1, BAND)
    total = sum(_ssim_sum(*(x[start : start + BAND + WINDOW - 1] for x in (a, b))) for start in starts)
    return min(MAX_PSNR, -10 * math.log10(error)), total / a[WINDOW - 1 :, WINDOW - 1 :].size


def _ssim_sum(a: np.ndarray, b: np.ndarray) -> float:
    """Return the sum of SSIM over all whole windows, as scikit-image computes it but several times faster."""
    count, edge = WINDOW**2, WINDOW // 2
    if np.array_equal(a, b):
        return float(a[2 * edge :, 2 * edge :].size)

    def local_mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(cv2.blur(values, (WINDOW, WINDOW))[edge:-edge, edge:-edge])

    # Both terms use the difference of the pictures, which is small and so stays accurate in float32.
    x, y = a - np.float32(GREY), b - np.float32(GREY)
    mean_x, mean_y, difference = local_mean(x), local_mean(y), x - y
    bias = np.square(mean_x - mean_y)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2 * (count - 1) / count  # SSIM uses sample variances.
    luminance = 1 - bias / (np.square(mean_x + GREY) + np.square(mean_y + GREY) + c1)
    variances = local_mean(x * x + y * y) - np.square(mean_x) - np.square(mean_y)
    structure = 1 - (local_mean(difference * difference) - bias) / (variances + c2)
    return float((luminance * structure).sum(dtype=np.float64))


def _overlap(true: np.ndarray, predicted: np.ndarray) -> tuple[float, float, float, float]:
    """Return the IoU, precision, recall and F1 of two layers' masks. All are 1 if both masks are empty."""
    a, b = (x[..., 3] > 255 * THRESHOLD for x in (true, predicted))
    both, wanted, found = int((a & b).sum()), int(a.sum()), int(b.sum())
    if wanted == found == 0:
        return 1, 1, 1, 1
    return both / (wanted + found - both), both / max(found, 1), both / max(wanted, 1), 2 * both / (wanted + found)
