"""Convert between a picture of any size and the canvas that a model works on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layered_flux.designs.boxes import Box, Size, rescale, snap, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import resized


class Frame:
    """Scales a picture's longer side to `side`, and pads the result to a multiple of `grid` by repeating its edges.

    Attributes:
        size: The picture's own width and height.
        scaled: Its size after scaling, with the aspect ratio kept.
        canvas: Its size after padding.
    """

    def __init__(self, size: Size, side: int, grid: int) -> None:
        self.size, self.grid = size, grid
        width, height = (max(1, round(length * side / max(size))) for length in size)
        self.scaled = width, height
        self.canvas = width + -width % grid, height + -height % grid

    def picture(self, pixels: np.ndarray) -> np.ndarray:
        """Scale and pad pixels [H, W, C] to the canvas."""
        pixels = resized(pixels, self.scaled)
        if self.canvas == self.scaled:
            return pixels
        right, below = self.canvas[0] - self.scaled[0], self.canvas[1] - self.scaled[1]
        return np.pad(pixels, ((0, below), (0, right), (0, 0)), "edge")

    def box(self, box: Sequence[float]) -> Box:
        """Map a box from the picture to the canvas."""
        return rescale(box, self.size, self.scaled)

    def design(self, design: Design) -> Design:
        """Map a whole design from the picture's size to the canvas."""
        if self.size == self.scaled == self.canvas:
            return design
        layers = tuple(self._layer(layer) for layer in design.layers)
        background, flat = self.picture(design.background), self.picture(design.image)
        return replace(design, background=background, layers=layers, flat=flat)

    def _layer(self, layer: Layer) -> Layer:
        box = self.box(layer.box)
        return replace(layer, pixels=_resampled(layer.on_canvas(self.size), self.size, self.scaled, box), box=box)

    def reach(self, box: Sequence[float]) -> Box:
        """Return the part of the picture that the tokens of a box cover."""
        return rescale(snap(self.box(box), self.canvas, self.grid), self.scaled, self.size)

    def restore(self, slot: np.ndarray, box: Box, name: str = "") -> Layer:
        """Scale a slot [H, W, 4] on the canvas back to the picture's size, and return its part in `box`."""
        return Layer(_resampled(slot[: self.scaled[1], : self.scaled[0]], self.scaled, self.size, box), box, name)

    @property
    def shrinks(self) -> bool:
        """Whether the model sees the picture at a lower resolution than its own."""
        return max(self.scaled) < max(self.size)


def _resampled(canvas: np.ndarray, source: Size, target: Size, box: Box) -> np.ndarray:
    """Return the part `box` of a canvas after resizing it from `source` to `target`."""
    if source == target:
        return canvas[window(box)]
    x0, y0, x1, y1 = (value * source[i % 2] / target[i % 2] for i, value in enumerate(box))
    return resized(canvas, (box[2] - box[0], box[3] - box[1]), (x0, y0, x1, y1))
