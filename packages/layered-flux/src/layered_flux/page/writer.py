"""Writing the page of a result as one HTML file that needs nothing beside it."""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from PIL import Image

from layered_flux.designs.design import KINDS, Design, Layer
from layered_flux.designs.pictures import data_url, png_bytes


def write_page(design: Design, boxes: Sequence[Mapping[str, Any]], title: str, background: bytes, path: Path) -> None:
    """Write the page.

    Args:
        design: Its layers are already trimmed.
        boxes: The entries of boxes.json, one for each layer.
        background: The design's background as a PNG file, which the caller has made anyway.
    """
    pairs = zip(design.layers, boxes, strict=True)
    data = {"size": design.size, "kinds": KINDS, "layers": [_describe(layer, entry) for layer, entry in pairs]}
    # The input is only looked at, so it may be lossy. That halves the page of a photograph.
    Image.fromarray(design.image).save(
        flat := io.BytesIO(), "JPEG", quality=95, subsampling=0, icc_profile=design.profile
    )
    pictures = {"flat": data_url(flat.getvalue(), "jpeg"), "background": data_url(background)}
    with path.open("w", encoding="utf-8", errors="replace") as file:  # A file's name need not be valid Unicode.
        file.writelines(_template().generate(title=title, data=data, layers=_pictures(design), **pictures))


def _describe(layer: Layer, entry: Mapping[str, Any]) -> dict[str, Any]:
    return {"place": layer.box, "name": layer.name, "kind": layer.kind, "doubt": layer.doubt, "given": entry}


def _pictures(design: Design) -> Iterator[str]:
    for layer in design.layers:
        yield data_url(png_bytes(layer.pixels, profile=design.profile))


@cache
def _template() -> Template:
    loader = FileSystemLoader(Path(__file__).parent)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("page.html")
