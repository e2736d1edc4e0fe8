"""Photoshop documents, through psd-tools, which is imported only when one is read or written."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from layered_flux.designs.boxes import Box, Size, overlap
from layered_flux.designs.design import Design, Layer, check_layers, from_stack, trimmed
from layered_flux.designs.pictures import check_size, in_srgb
from layered_flux.formats.groups import flatten_group
from trainkeel.io import PathLike, atomic_file, reading

log = logging.getLogger(__name__)
MAX_NAME = 255
KIND_OF = {"type": "text", "shape": "shape"}  # Our kind for each of psd-tools' kinds of layer.
ARTBOARD_GREYS = {1: 255, 2: 0}  # The grey level of each type of artboard background. Type 3 is transparent.
ARTBOARD_OWN_COLOUR = 4


def write_psd(design: Design, path: PathLike) -> None:
    """Write a design as a Photoshop file, with its resolution and colour profile.

    Args:
        design: The design. Its layers are cropped to their visible pixels, and a doubtful one gets a red label.
        path: The file to write, atomically.
    """
    from psd_tools import PSDImage
    from psd_tools.constants import Resource, SheetColorType, Tag
    from psd_tools.psd.image_resources import ImageResource, ResoulutionInfo

    preview = Image.alpha_composite(Image.new("RGBA", design.size, "white"), Image.fromarray(design.merged))
    document = PSDImage.frompil(preview)
    for layer in (Layer.at(design.background, 0, 0, "Background"), *map(trimmed, design.layers)):
        made = document.create_pixel_layer(Image.fromarray(layer.pixels), top=layer.box[1], left=layer.box[0])
        made.name = layer.name[:MAX_NAME]  # Only the setter writes the Unicode name.
        if layer.doubt:
            made.tagged_blocks.set_data(Tag.SHEET_COLOR_SETTING, SheetColorType.RED)
    resources: dict[Resource, Any] = {}
    if design.dpi:
        across, down = (round(dpi * 2**16) for dpi in design.dpi)  # PSD stores 16.16 fixed point. Unit 1 is the inch.
        resources[Resource.RESOLUTION_INFO] = ResoulutionInfo(across, 1, 1, down, 1, 1)
    if design.profile:
        resources[Resource.ICC_PROFILE] = design.profile
    for key, data in resources.items():
        document.image_resources[key] = ImageResource(key=key, data=data)
    with atomic_file(path) as file:
        # `save` would composite all layers again in floats for the preview, which takes gigabytes for a large poster.
        document._record.write(file)


def read_psd(path: PathLike) -> Design:
    """Read the visible layers of a PSD file, with groups flattened and masks, opacity and clipping applied."""
    from psd_tools import PSDImage

    with reading(path, "a PSD file"):
        document = PSDImage.open(path)
        check_size(document.size, path)
        visible = [layer for layer in document.descendants() if layer.is_visible()]
        drawn = (layer for layer in visible if not layer.is_group() or layer.kind == "artboard")
        check_layers([layer.size for layer in drawn], path)
        for layer in visible:
            _mark_older_effects(layer)
        layers = _layers(document, (0, 0, *document.size), document.size, Path(path))
        return from_stack(layers, document.size, str(path))


def _mark_older_effects(layer: Any) -> None:
    """Add the key `present` to the effects of an older file, since psd-tools ignores effects that lack it."""
    from psd_tools.constants import Tag
    from psd_tools.psd.descriptor import Bool, Descriptor, List

    for value in (layer.tagged_blocks.get_data(Tag.OBJECT_BASED_EFFECTS_LAYER_INFO) or {}).values():
        for effect in value if isinstance(value, List) else [value]:
            if isinstance(effect, Descriptor) and b"enab" in effect and b"present" not in effect:
                effect[b"present"] = Bool(True)


def _has_only_oldest_effects(layer: Any) -> bool:
    """Return whether the layer has effects in the format of Photoshop 5 alone, which psd-tools never draws."""
    from psd_tools.constants import Tag

    effects = layer.tagged_blocks.get_data(Tag.EFFECTS_LAYER) or {}
    newer = Tag.OBJECT_BASED_EFFECTS_LAYER_INFO in layer.tagged_blocks
    return not newer and any(getattr(effect, "enabled", False) for effect in effects.values())


def _layers(group: Any, frame: Box, size: Size, path: Path) -> Iterator[Layer]:
    """Yield the layers of a group or a document, bottom first, cut to `frame`."""
    for layer in group:
        if not layer.visible or layer.clipping:  # A clipped layer is drawn with its base.
            continue
        if layer.blend_mode.name not in ("NORMAL", "PASS_THROUGH"):
            log.warning("%s: %r blends by %s, and is read as a normal layer", path, layer.name, layer.blend_mode.name)
        if _has_only_oldest_effects(layer):
            log.warning("%s: the effects of %r are in Photoshop 5's format, and are left out", path, layer.name)
        if layer.is_group():
            if layer.has_mask() or layer.has_vector_mask() or layer.has_effects() or layer.has_clip_layers():
                log.warning("%s: the mask, effects and clipped layers of the group %r are left out", path, layer.name)
            members = (_artboard if layer.kind == "artboard" else _layers)(layer, frame, size, path)
            yield from flatten_group(members, layer.opacity / 255 * layer.fill_opacity / 255, layer.name, size, path)
            continue
        if layer.has_effects():
            log.warning("%s: of the effects of %r, only strokes and overlays are drawn", path, layer.name)
        reaches_further = layer.has_effects() or layer.has_stroke()  # A stroke reaches past the layer's box.
        box = frame if reaches_further else overlap(layer.bbox, frame)
        if box:
            yield Layer(_drawn(layer, box), box, layer.name, KIND_OF.get(layer.kind, ""))
        elif layer.kind != "pixel":
            log.warning("%s: the %s layer %r has no pixels, and is left out", path, layer.kind, layer.name)


def _drawn(layer: Any, box: Box) -> np.ndarray:
    """Render one layer inside `box`, uint8 [h, w, 4]."""
    drawn = layer.composite(viewport=box)
    pixels = np.array(drawn.convert("RGBA"))
    if "A" not in drawn.getbands():  # Pillow has no CMYK with alpha.
        from psd_tools.composite import composite

        pixels[..., 3] = np.rint(255 * composite(layer, viewport=box)[2][..., 0])
    return pixels


def _artboard(board: Any, frame: Box, size: Size, path: Path) -> Iterator[Layer]:
    """Yield an artboard's background as a layer, and then its members, which it cuts off at its edges."""
    if (box := overlap(board.bbox, frame)) is None:
        return
    if (colour := _artboard_colour(board, path)) is not None:
        yield Layer(np.tile(colour, (box[3] - box[1], box[2] - box[0], 1)), box, board.name, "shape")
    yield from _layers(board, box, size, path)


def _artboard_colour(board: Any, path: Path) -> np.ndarray | None:
    """Return the background's RGBA in sRGB, [1, 1, 4], or None if it is transparent."""
    from psd_tools.constants import Resource, Tag

    tags = Tag.ARTBOARD_DATA1, Tag.ARTBOARD_DATA2, Tag.ARTBOARD_DATA3
    data = next(board.tagged_blocks.get_data(tag) for tag in tags if tag in board.tagged_blocks)
    style = int(data.get(b"artboardBackgroundType", 0))
    if style in ARTBOARD_GREYS:
        return np.array([[[ARTBOARD_GREYS[style]] * 3 + [255]]], np.uint8)
    if style != ARTBOARD_OWN_COLOUR:
        return None
    values = [data.get(b"Clr ", {}).get(key) for key in (b"Rd  ", b"Grn ", b"Bl  ")]
    if any(value is None for value in values):
        log.warning("%s: the background of the artboard %r has no RGB colour, and is left out", path, board.name)
        return None
    colour = np.array([[[*map(float, values), 255]]]).clip(0, 255).round().astype(np.uint8)
    return in_srgb(colour, board._psd.image_resources.get_data(Resource.ICC_PROFILE))
