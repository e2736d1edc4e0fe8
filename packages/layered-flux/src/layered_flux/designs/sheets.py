"""Contact sheets, which show designs beside their layers on a checkerboard."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from layered_flux.designs.boxes import Size, rescale
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import opaque, size_of

GAP, LABEL, SQUARE = 6, 18, 8  # In pixels: the gap between tiles, a label's height, and a checkerboard square.
COLUMNS = 6
Tile = tuple[Image.Image, str]  # A picture and its label.


def contact_sheet(design: Design) -> np.ndarray:
    """Draw a design's input, composite, background and layers side by side, each with its name.

    Args:
        design: The design to show.

    Returns:
        The sheet, uint8 [H, W, 3].
    """
    side = 256 if max(design.size) > 64 else 192
    tiles = [(_tile(opaque(design.image), side), "Input"), (_tile(design.merged, side), "Merged")]
    tiles += _slots(design, side)
    return _arrange([tiles[start : start + COLUMNS] for start in range(0, len(tiles), COLUMNS)], side, LABEL)


def design_rows(designs: Sequence[Design], side: int = 128) -> np.ndarray:
    """Draw a row for each design, with its flat picture, its background and its first layers; uint8 [H, W, 3]."""
    return _arrange([[(_tile(opaque(x.image), side), ""), *_slots(x, side, 8)] for x in designs], side, 0)


def _slots(design: Design, side: int, limit: int | None = None) -> list[Tile]:
    tiles = [(_tile(design.background, side), "Background")]
    for index, layer in enumerate(design.layers[:limit]):
        tiles.append((_layer_tile(layer, design.size, side), f"{index}: {'(?) ' if layer.doubt else ''}{layer.name}"))
    return tiles


def _layer_tile(layer: Layer, size: Size, side: int) -> Image.Image:
    if side > max(size):
        return _tile(layer.on_canvas(size), side)
    # Scaling down only the layer's own box is many times faster on a large canvas.
    small = Frame(size, side, 1).scaled
    x0, y0, x1, y1 = box = rescale(layer.box, size, small)
    part = Image.fromarray(layer.within(rescale(box, small, size)).pixels)
    tile = _checkerboard(small)
    tile.alpha_composite(part.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR), (x0, y0))
    return tile


def _tile(pixels: np.ndarray, side: int) -> Image.Image:
    size = Frame(size_of(pixels), side, 1).scaled
    # Small pictures are enlarged without smoothing, which would hide what the model drew.
    method = Image.Resampling.NEAREST if side > max(size_of(pixels)) else Image.Resampling.BILINEAR
    return Image.alpha_composite(_checkerboard(size), Image.fromarray(pixels).resize(size, method))


def _checkerboard(size: Size) -> Image.Image:
    dark = (np.arange(size[0]) // SQUARE + np.arange(size[1])[:, None] // SQUARE) % 2
    return Image.fromarray((240 - 36 * dark).astype(np.uint8)).convert("RGBA")


def _arrange(rows: list[list[Tile]], side: int, label: int) -> np.ndarray:
    across, down = side + GAP, max(row[0][0].height for row in rows) + label + GAP
    sheet = Image.new("RGB", (GAP + across * max(map(len, rows)), GAP + down * len(rows)), "white")
    font = ImageFont.load_default(13)
    for y, row in enumerate(rows):
        for x, (tile, name) in enumerate(row):
            sheet.paste(tile, (GAP + x * across, GAP + y * down))
            if label:
                strip = Image.new("RGB", (side, label), "white")  # Drawing on a strip cuts a long name off.
                ImageDraw.Draw(strip).text((0, 2), " ".join(name[:80].split()), "black", font)
                sheet.paste(strip, (GAP + x * across, GAP + y * down + tile.height))
    return np.asarray(sheet)
