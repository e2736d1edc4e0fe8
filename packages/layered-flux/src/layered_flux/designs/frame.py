"""Between a picture of any size and the canvas that a model works on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layered_flux.designs.boxes import Box, Size, rescale, snap, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import resized


class Frame:
    """Scales the longer side to `side`, keeps the aspect, and repeats the far edges up to a multiple of `grid`."""

    def __init__(self, size: Size, side: int, grid: int) -> None:
        self.size, self.grid = size, grid
        width, height = (max(1, round(length * side / max(size))) for length in size)
        self.scaled, self.canvas = (width, height), (width + -width % grid, height + -height % grid)

    def picture(self, pixels: np.ndarray) -> np.ndarray:
        pixels = resized(pixels, self.scaled)
        if self.canvas == self.scaled:
            return pixels
        right, below = self.canvas[0] - self.scaled[0], self.canvas[1] - self.scaled[1]
        return np.pad(pixels, ((0, below), (0, right), (0, 0)), "edge")

    def box(self, box: Sequence[float]) -> Box:
        return rescale(box, self.size, self.scaled)

    def design(self, design: Design) -> Design:
        """A design of the picture's size on the model's canvas."""
        if self.size == self.scaled == self.canvas:
            return design
        layers = tuple(self._layer(layer) for layer in design.layers)
        return replace(
            design, background=self.picture(design.background), layers=layers, flat=self.picture(design.image)
        )

    def _layer(self, layer: Layer) -> Layer:
        box = self.box(layer.box)
        return replace(layer, pixels=_resampled(layer.on_canvas(self.size), self.size, self.scaled, box), box=box)

    def reach(self, box: Sequence[float]) -> Box:
        """The part of the picture that the tokens of a box cover."""
        return rescale(snap(self.box(box), self.canvas, self.grid), self.scaled, self.size)

    def restore(self, slot: np.ndarray, box: Box, name: str = "") -> Layer:
        """The part `box` of the picture, from a slot [H, W, 4] on the model's canvas."""
        return Layer(_resampled(slot[: self.scaled[1], : self.scaled[0]], self.scaled, self.size, box), box, name)

    @property
    def shrinks(self) -> bool:
        return max(self.scaled) < max(self.size)


def _resampled(canvas: np.ndarray, source: Size, target: Size, box: Box) -> np.ndarray:
    """The part `box` of a canvas that is resized from `source` to `target`."""
    if source == target:
        return canvas[window(box)]
    x0, y0, x1, y1 = (value * source[i % 2] / target[i % 2] for i, value in enumerate(box))
    return resized(canvas, (box[2] - box[0], box[3] - box[1]), (x0, y0, x1, y1))
