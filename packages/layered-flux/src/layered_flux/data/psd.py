"""Photoshop documents, through psd-tools."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from layered_flux.design import Design, Layer, check_layers, from_stack
from layered_flux.pictures import check_size
from trainkeel.files import PathLike, atomic_file
from trainkeel.reading import reading

log = logging.getLogger(__name__)
MAX_NAME = 255
KIND_OF = {"type": "text", "shape": "shape"}  # By psd-tools' name for the kind of layer.


def write_psd(design: Design, path: PathLike) -> None:
    from psd_tools import PSDImage

    document = PSDImage.new("RGBA", design.size, color=255)
    for layer in (Layer.at(design.background, 0, 0, "Background"), *design.layers):
        made = document.create_pixel_layer(Image.fromarray(layer.pixels), top=layer.box[1], left=layer.box[0])
        made.name = layer.name[:MAX_NAME]  # Only the setter writes the Unicode name.
    with atomic_file(path) as file:
        document.save(file)


def read_psd(path: PathLike) -> Design:
    """Its visible layers, with groups opened, and with masks, opacity and clipped layers applied."""
    from psd_tools import PSDImage

    with reading(path, "a PSD file"):
        document = PSDImage.open(path)
        check_size(document.size, path)
        drawn = (layer for layer in document.descendants() if layer.is_visible() and not layer.is_group())
        check_layers([layer.size for layer in drawn], path)
        return from_stack(_layers(document, document.size, Path(path), 1.0), document.size, str(path))


def _layers(group: Any, size: tuple[int, int], path: Path, opacity: float) -> Iterator[Layer]:
    for layer in group:
        if not layer.visible or layer.clipping:  # A clipped layer is drawn with its base.
            continue
        if layer.blend_mode.name not in ("NORMAL", "PASS_THROUGH"):
            log.warning("%s: %r blends by %s, and is read as a normal layer", path, layer.name, layer.blend_mode.name)
        if layer.is_group():
            if layer.has_mask() or layer.has_effects() or layer.has_clip_layers():
                log.warning("%s: the mask, effects and clipped layers of the group %r are left out", path, layer.name)
            yield from _layers(layer, size, path, opacity * layer.opacity / 255)
            continue
        if layer.has_effects():
            log.warning("%s: of the effects of %r, only strokes and overlays are drawn", path, layer.name)
        x0, y0, x1, y1 = (0, 0, *size) if layer.has_effects() else layer.bbox  # A stroke reaches past the box.
        box = max(x0, 0), max(y0, 0), min(x1, size[0]), min(y1, size[1])
        if box[0] < box[2] and box[1] < box[3]:
            drawn = layer.composite(viewport=box)
            pixels = np.array(drawn.convert("RGBA"))
            if "A" not in drawn.getbands():  # Pillow has no CMYK with alpha.
                from psd_tools.composite import composite

                pixels[..., 3] = np.rint(255 * composite(layer, viewport=box)[2][..., 0])
            pixels[..., 3] = np.rint(pixels[..., 3] * opacity)
            yield Layer(pixels, box, layer.name, KIND_OF.get(layer.kind, ""))
        elif layer.kind != "pixel":
            log.warning("%s: the %s layer %r has no pixels, and is left out", path, layer.kind, layer.name)
