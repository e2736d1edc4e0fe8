"""Writing a design as an SVG file."""

from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from layered_flux.designs.design import Design, trimmed
from layered_flux.designs.pictures import data_url, in_srgb, png_bytes
from layered_flux.formats.ora import NOT_XML
from layered_flux.svg.curves import Segment
from layered_flux.svg.fills import Drawing, Gradient, as_drawing, as_gradient
from trainkeel.io import PathLike, atomic_file

NAMESPACES = {
    "xmlns": "http://www.w3.org/2000/svg",
    "xmlns:xlink": "http://www.w3.org/1999/xlink",
    "xmlns:inkscape": "http://www.inkscape.org/namespaces/inkscape",
}
DECIMALS = 2  # Coordinates are written to a hundredth of a pixel.
MIN_PSNR = 32  # The rendered file must match the composite of the layers by this many dB.


def write_svg(design: Design, path: PathLike) -> None:
    """Write a design as an SVG file in sRGB, with one named group for the background and one for each layer.

    Text and shapes in one or two flat colours become paths. A background that is flat or a linear gradient becomes a
    rectangle. Each is rendered and compared with its pixels, and is embedded as an image instead if they differ.

    Args:
        design: The design to write.
        path: The file to write. It is replaced atomically.

    Example:
        >>> import pathlib, tempfile
        >>> from layered_flux import Layer
        >>> square = Layer.at(np.full((20, 20, 4), (200, 0, 0, 255), np.uint8), 5, 5, kind="shape")
        >>> design = Design(np.full((30, 30, 4), 255, np.uint8), (square,))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "design.svg")
        ...     write_svg(design, path)
        ...     '<path fill="#c80000"' in path.read_text()
        True
    """
    width, height = design.size
    root = Element("svg", NAMESPACES, width=str(width), height=str(height), viewBox=f"0 0 {width} {height}")
    background = in_srgb(design.background, design.profile)
    group = _group(root, "background", "Background")
    if gradient := as_gradient(background):
        SubElement(group, "rect", width=str(width), height=str(height), fill=_paint(group, gradient))
    elif background[..., 3].any():
        _add_image(group, background, 0, 0)
    allowance = width * height * 10 ** (-MIN_PSNR / 10)  # The squared error that all paths may have together.
    for index, layer in enumerate(map(trimmed, design.layers)):
        pixels = in_srgb(layer.pixels, design.profile)
        group = _group(root, f"layer-{index}", layer.name)
        drawing = None if layer.kind in ("art", "photo") else as_drawing(pixels)
        if drawing is not None and drawing.error <= allowance:
            allowance -= drawing.error
            _add_paths(group, drawing, layer.box[:2])
        else:
            _add_image(group, pixels, *layer.box[:2])
    indent(root)
    with atomic_file(path) as file:
        ElementTree(root).write(file, "utf-8", xml_declaration=True)


def _group(root: Element, identifier: str, name: str) -> Element:
    """Add a group that editors show as a named layer, and return it."""
    name = NOT_XML.sub(" ", name)
    # Inkscape reads its own attributes as a layer, and Illustrator takes `data-name` for the name.
    labels = {"inkscape:groupmode": "layer", "inkscape:label": name, "data-name": name}
    return SubElement(root, "g", {"id": identifier, **labels})


def _add_paths(group: Element, drawing: Drawing, corner: tuple[int, int]) -> None:
    if drawing.opacity < 1:
        group.set("opacity", f"{drawing.opacity:.3f}")
    for outlines, colour in drawing.fills:
        if outlines:
            data = "".join(_path_data([segment + corner for segment in outline]) for outline in outlines)
            SubElement(group, "path", fill=_hex(colour), d=data)


def _add_image(group: Element, pixels: np.ndarray, x: int, y: int) -> None:
    content = png_bytes(pixels[..., :3] if pixels[..., 3].min() == 255 else pixels)
    place = {"x": str(x), "y": str(y), "width": str(pixels.shape[1]), "height": str(pixels.shape[0])}
    SubElement(group, "image", {**place, "xlink:href": data_url(content)})


def _paint(group: Element, gradient: Gradient) -> str:
    """Return the value of a `fill` attribute. A gradient's definition is added to the group first."""
    if len(gradient.colours) == 1:
        return _hex(gradient.colours[0])
    ends = dict(zip(("x1", "y1", "x2", "y2"), map(_number, (*gradient.start, *gradient.end)), strict=True))
    element = SubElement(SubElement(group, "defs"), "linearGradient", ends, id="fade", gradientUnits="userSpaceOnUse")
    for offset, colour in zip(np.linspace(0, 1, len(gradient.colours)), gradient.colours, strict=True):
        SubElement(element, "stop", {"offset": f"{offset:g}", "stop-color": _hex(colour)})
    return "url(#fade)"


def _path_data(outline: list[Segment]) -> str:
    """Return one closed subpath. Its steps are relative, and taken after rounding so that no error adds up."""
    rounded = [segment.round(DECIMALS) for segment in outline]
    drawn = rounded[:-1] if len(rounded[-1]) == 2 else rounded  # Closing draws the last line.
    steps = [("l" if len(segment) == 2 else "c") + _numbers(segment[1:] - segment[0]) for segment in drawn]
    return f"M{_numbers(rounded[0][0])}{''.join(steps)}z"


def _numbers(values: np.ndarray) -> str:
    return " ".join(map(_number, values.ravel())).replace(" -", "-")


def _number(value: float) -> str:
    """Return a number without trailing zeros or a negative zero."""
    return f"{value:z.{DECIMALS}f}".rstrip("0").rstrip(".")


def _hex(colour: np.ndarray) -> str:
    return "#" + colour.round().astype(np.uint8).tobytes().hex()
