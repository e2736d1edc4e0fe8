"""Layered documents and sample folders, against independent readers and writers."""

import json
import shutil
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pyora
import pytest
from PIL import Image
from psd_tools import PSDImage
from psd_tools.constants import BlendMode, EffectOSType, Tag
from psd_tools.psd import descriptor as psd
from psd_tools.psd import effects_layer, vector
from psd_tools.psd.layer_and_mask import ChannelData
from psd_tools.psd.tagged_blocks import TaggedBlock
from psd_tools.terminology import Unit

import layered_flux as lf
from layered_flux.formats.files import DesignFiles
from tests.layered_flux.conftest import MODEL
from trainkeel import UserError

NAMES = ['<b a="1">&amp;</b>', "标题 ✓", "../x", "", "n" * 300]


@pytest.fixture
def result(designs, run, tmp_path, command):
    """The folder of a 150×90 picture with awkward layer names, in all formats."""
    Image.fromarray(designs[0].image).resize((150, 90)).save(tmp_path / "in.png")
    boxes = [{"box": [10 + 20 * i, 5 + 9 * i, 60 + 20 * i, 50 + 9 * i], "name": name} for i, name in enumerate(NAMES)]
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    options = "--boxes", tmp_path / "boxes.json", "--format", "png,PSD,ora"
    command("decompose", tmp_path / "in.png", "--model", run, "--out", tmp_path, *options)
    return tmp_path / "in"


def pixels(image):
    return np.asarray((image if isinstance(image, Image.Image) else Image.open(image)).convert("RGBA"), int)


def same_where_visible(got, want, tolerance=0):
    assert np.abs(got[..., 3] - want[..., 3].astype(int)).max() <= tolerance
    assert np.abs(got - want.astype(int))[want[..., 3] > 0].max(initial=0) <= tolerance


@pytest.fixture
def magick():
    for path in filter(None, map(shutil.which, ("magick", "convert-im6", "convert"))):  # Others are named convert too.
        if b"PSD" in subprocess.run([path, "-list", "format"], capture_output=True).stdout:
            return path
    pytest.skip("needs ImageMagick")


def test_a_psd_reopens_in_imagemagick(result, magick):
    subprocess.run(
        [magick, "layers.psd", "-delete", "0", "-background", "none", "-flatten", "PNG32:flat.png"],
        cwd=result,
        check=True,
    )
    assert np.abs(pixels(result / "flat.png") - pixels(result / "merged.png")).max() <= 2
    subprocess.run([magick, "layers.psd[3]", "+repage", "PNG32:one.png"], cwd=result, check=True)
    x0, y0, x1, y1 = Image.open(result / "layer_1_rgba.png").getchannel("A").getbbox()
    same_where_visible(pixels(result / "one.png"), pixels(result / "layer_1_rgba.png")[y0:y1, x0:x1])


def test_a_psd_keeps_names_alpha_and_a_preview(result):
    layers = list(PSDImage.open(result / "layers.psd"))
    assert [layer.name for layer in layers] == ["Background", *NAMES[:3], "Layer 4", "n" * 255]
    for index, layer in enumerate(layers[1:]):
        alpha = Image.open(result / f"layer_{index}_rgba.png").getchannel("A")
        assert layer.bbox == alpha.getbbox() and alpha.crop(layer.bbox).getextrema()[0] < 255
        assert np.array_equal(pixels(layer.topil())[..., 3], alpha.crop(layer.bbox))
    assert np.abs(pixels(result / "layers.psd") - pixels(result / "merged.png")).max() <= 2


def test_openraster_reopens_in_pyora(result):
    project = pyora.Project.load(str(result / "layers.ora"))
    assert [layer.name for layer in project.iter_layers] == ["Background", *NAMES[:3], "Layer 4", NAMES[4]]
    assert np.abs(pixels(project.get_image_data(use_original=False)) - pixels(result / "merged.png")).max() <= 2
    first = zipfile.ZipFile(result / "layers.ora").infolist()[0]
    assert (first.filename, first.compress_type) == ("mimetype", zipfile.ZIP_STORED)


def test_merged_is_the_stack_of_the_pngs(result):
    stack = Image.open(result / "background_rgba.png")
    for index in range(len(NAMES)):
        stack = Image.alpha_composite(stack, Image.open(result / f"layer_{index}_rgba.png"))
    assert np.array_equal(pixels(stack), pixels(result / "merged.png"))


@pytest.mark.parametrize("write", [lf.write_psd, lf.write_ora])
def test_documents_read_back(write, designs, tmp_path):
    design = designs[2]
    design = replace(design, layers=(replace(design.layers[0], name="a\x01b"), *design.layers[1:]))
    write(design, path := tmp_path / f"a.{write.__name__[-3:].upper()}")
    back = lf.read_design(path)
    assert back.boxes == design.boxes and np.array_equal(back.background, design.background)
    for got, want in zip(back.layers, design.layers, strict=True):
        same_where_visible(got.pixels, want.pixels, 1)


def test_other_programs_documents_with_groups_opacity_and_hidden_layers(tmp_path, caplog):
    white, red = Image.new("RGBA", (20, 16), "white"), Image.new("RGBA", (8, 6), "red")
    project = pyora.Project.new(20, 16)
    project.add_layer(white, "paper")
    project.add_group("group", opacity=0.5)
    project.add_layer(red, "group/half", offsets=(-2, 3))
    project.add_layer(red, "hidden", visible=False)
    project.add_layer(red, "dark", offsets=(15, 12), composite_op="svg:multiply")
    project.save(str(tmp_path / "a.ora"))
    document = PSDImage.new("RGBA", (20, 16))
    document.create_pixel_layer(white, "paper")
    document.create_group([document.create_pixel_layer(red, "half", 3, -2)], "group").opacity = 128
    document.create_pixel_layer(red, "hidden").visible = False
    document.create_pixel_layer(red, "dark", 12, 15).blend_mode = BlendMode.MULTIPLY
    document.save(tmp_path / "b.psd")
    (tmp_path / "._b.psd").write_bytes(b"\0")
    files = DesignFiles.below(tmp_path, "data.source")
    for design in (files[0], files[1]):
        assert [(x.name, x.box) for x in design.layers] == [("half", (0, 3, 6, 9)), ("dark", (15, 12, 20, 16))]
        assert (design.layers[0].pixels == [255, 0, 0, 128]).all() and (design.background == 255).all()
    assert len(files) == caplog.text.count("'dark' blends by") == 2


def test_a_psd_layers_overlay_and_outer_stroke_are_drawn_with_a_warning(tmp_path, caplog):
    def effect(kind, colour, more=()):
        rgb = psd.Descriptor(zip((b"Rd  ", b"Grn ", b"Bl  "), map(psd.Double, colour), strict=True), classID=b"RGBC")
        fields = {b"enab": psd.Bool(True), b"present": psd.Bool(True), b"Md  ": psd.Enumerated(b"BlnM", b"Nrml")}
        fields |= {b"Opct": psd.UnitFloat(100.0, Unit.Percent), b"Clr ": rgb, **dict(more)}
        return psd.Descriptor(fields, classID=kind)

    stroke = {b"Styl": psd.Enumerated(b"FStl", b"OutF"), b"PntT": psd.Enumerated(b"FrFl", b"SClr")}
    effects = psd.DescriptorBlock2(classID=b"null")
    effects[b"masterFXSwitch"], effects[b"SoFi"] = psd.Bool(True), effect(b"SoFi", (0, 255, 0))
    effects[b"FrFX"] = effect(b"FrFX", (0, 0, 255), stroke | {b"Sz  ": psd.UnitFloat(3.0, Unit.Pixels)})
    document, tag = PSDImage.new("RGBA", (30, 30)), Tag.OBJECT_BASED_EFFECTS_LAYER_INFO
    document.create_pixel_layer(Image.new("RGBA", (30, 30), "white"), "paper")
    square = document.create_pixel_layer(Image.new("RGBA", (10, 10), "red"), "square", 10, 10)
    square.tagged_blocks[tag] = TaggedBlock(key=tag, data=effects)
    document.save(tmp_path / "a.psd")
    design = lf.read_design(tmp_path / "a.psd")
    assert np.abs(np.subtract(design.boxes, [(7, 7, 23, 23)])).max() <= 1
    assert design.image[15, [3, 8, 15]].tolist() == [[255, 255, 255], [0, 0, 255], [0, 255, 0]]
    assert "of the effects of 'square', only strokes and overlays are drawn" in caplog.text


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ('<image w="8" h="8"><layer opacity="0,5" x="nan" name="n" src="a"/></image>', "x='nan' of the layer 'n'"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><image w="8" h="8"/>', "DOCTYPE"),
        ('<image w="8" h="8"><stack><layer src="../a.png"/></stack></image>', "points outside"),
        ('<image w="90000" h="90000"/>', "the limits are"),
        ('<image w="8" h="8"><stack><layer src="a.png"/></stack></image>', "a.png"),
        (" " * 2**23, "larger than the limit"),
    ],
    ids=range(6),
)
def test_bad_openraster_is_refused(stack, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.ora", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("stack.xml", stack)
    with pytest.raises(UserError, match=message):
        lf.read_design(tmp_path / "a.ora")


def test_a_layer_file_is_canvas_sized_or_resized_into_its_box_and_keeps_its_alpha(tmp_path):
    folder = shutil.copytree(MODEL / "sample_000000", tmp_path / "sample")
    Image.new("RGBA", (96, 64), (200, 10, 10, 100)).save(folder / "layer_00.png")
    Image.new("RGBA", (5, 5), (0, 0, 255, 255)).save(folder / "layer_01.png")
    first, second, _ = lf.read_design(folder).layers
    assert first.box == (5, 3, 40, 30) and (first.pixels == (200, 10, 10, 100)).all()
    assert second.box == (35, 20, 90, 60) and (second.pixels == (0, 0, 255, 255)).all()
    (folder / "layer_02.png").unlink()
    with pytest.raises(UserError, match=r"layer_02\.png is missing"):
        DesignFiles.below(tmp_path, "data.source")


def descriptor(kind, fields, block=psd.Descriptor):
    made = block(classID=kind)
    for key, value in fields.items():
        made[key] = psd.Double(value) if isinstance(value, int) else value
    return made


def rgb(red, green, blue):
    return descriptor(b"RGBC", {b"Rd  ": red, b"Grn ": green, b"Bl  ": blue})


def with_blocks(layer, blocks):
    for tag, data in blocks.items():
        layer.tagged_blocks[tag] = TaggedBlock(key=tag, data=data)
    return layer


@pytest.fixture
def paper():
    document = PSDImage.new("RGBA", (32, 32))
    document.create_pixel_layer(Image.new("RGBA", (32, 32), "yellow"), "paper")
    return document


def reread(document, folder):
    document.save(folder / "a.psd")
    return lf.read_design(folder / "a.psd")


def test_a_translucent_group_fades_as_a_whole(paper, tmp_path, caplog):
    squares = [(Image.new("RGBA", (16, 16), name), name, at) for name, at in (("red", 4), ("blue", 12))]
    paper.create_group([paper.create_pixel_layer(*square, square[2]) for square in squares], "pair").opacity = 128
    project = pyora.Project.new(32, 32)
    project.add_layer(Image.new("RGBA", (32, 32), "yellow"), "paper")
    project.add_group("pair", opacity=0.5)
    for image, name, at in squares:
        project.add_layer(image, f"pair/{name}", offsets=(at, at))
    project.save(str(tmp_path / "a.ora"))
    for design in (reread(paper, tmp_path), lf.read_design(tmp_path / "a.ora")):
        assert [(layer.name, layer.box) for layer in design.layers] == [("pair", (4, 4, 28, 28))]
        assert design.image[[5, 15], [5, 15]].tolist() == [[255, 127, 0], [127, 127, 128]]
    assert caplog.text.count("'pair' overlap, so it is read as one layer") == 2


@pytest.mark.parametrize(("style", "colour"), [(1, [255] * 3), (2, [0] * 3), (3, [255, 255, 0]), (4, [10, 160, 60])])
def test_an_artboard_has_its_background_and_cuts_its_layers_off(style, colour, paper, tmp_path):
    board = paper.create_group([paper.create_pixel_layer(Image.new("RGBA", (16, 8), "red"), "logo", 12, 12)], "Board")
    frame = descriptor(b"classFloatRect", {b"Top ": 0, b"Left": 0, b"Btom": 32, b"Rght": 20})
    fields = {b"artboardRect": frame, b"Clr ": rgb(10, 160, 60), b"artboardBackgroundType": psd.Integer(style)}
    with_blocks(board, {Tag.ARTBOARD_DATA1: descriptor(b"artboard", fields, psd.DescriptorBlock)})
    assert reread(paper, tmp_path).image[15, [2, 15, 25]].tolist() == [colour, [255, 0, 0], [255, 255, 0]]


def test_effects_of_older_files_are_drawn_or_named(paper, tmp_path, caplog):
    fields = {b"enab": psd.Bool(True), b"Md  ": psd.Enumerated(b"BlnM", b"Nrml"), b"Clr ": rgb(0, 255, 0)}
    overlay = descriptor(b"SoFi", fields | {b"Opct": psd.UnitFloat(100.0, Unit.Percent)})
    effects = descriptor(b"null", {b"masterFXSwitch": psd.Bool(True), b"SoFi": overlay}, psd.DescriptorBlock2)
    old, oldest = (paper.create_pixel_layer(Image.new("RGBA", (8, 8), "red"), f"at {at}", at, at) for at in (0, 16))
    with_blocks(old, {Tag.OBJECT_BASED_EFFECTS_LAYER_INFO: effects})
    shadow = effects_layer.ShadowInfo(enabled=1)
    with_blocks(oldest, {Tag.EFFECTS_LAYER: effects_layer.EffectsLayer(items={EffectOSType.DROP_SHADOW: shadow})})
    assert reread(paper, tmp_path).image[4, 4].tolist() == [0, 255, 0]
    assert "of the effects of 'at 0'" in caplog.text and "'at 16' are in Photoshop 5's format" in caplog.text


def test_an_outlined_shape_that_was_saved_without_pixels_is_drawn(paper, tmp_path):
    layer = paper.create_pixel_layer(Image.new("RGBA", (1, 1)), "square")
    layer._record.bottom = layer._record.right = 0
    layer._record.flags.pixel_data_irrelevant = True
    for index in range(len(layer._channels)):
        layer._channels[index] = ChannelData()
    knots = [vector.ClosedKnotLinked(p, p, p) for p in ((0.25, 0.25), (0.25, 0.75), (0.75, 0.75), (0.75, 0.25))]
    path = vector.Path([vector.PathFillRule(), vector.InitialFillRule(0), vector.ClosedPath(knots)])
    stroke = {
        b"strokeEnabled": psd.Bool(True),
        b"fillEnabled": psd.Bool(True),
        b"strokeStyleContent": descriptor(b"solidColorLayer", {b"Clr ": rgb(0, 0, 200)}),
        b"strokeStyleLineWidth": 4,
        b"strokeStyleOpacity": 100,
        b"strokeStyleLineAlignment": psd.Enumerated(b"strokeStyleLineAlignment", b"strokeStyleAlignCenter"),
        b"strokeStyleBlendMode": psd.Enumerated(b"BlnM", b"Nrml"),
    }
    blocks = {
        Tag.SOLID_COLOR_SHEET_SETTING: descriptor(b"null", {b"Clr ": rgb(200, 0, 0)}, psd.DescriptorBlock),
        Tag.VECTOR_MASK_SETTING1: vector.VectorMaskSetting(path=path),
        Tag.VECTOR_STROKE_DATA: descriptor(b"strokeStyle", stroke, psd.DescriptorBlock),
    }
    with_blocks(layer, blocks)
    design = reread(paper, tmp_path)
    assert design.layers[0].kind == "shape"
    assert design.image[16, [2, 7, 16]].tolist() == [[255, 255, 0], [0, 0, 200], [200, 0, 0]]
