"""Writing the page of a result as one self-contained HTML file."""

import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from PIL import Image

from layered_flux.designs.design import KINDS, Design, Layer
from layered_flux.designs.pictures import data_url, png_bytes


def write_page(design: Design, boxes: Sequence[Mapping[str, Any]], title: str, background: bytes, path: Path) -> None:
    """Write the page, with its pictures, script and styles embedded.

    Args:
        design: The result, whose layers are already trimmed.
        boxes: The entries of boxes.json, one for each layer.
        title: The name that the page shows.
        background: The design's background as a PNG file, which the caller has made anyway.
        path: The file to write.
    """
    pairs = zip(design.layers, boxes, strict=True)
    data = {"size": design.size, "kinds": KINDS, "layers": [_describe(layer, entry) for layer, entry in pairs]}
    # The input is only looked at, so it may be lossy. That halves the page of a photograph.
    flat = io.BytesIO()
    Image.fromarray(design.image).save(flat, "JPEG", quality=95, subsampling=0, icc_profile=design.profile)
    pictures = {"flat": data_url(flat.getvalue(), "jpeg"), "background": data_url(background)}
    # The layers are encoded one at a time, so that a large design is never all in memory as text.
    layers = (data_url(png_bytes(layer.pixels, profile=design.profile)) for layer in design.layers)
    with path.open("w", encoding="utf-8", errors="replace") as file:  # A file's name need not be valid Unicode.
        file.writelines(_template().generate(title=title, data=data, layers=layers, **pictures))


def _describe(layer: Layer, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return what page.js needs to know of a layer."""
    return {"place": layer.box, "name": layer.name, "kind": layer.kind, "doubt": layer.doubt, "given": entry}


@cache
def _template() -> Template:
    loader = FileSystemLoader(Path(__file__).parent)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("page.html")
