"""Scores of whole layers: their soft outlines, their hidden parts, the background behind them and their order.

Only the pixels of a result count. Neither its boxes nor its own composite enters any score.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy.optimize import linear_sum_assignment

from layered_flux.designs.boxes import Box, overlap, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import GREY
from trainkeel.errors import UserError

MAX_PSNR = 50.0  # The cap applies before any mean, so that a few exact layers cannot dominate it.
FOUND_IOU = 0.5
GOOD_IOU, GOOD_PSNR, GOOD_BACKGROUND_PSNR = 0.9, 25.0, 30.0
MIN_HIDDEN_PIXELS, MIN_OVERLAP_PIXELS = 100, 50


@dataclass(frozen=True)
class LayerScore:
    """The scores of one true layer.

    Attributes:
        partner: The index of the predicted layer that it was scored against, or None for a transparent layer.
        hidden_psnr: The PSNR of the part under other layers, or None if that part is too small.
        found: Whether the best assignment gives it a layer with a soft IoU of at least 0.5.
    """

    kind: str
    partner: int | None
    alpha_iou: float
    layer_psnr: float
    hidden_psnr: float | None
    found: bool

    @property
    def good(self) -> bool:
        return self.alpha_iou >= GOOD_IOU and self.layer_psnr >= GOOD_PSNR


@dataclass(frozen=True)
class DesignScore:
    """The scores of one design.

    Attributes:
        by_index: Whether the layers were paired by their index rather than by their overlap.
        predicted: The number of layers in the result.
        background_psnr: The PSNR of the covered part of the background, or None if no layer covers it.
        order: For each overlapping pair of found layers, whether the two are stacked in the right order.
    """

    layers: tuple[LayerScore, ...]
    by_index: bool
    predicted: int
    background_psnr: float | None
    restack_mae: float
    restack_psnr: float
    order: tuple[bool, ...]

    @property
    def good(self) -> bool:
        background = self.background_psnr is None or self.background_psnr >= GOOD_BACKGROUND_PSNR
        return background and self.predicted == len(self.layers) and all(layer.good for layer in self.layers)


def compare(truth: Design, result: Design, by_index: bool, boxes: Sequence[Box] | None = None) -> DesignScore:
    """Score a result against the true design of the same size.

    Args:
        truth: The true design.
        result: The predicted design.
        by_index: Score layer i against layer i, which is right if the result was made from the true boxes. Otherwise
            layers are paired by the assignment with the largest total soft IoU.
        boxes: The true boxes, if they differ from the boxes of the true layers.
    """
    if result.size != truth.size or (by_index and len(result.layers) != len(truth.layers)):
        shapes = [f"{len(design.layers)} layers on {design.size}" for design in (result, truth)]
        raise UserError(f"a result with {shapes[0]} cannot be scored against a design with {shapes[1]}")
    ious = _soft_ious(truth.layers, result.layers)
    assigned = {int(i): int(j) for i, j in zip(*linear_sum_assignment(ious, maximize=True), strict=True) if ious[i, j]}
    found = {i: j for i, j in assigned.items() if ious[i, j] >= FOUND_IOU}

    # Go from the top down, so that `cover` is the joint alpha of the layers above.
    cover, layers = np.zeros(truth.background.shape[:2], np.float32), []
    for index, box in reversed(list(enumerate(truth.boxes if boxes is None else boxes))):
        true = truth.layers[index]
        partner = index if by_index else assigned.get(index)
        wanted, above = _premultiplied(true.within(box).pixels), cover[window(box)]
        hidden = (above > 0.5) & (wanted[..., 3] > 0.1)
        psnrs = _layer_psnrs(wanted, None if partner is None else result.layers[partner], box, hidden)
        iou = float(not true.pixels[..., 3].any()) if partner is None else float(ious[index, partner])
        layers.append(LayerScore(true.kind, partner, iou, *psnrs, index in found))
        above += wanted[..., 3] * (1 - above)

    stack, covered = _on_grey(result.background), cover > 0.05
    behind = np.square(stack - _on_grey(truth.background)) @ np.full(3, 1 / 3, np.float32)
    for layer in result.layers:
        pixels, place = _premultiplied(layer.pixels), window(layer.box)
        stack[place] = pixels[..., :3] + (1 - pixels[..., 3:]) * stack[place]
    stack -= truth.image / np.float32(255)
    pairs = combinations(sorted(found), 2)
    overlapping = [(i, j) for i, j in pairs if _shared(truth.layers[i], truth.layers[j]) >= MIN_OVERLAP_PIXELS]
    return DesignScore(
        layers=tuple(reversed(layers)),
        by_index=by_index,
        predicted=len(result.layers),
        background_psnr=_psnr(behind[covered].mean()) if covered.any() else None,
        restack_mae=255 * float(np.abs(stack).mean()),
        restack_psnr=_psnr(np.square(stack).mean()),
        order=tuple(found[low] < found[high] for low, high in overlapping),
    )


def summarise(scores: Iterable[DesignScore]) -> dict[str, float]:
    """Return the mean scores of a set of designs. A score that no layer or design has a value for is left out."""
    designs = list(scores)
    layers = [layer for design in designs for layer in design.layers]
    found, predicted = sum(layer.found for layer in layers), sum(design.predicted for design in designs)
    means = _means(
        background_psnr=[design.background_psnr for design in designs],
        restack_mae=[design.restack_mae for design in designs],
        restack_psnr=[design.restack_psnr for design in designs],
        good_designs=[design.good for design in designs],
        order=[right for design in designs for right in design.order],
    )
    detection = {"precision": found / max(predicted, 1), "f1": 2 * found / max(predicted + len(layers), 1)}
    return _layer_means(layers) | means | detection


def by_kind(scores: Iterable[DesignScore]) -> dict[str, dict[str, float]]:
    """Return the count and the mean scores of the true layers of each kind. Layers without a kind are `other`."""
    kinds: dict[str, list[LayerScore]] = {}
    for design in scores:
        for layer in design.layers:
            kinds.setdefault(layer.kind or "other", []).append(layer)
    return {kind: {"layers": len(layers), **_layer_means(layers)} for kind, layers in sorted(kinds.items())}


def standard_error(scores: Sequence[DesignScore]) -> float:
    """Return the standard error of `alpha_iou`. Whole designs are resampled, since their layers are not independent."""
    sums = np.array([sum(layer.alpha_iou for layer in design.layers) for design in scores])
    counts = np.array([len(design.layers) for design in scores])
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(scores), size=len(scores)) for _ in range(1000))
    return float(np.std([sums[draw].sum() / max(counts[draw].sum(), 1) for draw in draws]))


def _layer_means(layers: Sequence[LayerScore]) -> dict[str, float]:
    return _means(
        alpha_iou=[layer.alpha_iou for layer in layers],
        layer_psnr=[layer.layer_psnr for layer in layers],
        hidden_psnr=[layer.hidden_psnr for layer in layers],
        good_layers=[layer.good for layer in layers],
        recall=[layer.found for layer in layers],
    )


def _means(**columns: Sequence[float | None]) -> dict[str, float]:
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    return {name: fmean(values) for name, values in known.items() if values}


def _layer_psnrs(wanted: np.ndarray, layer: Layer | None, box: Box, hidden: np.ndarray) -> tuple[float, float | None]:
    """Return the PSNR in the true box and in its hidden part. Pixels that spill outside the box count as error."""
    difference, spill = wanted, 0.0
    if layer is not None:
        difference = wanted - _premultiplied(layer.within(box).pixels)
        inside = overlap(layer.box, box)
        if inside != layer.box:
            outside = layer.pixels.copy()
            if inside:
                outside[window(inside, layer.box)] = 0
            spill = float(np.square(_premultiplied(outside)).sum(dtype=np.float64))
    error = np.square(difference)
    whole = _psnr((error.sum(dtype=np.float64) + spill) / error.size)
    return whole, _psnr(error[hidden].mean()) if hidden.sum() >= MIN_HIDDEN_PIXELS else None


def _soft_ious(true: Sequence[Layer], predicted: Sequence[Layer]) -> np.ndarray:
    """Return sum(min(a, b)) / sum(max(a, b)) of the alphas, [true, predicted]. Two empty layers score 1."""
    both = np.array([[_shared(a, b) for b in predicted] for a in true]).reshape(len(true), len(predicted))
    rows, columns = (np.array([x.pixels[..., 3].sum() / 255 for x in layers]) for layers in (true, predicted))
    either = rows[:, None] + columns - both
    return np.asarray(np.divide(both, either, out=np.ones_like(both), where=either > 0))


def _shared(a: Layer, b: Layer) -> float:
    """Return the area that two layers both cover, in pixels."""
    box = overlap(a.box, b.box)
    if box is None:
        return 0.0
    first, second = (layer.pixels[window(box, layer.box)][..., 3] for layer in (a, b))
    return float(np.minimum(first, second).sum() / 255)


def _premultiplied(pixels: np.ndarray) -> np.ndarray:
    """Return premultiplied RGBA in [0, 1]. Without the alpha channel, an empty layer would match black text."""
    values: np.ndarray = pixels / np.float32(255)
    for channel in range(3):
        values[..., channel] *= values[..., 3]
    return values


def _on_grey(pixels: np.ndarray) -> np.ndarray:
    if pixels[..., 3].min() == 255:
        return np.asarray(np.ascontiguousarray(pixels[..., :3]) / np.float32(255))
    values = _premultiplied(pixels)
    return np.asarray(values[..., :3] + GREY / 255 * (1 - values[..., 3:]))


def _psnr(mean_square: float) -> float:
    return min(MAX_PSNR, -10 * math.log10(max(mean_square, 1e-12)))
