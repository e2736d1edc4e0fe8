"""Flatten the groups of a layered document into a plain list of layers."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations

import numpy as np
from PIL import Image

from layered_flux.designs.boxes import Size, overlap, union, window
from layered_flux.designs.design import Layer

log = logging.getLogger(__name__)


def flatten_group(members: Iterable[Layer], opacity: float, name: str, size: Size, path: object) -> Iterable[Layer]:
    """Return the layers of the group `name`, bottom first, with the group's opacity in their alpha.

    A group fades as a whole: an opaque member hides those below it, however faint the group is. Separate layers
    cannot show that, so the members of a translucent group become one layer if any of them overlap.
    """
    if opacity >= 1:
        return members
    layers = [layer.within(box) for layer in members if (box := overlap(layer.box, (0, 0, *size)))]
    if any(_touch(a, b) for a, b in combinations(layers, 2)):
        log.warning("%s: the layers of the translucent group %r overlap, so it is read as one layer", path, name)
        layers = [_merged(layers, name)]
    return [_with_opacity(layer, opacity) for layer in layers]


def _touch(a: Layer, b: Layer) -> bool:
    """Return whether any pixel is visible in both layers."""
    box = overlap(a.box, b.box)
    return box is not None and bool(np.minimum(*(x.pixels[window(box, x.box)][..., 3] for x in (a, b))).any())


def _merged(layers: list[Layer], name: str) -> Layer:
    x0, y0, x1, y1 = union([layer.box for layer in layers])
    canvas = Image.new("RGBA", (x1 - x0, y1 - y0))
    for layer in layers:
        canvas.alpha_composite(Image.fromarray(layer.pixels), (layer.box[0] - x0, layer.box[1] - y0))
    kinds = {layer.kind for layer in layers}
    return Layer.at(np.asarray(canvas), x0, y0, name, kinds.pop() if len(kinds) == 1 else "")


def _with_opacity(layer: Layer, opacity: float) -> Layer:
    pixels = layer.pixels.copy()
    pixels[..., 3] = np.rint(pixels[..., 3] * opacity)
    return replace(layer, pixels=pixels)
