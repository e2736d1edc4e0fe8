"""SVG files, as an independent renderer draws them."""

import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import resvg_py
from PIL import Image
from scipy import ndimage

import layered_flux as lf
from tests.layered_flux.stand_in import SIZE, drawn, poster, words


@pytest.fixture
def written(tmp_path):
    """Write a design, check that it renders as its stack, and return the groups."""

    def write(design, decibels=35):
        lf.write_svg(design, path := tmp_path / "a.svg")
        image = Image.open(io.BytesIO(bytes(resvg_py.svg_to_bytes(svg_path=str(path))))).convert("RGBA")
        error = np.square((np.asarray(image, float) - design.merged)[..., :3] / 255).mean()
        assert image.size == design.size and error < 10 ** (-decibels / 10)
        return list(ElementTree.parse(path).getroot())

    return write


def tags(group):
    return [child.tag.partition("}")[2] for child in group]


def steps(group):
    return "".join(re.findall("[Mlc]", group[0].get("d")))


def with_layer(layer):
    return replace(poster(), layers=(layer,))


def test_a_flat_design_becomes_a_few_lines_and_curves(written):
    background, panel, title, disc = written(poster())
    assert (tags(background), background[0].get("fill")) == (["rect"], "#faf0dc")
    assert (steps(panel), panel[0].get("fill")) == ("Mlll", "#142878")
    assert steps(title).count("M") == 12 and len(steps(title)) < 200  # Nine letters, a dot and two holes.
    assert "c" in steps(disc) and len(steps(disc)) <= 12


def test_edges_between_pixels_and_opacity_are_kept(written):
    layer = drawn(lambda pen: pen.rectangle((81, 82, 1198, 439), (0, 0, 0, 153)), "shape")
    _, group = written(with_layer(layer), 45)
    numbers = np.array(re.findall(r"-?[\d.]+", group[0].get("d")), float).reshape(-1, 2)
    corners = numbers.cumsum(0)
    assert [*corners.min(0), *corners.max(0)] == pytest.approx([20.25, 20.5, 299.75, 110], abs=0.15)
    assert float(group.get("opacity")) == pytest.approx(0.6)


def test_outlined_and_small_text_become_paths(written):
    outlined = words("Sale", (100, 100), 400, "yellow", stroke_width=16, stroke_fill="navy")
    _, group, small = written(replace(poster(), layers=(outlined, words("Doors at eight", (80, 800), 64, "black"))))
    assert [path.get("fill") for path in group] == ["#000080", "#ffff00"] and tags(small) == ["path"]


@pytest.mark.parametrize("change", ["gradient", "shadow", "details", "photo"])
def test_what_a_path_would_not_reproduce_stays_an_image(change, written):
    layer = poster().layers[0].within((0, 0, *SIZE))
    pixels = layer.pixels.copy()
    if change == "gradient":
        pixels[..., 1] = np.linspace(40, 90, SIZE[0])
    elif change == "shadow":
        pixels[..., 3] = np.maximum(pixels[..., 3], ndimage.gaussian_filter(np.roll(pixels[..., 3] // 2, 6, 0), 5))
    elif change == "details":
        pixels[50:54, 50:54, :3], pixels[50:54, 90:94, :3] = (255, 0, 0), (0, 255, 0)
    _, group = written(with_layer(replace(layer, pixels=pixels, kind="photo" if change == "photo" else "shape")), 50)
    assert tags(group) == ["image"]


def test_a_graded_background_is_a_rectangle_unless_something_is_left_in_it(written):
    rows, columns = np.mgrid[: SIZE[1], : SIZE[0]]
    times = ((2 * rows + columns) / 800)[..., None]
    background = ((250, 120, 20, 255) + times * (-200, 30, 180, 0)).round().astype(np.uint8)
    (group,) = written(lf.Design(background, ()), 45)
    assert tags(group) == ["defs", "rect"] and len(group[0][0]) == 2
    background[100:103, 100:103, :3] = 0
    assert tags(written(lf.Design(background, ()))[0]) == ["image"]


def test_names_stay_text_and_empty_and_tiny_layers_keep_their_place(written):
    name = '"><script>&amp;\x01'
    layers = (
        lf.Layer.at(np.zeros((1, 1, 4), np.uint8), 0, 0, name),
        lf.Layer.at(np.full((1, 1, 4), 255, np.uint8), 0, 0),
    )
    _, empty, dot = written(lf.Design(np.full((1, 1, 4), (9, 9, 9, 255), np.uint8), layers), 32)
    assert (empty.get("data-name"), len(empty), len(dot)) == ('"><script>&amp; ', 0, 1)
