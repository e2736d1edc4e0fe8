"""`decompose` without a model, and what its results keep for a designer."""

import io
import json
import struct
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageCms
from psd_tools import PSDImage
from psd_tools.constants import Resource, SheetColorType, Tag

import layered_flux as lf
from layered_flux.designs.detail import with_detail
from layered_flux.formats.samples import write_sample
from tests.layered_flux import stand_in
from tests.processes import python
from tests.processes import run as run_process
from trainkeel import UserError

PANEL, TITLE, DISC = (list(box) for box in stand_in.poster().boxes)


@pytest.fixture
def splitter(monkeypatch):
    return stand_in.install(monkeypatch)


@pytest.fixture
def picture(splitter, tmp_path):
    Image.fromarray(splitter.truth.image).save(tmp_path / "poster.png")
    return tmp_path / "poster.png"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stored(out, name="inference_meta.json"):
    return json.loads((out / "poster" / name).read_text())


def green():
    return lambda image, mask: np.full_like(image, (0, 200, 0))


def floats():
    return lambda image, mask: image / 255


def swapped_profile():
    """sRGB with red and blue exchanged, so that a conversion is easy to see."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def test_without_a_model_boxes_are_found_and_layers_named_by_kind(splitter, picture, out, command):
    first = command("decompose", picture, "--out", out)
    assert first == {"path": str(out), "written": 1, "skipped": 0, "failed": {}, "doubtful": {}}
    assert stored(out)["names"] == ["Shape 1", "Text 1", "Shape 2"]
    assert stored(out, "boxes.json")[1] == {"box": TITLE, "name": "", "kind": "text"}
    assert lf.decompose(picture, out=out)["skipped"] == 1 and len(splitter.images) == 1


def test_edited_boxes_win_and_doubts_are_reported_also_when_skipping(splitter, picture, out, caplog):
    lf.decompose(picture, out=out)
    edited = [{"box": PANEL, "kind": " Photo"}, {"box": TITLE, "name": "Art 1"}, DISC, [5, 200, 30, 230]]
    (out / "poster/boxes.json").write_text(json.dumps(edited))
    (out / "poster/.DS_Store").touch()
    splitter.fingerprint = "second"
    for written in (1, 0):
        found = lf.decompose(picture, out=out, formats="png,psd,ora,svg")
        assert (found["written"], found["doubtful"]) == (written, {"poster": ["Art 2: it is empty"]})
    assert [path.name for path in out.iterdir()] == ["poster"]
    assert caplog.text.count("poster: check Art 2: it is empty") == 1
    assert stored(out)["names"] == ["Photo 1", "Art 1", "Shape 1", "Art 2"]
    assert (stored(out)["kinds"][:2], stored(out)["doubts"]) == (["photo", "text"], ["", "", "", "it is empty"])
    layers = list(PSDImage.open(out / "poster/layers.psd"))
    labels = [layer.tagged_blocks.get_data(Tag.SHEET_COLOR_SETTING) for layer in layers]
    assert [label == SheetColorType.RED for label in labels] == [False] * 4 + [True]


def test_boxes_that_another_model_found_are_found_again(picture, out, run):
    lf.decompose(picture, run, out)
    assert len(stored(out, "boxes.json")) == 2
    lf.decompose(picture, out=out)
    assert [entry["box"] for entry in stored(out, "boxes.json")] == [PANEL, TITLE, DISC]
    lf.decompose(picture, out=out, proposer=lambda image: [DISC])
    assert stored(out)["names"] == ["Shape 1"]


def test_a_layer_that_does_not_give_the_picture_back_is_flagged_and_not_patched(splitter, picture, out):
    found = lf.decompose(picture, out=out, boxes=[PANEL, DISC])  # The panel comes without the title on it.
    assert found["doubtful"] == {"poster": ["Shape 1: it does not add up to the picture"]}
    assert len(Image.open(out / "poster/merged.png").crop(PANEL).getcolors()) == 1


def test_detail_does_not_move_a_missed_element_into_another_layer():
    truth = stand_in.poster()
    without_disc = replace(truth, layers=truth.layers[:2])
    assert np.array_equal(
        with_detail(without_disc, truth.image, (80, 60)).background[150:210, 210:270],
        truth.background[150:210, 210:270],
    )


def test_an_inpainter_is_used_checked_and_part_of_the_digest(picture, out, run, command, refused):
    words = "decompose", picture, "--out", out
    command(*words)
    assert [command(*words, "--inpainter", f"{__name__}:green")["written"] for _ in range(2)] == [1, 0]
    assert Image.open(out / "poster/background_rgba.png").getpixel((0, 0)) == (0, 200, 0, 255)
    assert "must return uint8 pixels [240, 320, 3], not float64" in refused(*words, "--inpainter", f"{__name__}:floats")
    assert "expected module:factory" in refused(*words, "--inpainter", "lama")
    assert "is for the poster splitter" in refused(*words, "--inpainter", f"{__name__}:green", "--model", run)


@pytest.mark.parametrize("option", [["--offload"], ["--checkpoint", "last"], ["sampling.steps=2"]])
def test_options_of_other_models_are_refused(option, picture, out, refused):
    assert "has no effect on the built-in splitter" in refused("decompose", picture, "--out", out, *option)
    assert not out.exists()


def test_other_mistakes(picture, out, run):
    with pytest.raises(UserError, match="needs out"):
        lf.decompose(picture)
    with pytest.raises(UserError, match="box 1: the kind 'txt' is unknown"):
        lf.decompose(picture, out=out, boxes=[{"box": PANEL, "kind": "txt"}])
    with pytest.raises(UserError, match="belongs to the run"):
        lf.decompose(picture, out=run / "checkpoints")


def test_a_text_file_beside_sample_folders_is_passed_over(splitter, tmp_path, out):
    (folder := tmp_path / "designs/poster").mkdir(parents=True)
    write_sample(splitter.truth, folder)
    (folder.parent / "CREDITS.txt").write_text("Ours.")
    assert [layer.kind for layer in lf.read_design(folder).layers] == ["shape", "text", "shape"]
    assert lf.decompose(folder.parent, out=out)["written"] == 1


def test_resolution_and_an_rgb_profile_are_kept_with_the_pictures_own_values(splitter, picture, out):
    Image.open(picture).save(picture, dpi=(300, 150), icc_profile=(profile := swapped_profile()))
    lf.decompose(picture, out=out, formats="png,psd,ora,svg")
    assert np.array_equal(splitter.images[0], splitter.truth.image)
    in_ora = io.BytesIO(zipfile.ZipFile(out / "poster/layers.ora").read("data/layer_1.png"))
    for file in (out / "poster/layer_0_rgba.png", out / "poster/background_rgba.png", in_ora):
        info = Image.open(file).info
        assert info["icc_profile"] == profile and info["dpi"] == pytest.approx((300, 150), abs=0.02)
    content = (out / "poster/layers.psd").read_bytes()
    assert b"8BIM\x03\xed\0\0" + struct.pack(">II2HI2H", 16, 300 << 16, 1, 1, 150 << 16, 1, 1) in content
    assert PSDImage.open(io.BytesIO(content)).image_resources.get_data(Resource.ICC_PROFILE) == profile
    assert 'fill="#dcf0fa"' in (out / "poster/layers.svg").read_text()  # The paper, in sRGB.


@pytest.mark.parametrize(
    ("mode", "pages", "message"),
    [("CMYK", 1, "is in CMYK"), ("I;16", 1, "more than 8 bits"), ("RGB", 2, "only the first is split")],
)
def test_what_a_result_cannot_keep_is_named(mode, pages, message, splitter, tmp_path, out, caplog):
    image = Image.new(mode, stand_in.SIZE)
    image.save(tmp_path / "poster.tif", save_all=True, append_images=[image] * (pages - 1))
    lf.decompose(tmp_path / "poster.tif", out=out)
    assert message in caplog.text and not Image.open(out / "poster/origin.png").info


def test_a_sticker_keeps_its_transparent_background(splitter, picture, out):
    Image.fromarray(replace(splitter.truth, background=np.zeros_like(splitter.truth.background)).merged).save(picture)
    assert lf.decompose(picture, out=out)["doubtful"] == {}
    assert np.abs(np.asarray(Image.open(out / "poster/merged.png"), int) - Image.open(picture))[..., 3].max() <= 8
    assert Image.open(out / "poster/background_rgba.png").getchannel("A").getextrema()[1] <= 8


def test_a_grey_sticker_is_split_on_white_and_leaves_no_trace_of_it(splitter, picture, out):
    disc = stand_in.drawn(lambda pen: pen.ellipse((200, 200, 800, 800), (125, 125, 125)), "shape")
    sticker = disc.on_canvas(stand_in.SIZE).copy()
    sticker[48, 100:150] = 125, 125, 125, 6  # Resampling leaves such a fringe.
    Image.fromarray(sticker).save(picture)
    # The splitter's layer is too large, and has the backdrop's colour along its edge.
    pixels = np.full_like(disc.pixels, 255)
    pixels[disc.pixels[..., 3] == 255] = 125, 125, 125, 255
    splitter.truth = replace(splitter.truth, layers=(replace(disc, pixels=pixels),))
    assert lf.decompose(picture, out=out)["doubtful"] == {}
    assert splitter.images[0][0, 0].tolist() == [255, 255, 255]
    assert Image.open(out / "poster/background_rgba.png").getchannel("A").getextrema() == (0, 0)
    layer, shows = np.asarray(Image.open(out / "poster/layer_0_rgba.png")), sticker[..., 3] > 6
    assert (layer[shows] == sticker[shows]).all() and layer[~shows, 3].max() <= 6


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (3, 500)])
def test_tiny_pictures_are_written_in_all_formats(size, run, tmp_path, out):
    Image.new("RGB", size, "red").save(tmp_path / "poster.png")
    lf.decompose(tmp_path / "poster.png", run, out, boxes=[[0, 0, *size]], formats="png,psd,ora,svg")
    assert PSDImage.open(out / "poster/layers.psd").size == Image.open(out / "poster/merged.png").size == size


def test_ocr_names_text_layers_by_their_words_only_when_asked(picture, out, command):
    pytest.importorskip("rapidocr")
    command("decompose", picture, "--out", out)
    assert stored(out)["names"][1] == "Text 1"
    assert [command("decompose", picture, "--out", out, "--ocr")["written"] for _ in range(2)] == [1, 0]
    assert stored(out)["names"] == ["Shape 1", "Jazz Night", "Shape 2"]


def test_ocr_without_its_extra_says_how_to_install_it(picture, out, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "for the extra ocr" in refused("decompose", picture, "--out", out, "--ocr") and not out.exists()


def test_the_real_splitter_runs_without_the_other_models_libraries(tmp_path, out):
    Image.fromarray(stand_in.poster().image).save(tmp_path / "poster.png")
    script = (
        "import sys; sys.modules.update(diffusers=None, transformers=None, peft=None, rapidocr=None);"
        "from layered_flux.__main__ import main; sys.exit(main())"
    )
    (tmp_path / "boxes.json").write_text(json.dumps([PANEL, TITLE, DISC]))
    run_process(
        python("-c", script, "decompose", tmp_path / "poster.png", "--out", out, "--boxes", tmp_path / "boxes.json")
    )
    assert stored(out)["num_layers"] == 5 and all(stored(out)["kinds"])
