"""OpenRaster, as Krita, GIMP and MyPaint read and write it."""

import io
import logging
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from layered_flux.designs.design import MAX_LAYERS, Design, Layer, check_layers, from_stack, trimmed
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import MAX_PIXELS, check_size, decode_rgba, png_bytes, resized
from layered_flux.formats.groups import flatten_group
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_member, open_zip, read_member, reading, zip_members
from trainkeel.vision.formats import open_picture

log = logging.getLogger(__name__)
MAX_XML_BYTES = 2**22
MAX_PNG_BYTES = 8 * MAX_PIXELS
NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_ora(design: Design, path: PathLike) -> None:
    """Write a design as an OpenRaster file, with its resolution and colour profile.

    Args:
        design: The design. Its layers are cropped to their visible pixels.
        path: The file to write, atomically.
    """
    width, height = design.size
    root = ElementTree.Element("image", version="0.0.5", w=str(width), h=str(height))
    if design.dpi:
        root.attrib |= {"xres": str(round(design.dpi[0])), "yres": str(round(design.dpi[1]))}
    stack = ElementTree.SubElement(root, "stack")
    pictures = {}
    layers = [Layer.at(design.background, 0, 0, "Background"), *map(trimmed, design.layers)]
    for index, layer in reversed(list(enumerate(layers))):  # OpenRaster lists the top layer first.
        source = f"data/layer_{index}.png"
        pictures[source] = layer.pixels
        place = {"x": str(layer.box[0]), "y": str(layer.box[1]), "opacity": "1.0", "visibility": "visible"}
        ElementTree.SubElement(stack, "layer", {"name": NOT_XML.sub(" ", layer.name), "src": source, **place})
    thumbnail = resized(design.merged, Frame(design.size, min(256, max(design.size)), 1).scaled)
    pictures |= {"mergedimage.png": design.merged, "Thumbnails/thumbnail.png": thumbnail}
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "image/openraster")
        archive.writestr("stack.xml", ElementTree.tostring(root, "utf-8", xml_declaration=True))
        for name, pixels in pictures.items():
            archive.writestr(name, png_bytes(pixels, design.dpi, design.profile))


class _Entry(NamedTuple):
    source: str
    x: int
    y: int
    opacity: float
    name: str


class _Group(NamedTuple):
    members: "list[_Entry | _Group]"
    opacity: float
    name: str


def read_ora(path: PathLike) -> Design:
    """Read the visible layers of an OpenRaster file, with groups flattened and opacity multiplied into alpha."""
    with reading(path, "OpenRaster"), open_zip(path) as archive:
        members = zip_members(archive, path)

        def member(name: str) -> zipfile.ZipInfo:
            if name not in members:
                raise UserError(f"{path} lacks {name}")
            return members[name]

        def picture_size(name: str) -> tuple[int, int]:
            with archive.open(member(name)) as file:
                return open_picture(file, f"{path}/{name}").size

        def layer(entry: _Entry) -> Layer:
            where = f"{path}/{entry.source}"
            pixels = decode_rgba(io.BytesIO(read_member(archive, member(entry.source), where, MAX_PNG_BYTES)), where)
            pixels[..., 3] = np.rint(pixels[..., 3] * entry.opacity)
            return Layer.at(pixels, entry.x, entry.y, entry.name)

        def layers(items: list[_Entry | _Group]) -> Iterator[Layer]:
            for item in items:
                if isinstance(item, _Entry):
                    yield layer(item)
                else:
                    yield from flatten_group(layers(item.members), item.opacity, item.name, size, path)

        text = read_member(archive, member("stack.xml"), f"{path}/stack.xml", MAX_XML_BYTES)
        root = ElementTree.fromstring(text, ElementTree.XMLParser(target=_WithoutEntities()))
        size = round(_number(root, "w", 0, path)), round(_number(root, "h", 0, path))
        check_size(size, path)
        items = list(_items(root, path))
        check_layers([picture_size(entry.source) for entry in islice(_entries(items), MAX_LAYERS + 2)], path)
        return from_stack(layers(items), size, str(path))


class _WithoutEntities(ElementTree.TreeBuilder):
    """Refuses a DOCTYPE, because its entities could make a small file expand without bound."""

    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise ValueError("its stack.xml has a DOCTYPE, which could expand without bound")


def _entries(items: list[_Entry | _Group]) -> Iterator[_Entry]:
    """Yield every layer below `items`, at any depth."""
    for item in items:
        yield from [item] if isinstance(item, _Entry) else _entries(item.members)


def _items(parent: ElementTree.Element, path: PathLike) -> Iterator[_Entry | _Group]:
    """Yield the visible layers and groups of a stack, from the bottom up."""
    for node in reversed(parent):
        if node.get("visibility") == "hidden":
            continue
        name = node.get("name", "")
        opacity = min(max(_number(node, "opacity", 1, path), 0), 1)
        if (mode := node.get("composite-op", "svg:src-over")) != "svg:src-over":
            log.warning("%s: %r blends by %s, and is read as a normal layer", path, name, mode)
        if node.tag == "stack":
            yield _Group(list(_items(node, path)), opacity, name)
        elif node.tag == "layer" and "src" in node.attrib:
            x, y = (round(_number(node, key, 0, path)) for key in "xy")
            yield _Entry(check_member(node.attrib["src"], path), x, y, opacity, name)
        else:
            log.warning("%s: the %s %r has no pixels, and is left out", path, node.tag, name)


def _number(node: ElementTree.Element, key: str, default: float, path: PathLike) -> float:
    text = node.get(key, str(default))
    with suppress(ValueError):
        # An opacity is at most 1, so a comma in it can only be a decimal mark.
        if math.isfinite(value := float(text.replace(",", ".") if key == "opacity" else text)):
            return value
    raise UserError(f"{path}: {key}={text!r:.40} of the {node.tag} {node.get('name', '')!r:.40} is not a number")
