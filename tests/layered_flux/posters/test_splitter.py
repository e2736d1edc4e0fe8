"""The built-in splitter, with its shipped weights, on posters that Pillow draws here and not our generator."""

import io
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import layered_flux as lf
from layered_flux.evaluation.layer_scores import compare
from layered_flux.posters import matting
from layered_flux.posters.network_inputs import crop_of, cues_of
from layered_flux.posters.splitter import WEIGHTS
from tests.processes import ROOT
from trainkeel.errors import UserError

SIZE = 480, 400


def drawn(kind, colour, paint):
    """A layer in one colour, from a function that draws on a canvas of three times the size."""
    mask = Image.new("L", (3 * SIZE[0], 3 * SIZE[1]))
    paint(ImageDraw.Draw(mask))
    picture = Image.new("RGBA", SIZE, colour[:3])
    picture.putalpha(mask.reduce(3).point(lambda value: round(value * (*colour, 255)[3] / 255)))
    return lf.Layer.at(np.asarray(picture), 0, 0, kind=kind).tightened()


def words(text, x, y, size, colour):
    font = ImageFont.load_default(3 * size)
    return drawn("text", colour, lambda draw: draw.text((3 * x, 3 * y), text, 255, font, anchor="mm"))


def with_shadow(layer):
    body = Image.fromarray(layer.on_canvas(SIZE))
    shadow = Image.new("RGBA", SIZE)
    shadow.putalpha(body.getchannel("A").rotate(0, translate=(4, 7)).filter(ImageFilter.GaussianBlur(6)))
    shadow.putalpha(shadow.getchannel("A").point(lambda value: value // 2))
    return lf.Layer.at(np.asarray(Image.alpha_composite(shadow, body)), 0, 0, kind=layer.kind).tightened()


def background(name):
    y, x = np.mgrid[: SIZE[1], : SIZE[0]]
    colours = {
        "flat": lambda: np.full((*x.shape, 3), (244, 236, 220)),
        "gradient": lambda: (250, 220, 170) - (x + 2 * y)[..., None] * (0.02, 0.06, 0.01),
        "checks": lambda: np.where(((x // 20 + y // 20) % 2)[..., None], (240, 240, 250), (205, 215, 240)),
        "photo": lambda: skimage.data.coffee()[:, 60:540],
    }[name]()
    return np.dstack([colours, np.full(x.shape, 255)]).round().astype(np.uint8)


def poster(name):
    disc = drawn("shape", (20, 90, 110), lambda draw: draw.ellipse((360, 270, 1080, 990), 255))
    label = drawn("shape", (210, 60, 40), lambda draw: draw.rounded_rectangle((420, 870, 1320, 1080), 60, 255))
    texts = words("Harbour Days", 240, 45, 54, (40, 30, 30)), words("Saturday at noon", 290, 325, 30, (255, 255, 255))
    return lf.Design(background(name), (disc, label, *texts))


@pytest.fixture(scope="module")
def splitter():
    return lf.load_splitter()


@pytest.mark.parametrize("name", ["flat", "gradient", "checks"])
def test_layers_and_what_they_hid_come_back(splitter, name):
    truth = poster(name)
    result = splitter.decompose(truth.image, truth.boxes)
    score = compare(truth, result, True)
    assert min(layer.alpha_iou for layer in score.layers) > 0.97
    assert min(layer.layer_psnr for layer in score.layers) > 30 and score.background_psnr > 40
    assert score.layers[0].hidden_psnr > 28  # The disc goes on under the label.
    assert [layer.kind for layer in result.layers] == ["shape", "shape", "text", "text"]
    assert not any(layer.doubt for layer in result.layers)


def test_jpeg_and_loose_boxes_cost_little(splitter):
    truth = poster("gradient")
    Image.fromarray(truth.image).save(file := io.BytesIO(), "JPEG", quality=80)
    loose = [np.add(box, (-7, -4, 9, 6)).tolist() for box in truth.boxes]
    score = compare(truth, splitter.decompose(Image.open(file), loose), True)
    assert all(layer.good for layer in score.layers) and score.background_psnr > 38


def test_boxes_kinds_and_order_are_found(splitter):
    truth = poster("gradient")
    result = splitter.decompose(truth.image)
    score = compare(truth, result, False)
    assert score.predicted == 4 and all(layer.good for layer in score.layers) and score.order == (True,) * 3
    assert [result.layers[layer.partner].kind for layer in score.layers] == ["shape", "shape", "text", "text"]


def test_a_shadow_goes_with_its_layer(splitter):
    card = with_shadow(drawn("shape", (30, 110, 200), lambda d: d.rounded_rectangle((300, 240, 1140, 900), 50, 255)))
    truth = lf.Design(background("gradient"), (card,))
    score = compare(truth, splitter.decompose(truth.image, truth.boxes), True)
    assert score.layers[0].layer_psnr > 35 and score.background_psnr > 42


def test_a_translucent_panel_is_lifted_off_a_photograph(splitter):
    panel = drawn("shape", (255, 255, 255, 170), lambda draw: draw.rectangle((240, 210, 1199, 989), 255))
    truth = lf.Design(background("photo"), (panel,))
    result = splitter.decompose(truth.image, truth.boxes)
    assert np.median(result.layers[0].pixels[..., 3]) == pytest.approx(170, abs=12)
    assert compare(truth, result, True).background_psnr > 23  # A blend from the sides has about 14.


def test_an_inpainter_fills_a_photograph_and_nothing_else():
    truth = lf.Design(
        background("photo"), (drawn("shape", (0, 40, 250), lambda d: d.ellipse((450, 300, 900, 750), 255)),)
    )
    splitter = lf.load_splitter(lambda image, mask: np.full_like(image, 7))
    behind = splitter.decompose(truth.image, truth.boxes).background[..., :3]
    assert (behind[150:200, 200:250] == 7).all() and (behind[:60] == truth.image[:60]).all()
    splitter.inpainter = lambda image, mask: image / 255
    with pytest.raises(UserError, match="the inpainter must return uint8"):
        splitter.decompose(truth.image, truth.boxes)


def test_a_box_around_nothing_is_flagged(splitter):
    (layer,) = splitter.decompose(background("flat"), [(100, 100, 300, 200)], names=["Logo"]).layers
    assert layer.doubt and layer.name == "Logo"


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (300, 200)])
def test_a_blank_picture_is_its_own_background(splitter, shape):
    pixels = np.full((*shape, 3), 200, np.uint8)
    result = splitter.decompose(pixels)
    assert not result.layers and (result.background[..., :3] == pixels).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_boxes_on_any_picture_give_one_layer_each(splitter, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([8, 9, 17, 60, 130], 2)
    pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8) if seed % 2 else poster("checks").image
    height, width = pixels.shape[:2]
    corners = rng.integers((width, height), size=(3, 2))
    boxes = [(0, 0, width, height), *np.hstack([corners, corners + rng.choice([1, 3, 40, 500], (3, 2))]).tolist()]
    kinds = rng.choice(["", "text", "shape", "art", "photo"], 4).tolist()
    result = splitter.decompose(pixels, boxes, kinds=kinds)
    assert result.size == (width, height) and len(result.layers) == 4
    assert all(layer.kind == kind for layer, kind in zip(result.layers, kinds, strict=True) if kind)


def test_bad_arguments_are_named(splitter):
    pixels = background("flat")
    for options, message in [
        ({"boxes": [(900, 0, 950, 9)]}, "box 1: .* lies outside"),
        ({"boxes": [(0, 0, 9, 9)], "names": []}, "0 names for 1 boxes"),
        ({"boxes": [(0, 0, 9, 9)], "kinds": ["logo"]}, "not 'logo'"),
        ({"names": ["Title"]}, "need boxes"),
    ]:
        with pytest.raises(UserError, match=message):
            splitter.decompose(pixels, **options)
    with pytest.raises(UserError, match="is 1×1; one with layers needs at least 8"):
        splitter.decompose(pixels[:1, :1], [(0, 0, 1, 1)])


def test_the_example_comes_apart_without_fluxs_libraries(tmp_path):
    code = (
        "import sys, layered_flux as lf; lf.decompose(sys.argv[1], out=sys.argv[2], formats='psd');"
        "assert not {'diffusers', 'transformers', 'peft'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, ROOT / "examples" / "poster.jpg", tmp_path], check=True)
    names = sorted(layer.name.split()[0] for layer in lf.read_design(tmp_path / "poster" / "layers.psd").layers)
    assert names == ["Art", "Shape", "Shape", "Shape", "Text", "Text", "Text", "Text"]


def test_the_weights_stay_small():
    assert WEIGHTS.stat().st_size < 10**7


@torch.inference_mode()
def test_the_fine_stage_in_strips_equals_one_pass_over_the_whole_crop(monkeypatch):
    picture, network = skimage.data.coffee()[:171, :413], lf.load_splitter().networks.matting
    crop = crop_of(picture, np.zeros((171, 413), np.uint8), (20, 10, 400, 160), (0, 0, 413, 171))
    coarse = network.coarse(torch.from_numpy(cues_of(crop))[None])
    monkeypatch.setattr(matting, "CERTAIN", np.inf)
    in_strips = matting._sharpened(network, crop, coarse)
    monkeypatch.setattr(matting, "_strips", lambda logits: [(0, 0, 413, 171)])
    torch.testing.assert_close(in_strips, matting._sharpened(network, crop, coarse), atol=1e-3, rtol=0)


def test_strips_join_uncertain_tiles_and_skip_certain_ones():
    logits = np.full((170, 570), -9.0)
    logits[5, :400] = logits[79, 569] = logits[165, 100] = 0
    assert matting._strips(logits) == [(0, 0, 320, 80), (320, 0, 400, 80), (560, 0, 570, 80), (80, 160, 160, 170)]
