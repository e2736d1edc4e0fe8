"""OpenRaster, as Krita, GIMP and MyPaint read and write it."""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from layered_flux.design import Design, Layer, from_stack
from layered_flux.frame import Frame
from layered_flux.pictures import MAX_PIXELS, check_size, decode_rgba, resized, write_png
from trainkeel.errors import UserError
from trainkeel.files import PathLike, atomic_file
from trainkeel.vision.layout import reading
from trainkeel.vision.listing import check_member

log = logging.getLogger(__name__)
MAX_XML_BYTES = 2**22
NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_ora(design: Design, path: PathLike) -> None:
    width, height = design.size
    root = ElementTree.Element("image", version="0.0.5", w=str(width), h=str(height))
    stack, pictures = ElementTree.SubElement(root, "stack"), {}
    layers = [Layer.at(design.background, 0, 0, "Background"), *design.layers]
    for index, layer in reversed(list(enumerate(layers))):  # The top one comes first.
        pictures[source := f"data/layer_{index}.png"] = layer.pixels
        place = {"x": str(layer.box[0]), "y": str(layer.box[1]), "opacity": "1.0", "visibility": "visible"}
        ElementTree.SubElement(stack, "layer", {"name": NOT_XML.sub(" ", layer.name), "src": source, **place})
    thumbnail = resized(design.merged, Frame(design.size, min(256, max(design.size)), 1).scaled)
    pictures |= {"mergedimage.png": design.merged, "Thumbnails/thumbnail.png": thumbnail}
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "image/openraster")
        archive.writestr("stack.xml", ElementTree.tostring(root, "utf-8", xml_declaration=True))
        for name, pixels in pictures.items():
            write_png(png := io.BytesIO(), pixels)
            archive.writestr(name, png.getvalue())


def read_ora(path: PathLike) -> Design:
    """Its visible layers, with groups opened and opacity in their alpha."""
    path = Path(path)
    with reading(path, "OpenRaster"), zipfile.ZipFile(path) as archive:
        parser = ElementTree.XMLParser(target=_WithoutEntities())
        root = ElementTree.fromstring(_member(archive, "stack.xml", path, MAX_XML_BYTES), parser)
        size = int(root.attrib["w"]), int(root.attrib["h"])
        check_size(size, path)
        return from_stack(_layers(archive, root, path, 1.0), size, str(path))


class _WithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise ValueError("its stack.xml has a DOCTYPE, which could expand without bound")


def _layers(archive: zipfile.ZipFile, parent: ElementTree.Element, path: Path, opacity: float) -> Iterator[Layer]:
    for node in reversed(parent):
        if node.get("visibility") == "hidden":
            continue
        name, share = node.get("name", ""), opacity * min(max(float(node.get("opacity", 1)), 0), 1)
        if (mode := node.get("composite-op", "svg:src-over")) != "svg:src-over":
            log.warning("%s: %r blends by %s, and is read as a normal layer", path, name, mode)
        if node.tag == "stack":
            yield from _layers(archive, node, path, share)
        elif node.tag == "layer":
            source = check_member(node.attrib["src"], path)
            pixels = decode_rgba(io.BytesIO(_member(archive, source, path, 8 * MAX_PIXELS)), f"{path}/{source}")
            pixels[..., 3] = np.rint(pixels[..., 3] * share)
            yield Layer.at(pixels, round(float(node.get("x", 0))), round(float(node.get("y", 0))), name)
        else:
            log.warning("%s: the %s %r has no pixels, and is left out", path, node.tag, name)


def _member(archive: zipfile.ZipFile, name: str, path: Path, limit: int) -> bytes:
    member = archive.NameToInfo.get(name) or archive.NameToInfo.get(f"/{name}")  # pyora writes the slash.
    if member is None:
        raise UserError(f"{path} lacks {name}")
    if member.file_size > limit:
        raise UserError(f"{path}: {name} is larger than the limit of {limit:,} bytes")
    with archive.open(member) as file:
        return file.read(limit)
