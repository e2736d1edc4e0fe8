"""A layered design: what the generator makes, what training reads and what a model returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image

from layered_flux.designs.boxes import Box, Size, overlap, window
from layered_flux.designs.pictures import check_size, on_grey, size_of
from trainkeel.errors import UserError

KINDS = ("text", "shape", "art", "photo")
MAX_LAYERS = 1000
MAX_LAYER_PIXELS = 2**31  # The limit for all layers of a design together, which then take 8 GiB.


@dataclass(frozen=True, eq=False)
class Layer:
    """RGBA pixels and their position on a canvas.

    Args:
        pixels: uint8 [y1 − y0, x1 − x0, 4], with straight alpha.
        box: (x0, y0, x1, y1) on the canvas. The far edges are exclusive.
        name: The layer's name or caption.
        kind: `text`, `shape`, `art` or `photo`, or empty if it is not known.
        doubt: A few words on why the layer may be wrong, or empty if there is no reason to think so.

    Raises:
        UserError: If the kind is unknown, or the pixels do not fit the box.
    """

    pixels: np.ndarray
    box: Box
    name: str = ""
    kind: str = ""
    doubt: str = ""

    def __post_init__(self) -> None:
        if self.kind and self.kind not in KINDS:
            raise UserError(f"a layer's kind is one of {', '.join(KINDS)}, not {self.kind!r:.40}")
        x0, y0, x1, y1 = self.box
        if self.pixels.dtype != np.uint8 or self.pixels.shape != (y1 - y0, x1 - x0, 4):
            found = f"{self.pixels.dtype} {list(self.pixels.shape)}"
            raise UserError(f"a layer in the box {self.box} needs uint8 pixels [{y1 - y0}, {x1 - x0}, 4], got {found}")

    @classmethod
    def at(cls, pixels: np.ndarray, x: int, y: int, name: str = "", kind: str = "", doubt: str = "") -> Self:
        """Make a layer whose box follows from its pixels and its top left corner.

        Args:
            pixels: uint8 [height, width, 4].
            x: The left edge on the canvas.
            y: The top edge on the canvas.
            name: The layer's name or caption.
            kind: `text`, `shape`, `art` or `photo`, or empty.
            doubt: Why the layer may be wrong, or empty.

        Returns:
            The layer.
        """
        return cls(pixels, (x, y, x + pixels.shape[1], y + pixels.shape[0]), name, kind, doubt)

    def within(self, box: Box) -> "Layer":
        """Crop the layer to another box, padding it with transparent pixels where needed.

        Args:
            box: The new box, on the same canvas.

        Returns:
            A layer with that box.
        """
        if box == self.box:
            return self
        x, y = self.box[:2]
        part = Image.fromarray(self.pixels).crop((box[0] - x, box[1] - y, box[2] - x, box[3] - y))
        return replace(self, pixels=np.asarray(part), box=box)

    def on_canvas(self, size: Size) -> np.ndarray:
        """Place the layer on a transparent canvas.

        Args:
            size: The width and height of the canvas.

        Returns:
            uint8 [H, W, 4].
        """
        return self.within((0, 0, *size)).pixels

    def tightened(self) -> "Layer | None":
        """Crop away the layer's transparent margin.

        Returns:
            The cropped layer, or None if it is wholly transparent.
        """
        found = Image.fromarray(self.pixels[..., 3]).getbbox()
        if found is None:
            return None
        x, y = self.box[:2]
        box = x + found[0], y + found[1], x + found[2], y + found[3]
        return replace(self, pixels=self.pixels[window(found)], box=box)


@dataclass(frozen=True, eq=False)
class Design:
    """A background with a stack of layers on it.

    Args:
        background: uint8 [H, W, 4].
        layers: The layers, from the bottom up. Each must lie on the canvas.
        caption: A description of the whole design.
        background_caption: A description of the background.
        flat: The flattened picture, uint8 [H, W, 3], if it is known and may differ from the composite.
        name: The design's name, such as that of its sample folder.
        dpi: The horizontal and vertical pixels per inch, if they are known.
        profile: The ICC profile of all its RGB values. Without one they are sRGB.

    Raises:
        UserError: If the background has another dtype or shape, or a layer is not on the canvas.

    Example:
        >>> white = np.full((4, 6, 4), 255, np.uint8)
        >>> red = Layer.at(np.full((2, 2, 4), (255, 0, 0, 255), np.uint8), x=1, y=0)
        >>> design = Design(white, (red,))
        >>> design.size, design.boxes
        ((6, 4), [(1, 0, 3, 2)])
        >>> design.image[0, 1].tolist()
        [255, 0, 0]
    """

    background: np.ndarray
    layers: tuple[Layer, ...]
    caption: str = ""
    background_caption: str = ""
    flat: np.ndarray | None = None
    name: str = ""
    dpi: tuple[float, float] | None = None
    profile: bytes | None = None

    def __post_init__(self) -> None:
        if self.background.dtype != np.uint8 or self.background.shape[2:] != (4,):
            raise UserError(f"a background is uint8 [H, W, 4], not {self.background.dtype} {self.background.shape}")
        for x0, y0, x1, y1 in self.boxes:
            if not (0 <= x0 < x1 <= self.size[0] and 0 <= y0 < y1 <= self.size[1]):
                raise UserError(f"the layer at {(x0, y0, x1, y1)} is not on the canvas of {self.size}")

    @property
    def size(self) -> Size:
        """The width and height of the canvas."""
        return size_of(self.background)

    @property
    def boxes(self) -> list[Box]:
        """The boxes of the layers, from the bottom up."""
        return [layer.box for layer in self.layers]

    @cached_property
    def merged(self) -> np.ndarray:
        """The composite of the background and the layers, uint8 [H, W, 4]."""
        canvas = Image.fromarray(self.background).copy()
        for layer in self.layers:
            canvas.alpha_composite(Image.fromarray(layer.pixels), layer.box[:2])
        return np.asarray(canvas)

    @property
    def image(self) -> np.ndarray:
        """The flat picture that a model is given, uint8 [H, W, 3]: `flat`, or else the composite on grey."""
        return on_grey(self.merged) if self.flat is None else self.flat


def trimmed(layer: Layer) -> Layer:
    """Crop a layer to its pixels. An empty layer becomes one transparent pixel, so it keeps its place in a file."""
    x, y = layer.box[:2]
    return layer.tightened() or layer.within((x, y, x + 1, y + 1))


def check_layers(sizes: Sequence[Size], name: object) -> None:
    """Refuse too many or too large layers before any is decoded, since a small file can describe huge ones."""
    if len(sizes) > MAX_LAYERS + 1:  # One may be the background.
        raise UserError(f"{name} has more than the limit of {MAX_LAYERS:,} layers")
    for size in (size for size in sizes if min(size) > 0):
        check_size(size, f"a layer of {name}")
    if sum(max(width, 0) * max(height, 0) for width, height in sizes) > MAX_LAYER_PIXELS:
        raise UserError(f"the layers of {name} have more than the limit of {MAX_LAYER_PIXELS:,} pixels together")


def from_stack(stack: Iterable[Layer], size: Size, name: str) -> Design:
    """Build a design from a document's layers. The lowest layer is the background if it covers the canvas."""
    layers = []
    for layer in stack:
        box = overlap(layer.box, (0, 0, *size))
        visible = layer.within(box).tightened() if box else None
        if visible:
            layers.append(visible)
    if not layers:
        raise UserError(f"{name} has no visible layers; it may have been flattened")
    covered = layers[0].box == (0, 0, *size)
    background = layers.pop(0).pixels if covered else np.zeros((size[1], size[0], 4), np.uint8)
    return Design(background, tuple(layers), name=name)
