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
from psd_tools.constants import BlendMode, Tag
from psd_tools.psd import descriptor as psd
from psd_tools.psd.tagged_blocks import TaggedBlock
from psd_tools.terminology import Unit

import layered_flux as lf
from layered_flux.data.files import DesignFiles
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
