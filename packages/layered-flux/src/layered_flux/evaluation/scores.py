"""How near predicted layers are to the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from skimage.metrics import structural_similarity

from layered_flux.boxes import Box
from layered_flux.design import Design
from layered_flux.pictures import GREY
from trainkeel.vision import psnr

LAYER = ("Layer PSNR", "Layer SSIM", "Mask IoU", "Mask Precision", "Mask Recall", "Mask F1")
NAMES = (*LAYER, "Composite PSNR", "Composite SSIM")
THRESHOLD = 0.1  # Of alpha.
WINDOW = 7


@dataclass
class Scores:
    """Each score's value for every layer or design so far."""

    values: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in NAMES})

    def __add__(self, other: "Scores") -> "Scores":
        return Scores({name: self.values[name] + other.values[name] for name in NAMES})

    def __iadd__(self, other: "Scores") -> "Scores":
        for name in NAMES:
            self.values[name] += other.values[name]
        return self

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items() if values}


def score_design(truth: Design, result: Design, windows: Sequence[Box], merged: np.ndarray | None = None) -> Scores:
    """Score each layer inside its window, and `merged`, by default the result's stack. Both have one size."""
    scores = Scores()
    for true, predicted, box in zip(truth.layers, result.layers, windows, strict=True):
        a, b = true.within(box).pixels, predicted.within(box).pixels
        for name, value in zip(LAYER, (*_similarity(flattened(a), flattened(b)), *_overlap(a, b)), strict=True):
            scores.values[name].append(value)
    whole = _similarity(truth.image, flattened(result.merged if merged is None else merged))
    for name, value in zip(NAMES[len(LAYER) :], whole, strict=True):
        scores.values[name].append(value)
    return scores


def flattened(pixels: np.ndarray) -> np.ndarray:
    """RGBA on grey, truncated as for the published scores."""
    alpha = pixels[..., 3:] / 255
    return np.asarray(pixels[..., :3] * alpha + GREY * (1 - alpha)).astype(np.uint8)


def _similarity(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    ratio = psnr(a[None], b[None], 255)[0]
    # A crop that is smaller than SSIM's window is mirrored out to it.
    margins = [(0, max(WINDOW - side, 0)) for side in a.shape[:2]] + [(0, 0)]
    a, b = (np.pad(x, margins, "symmetric") for x in (a, b))
    return float(ratio), float(structural_similarity(a, b, channel_axis=2, data_range=255))


def _overlap(true: np.ndarray, predicted: np.ndarray) -> tuple[float, float, float, float]:
    """IoU, precision, recall and F1; all 1 if both masks are empty."""
    a, b = (x[..., 3] > 255 * THRESHOLD for x in (true, predicted))
    both, wanted, found = int((a & b).sum()), int(a.sum()), int(b.sum())
    if wanted == found == 0:
        return 1, 1, 1, 1
    return both / (wanted + found - both), both / max(found, 1), both / max(wanted, 1), 2 * both / (wanted + found)
