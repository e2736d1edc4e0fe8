import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import layered_flux as lf
from layered_flux.decomposition.requests import folder_names, named_boxes, read_boxes, read_requests
from layered_flux.designs.detail import with_detail
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import on_grey, read_rgba
from layered_flux.evaluation.published_scores import mean_scores, score_design
from trainkeel import UserError

BOXES = [[4, 4, 30, 28], [20, 10, 44, 40]]


def poster(size=(300, 200)):
    image = Image.linear_gradient("L").resize(size).point(lambda v: 150 + v // 3).convert("RGB")
    draw = ImageDraw.Draw(image)
    draw.ellipse((20, 30, 119, 129), "navy")
    draw.rectangle((200, 150, 299, 179), "red")  # It touches the border.
    return image


def one_corner(image):
    return [{"box": [0, 0, image.width // 2, image.height // 2], "name": "corner"}]


def meta(folder):
    return json.loads((folder / "inference_meta.json").read_text())


@pytest.fixture(scope="module")
def model(run):
    return lf.load_model(run)


@pytest.mark.parametrize("which", ["run", "imported"])
def test_any_size_gives_the_background_and_one_layer_for_each_box_in_place(which, request, tmp_path):
    poster((1366, 768)).save(tmp_path / "wide.jpg")
    boxes, few = [[700, 400, 1366, 768], [100, 50, 400, 300]], ["sampling.steps=2"]
    lf.decompose(tmp_path / "wide.jpg", request.getfixturevalue(which), tmp_path, boxes=boxes, overrides=few)
    names = {"origin", "whole_image_rgba", "background_rgba", "layer_0_rgba", "layer_1_rgba", "merged"}
    assert {path.stem for path in tmp_path.glob("wide/*.png")} == names | {"contact_sheet"}
    assert {Image.open(tmp_path / f"wide/{name}.png").size for name in names} == {(1366, 768)}
    slots = meta(tmp_path / "wide")["boxes"]
    assert slots[:2] == [[0, 0, 1366, 768]] * 2 and meta(tmp_path / "wide")["num_layers"] == 4
    for index, (box, slot) in enumerate(zip(boxes, slots[2:], strict=True)):
        x0, y0, x1, y1 = Image.open(tmp_path / f"wide/layer_{index}_rgba.png").getchannel("A").getbbox()
        assert slot[0] <= x0 < x1 <= slot[2] and slot[1] <= y0 < y1 <= slot[3]
        assert all(0 <= sign * (a - b) < 342 for sign, a, b in zip((1, 1, -1, -1), box, slot, strict=True))


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (17, 9)])
def test_odd_sizes(model, size):
    design = model.decompose(Image.new("RGB", size, "red"), [(0, 0, *size), (-5, -5, 1, 1)])
    assert design.size == size and len(design.layers) == 2


def test_scaling_down_and_back_keeps_place_and_detail():
    """With the true layers in place of a model's."""
    design = lf.DesignGenerator(lf.SynthConfig(text=1, tries=50), 192)[0]
    frame = Frame(design.size, 50, 4)
    small = frame.design(design)
    pairs = zip(small.layers, design.boxes, strict=True)
    layers = tuple(frame.restore(layer.on_canvas(small.size), frame.reach(box)) for layer, box in pairs)
    blurred = lf.Design(frame.restore(small.background, (0, 0, 192, 192)).pixels, layers)
    before, after = (
        mean_scores(score_design(design, x, design.boxes))
        for x in (blurred, with_detail(blurred, design.image, frame.scaled))
    )
    assert 0.7 < before["Mask IoU"] < after["Mask IoU"]
    assert after["Layer PSNR"] > before["Layer PSNR"] + 3 and after["Composite PSNR"] > 45


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "PNG"), ("P", "gif"), ("CMYK", "tif"), ("I;16", "png"), ("LA", "png"), ("RGBA", "webp")]
)
def test_every_colour_mode_gives_the_result_of_its_rgb(mode, suffix, model, designs, tmp_path):
    grey = Image.fromarray(designs[0].image).convert("L")
    image = Image.fromarray(np.asarray(grey) * np.uint16(257)) if mode == "I;16" else grey.convert(mode)
    if mode.endswith("A"):
        image.paste(0, (0, 0, 9, 48))
        grey.paste(128, (0, 0, 9, 48))
    image.save(path := tmp_path / f"ö x.{suffix}", lossless=True)
    assert np.array_equal(model.decompose(path, BOXES).merged, model.decompose(grey.convert("RGB"), BOXES).merged)


def test_exif_turns_colour_and_alpha_alike(tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8)
    (exif := Image.Exif())[274] = 6
    for suffix in ("png", "tiff"):
        Image.fromarray(np.rot90(upright)).save(tmp_path / f"a.{suffix}", exif=exif)
        assert np.array_equal(read_rgba(tmp_path / f"a.{suffix}"), upright)
    flat = Image.alpha_composite(Image.new("RGBA", (9, 6), (128, 128, 128)), Image.fromarray(upright))
    assert np.abs(on_grey(upright) - np.asarray(flat, int)[..., :3]).max() <= 1


def test_a_batch_goes_on_past_a_failure_and_skips_what_is_done(run, designs, tmp_path, main, capsys):
    rows = [{"sample_or_stem": name, "image": f"{i}.png", "bboxes": BOXES} for i, name in enumerate(["a", "b", "../c"])]
    for index in (0, 2):
        Image.fromarray(designs[0].image).save(tmp_path / f"{index}.png")

    def go(*more):
        (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig")
        status = main(["decompose", f"{tmp_path}/in.jsonl", "--model", str(run), "--out", f"{tmp_path}/out", *more])
        found = json.loads(capsys.readouterr().out)
        return status, found["written"], found["skipped"], found["failed"]

    status, written, _, failed = go()
    assert (status, written, list(failed)) == (1, 2, ["b"]) and "1.png" in failed["b"]
    first, last = (tmp_path / "out" / name for name in ("a", "_._c"))
    assert (first / "merged.png").read_bytes() == (last / "merged.png").read_bytes()
    shutil.copy(tmp_path / "0.png", tmp_path / "1.png")
    assert go() == (0, 1, 2, {})
    rows[0]["bboxes"] = BOXES[:1]
    assert go() == (0, 1, 2, {}) and not (first / "layer_1_rgba.png").exists()
    assert go("--format", "ora", "--start", "2", "--end", "2") == (0, 1, 0, {})
    (first / "merged.png").write_bytes(b"retouched")
    status, written, _, failed = go("sampling.steps=2")
    assert (status, written) == (1, 2) and "your own work" in failed["a"]
    assert (first / "merged.png").read_bytes() == b"retouched" and (tmp_path / "out/b/layers.ora").exists()


def test_proposed_boxes_are_written_and_can_be_edited(run, tmp_path, command):
    poster().save(tmp_path / "p.png")
    words = "decompose", tmp_path, "--model", run, "--out", tmp_path / "out"
    first = command(*words)
    path = tmp_path / "out/p/boxes.json"
    assert [entry["box"] for entry in json.loads(path.read_text())] == [[20, 30, 120, 130], [200, 150, 300, 180]]
    assert command(*words) == first | {"written": 0, "skipped": 1} and first["failed"] == {}
    path.write_text('[{"box": [0, 0, 50, 50], "name": "logo"}]')
    assert command(*words)["written"] == 1 and meta(path.parent)["names"] == ["logo"]
    assert "your own work" in lf.decompose(tmp_path, run, tmp_path / "out", proposer=one_corner)["failed"]["p"]
    path.unlink()
    command(*words, "--proposer", f"{__name__}:one_corner")
    assert read_boxes(path) == [((0, 0, 150, 100), "corner", "")]
    (tmp_path / "b.json").write_text("[[0, 0, 512, 256]]")
    command(*words, "--boxes", tmp_path / "b.json", "--box-size", 1024)
    assert read_boxes(path) == [((0, 0, 150, 50), "Layer 1", "")]
    path.write_text("[[1, 1, 9, 9]]")
    assert "your own work" in lf.decompose(tmp_path, run, tmp_path / "out", boxes=BOXES)["failed"]["p"]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ("[[1, 2, 3]]", "box 1: expected four numbers"),
        ("[[1, 2, 30, 40], [50, 50, 20, 20]]", "box 2: [50, 50, 20, 20] is empty or reversed"),
        ("[[400, 0, 500, 9]]", "outside the picture of 300×200"),
        ("[[0.1, 0.1, 0.5, 0.9]]", "give pixels"),
        ("[[0, 0, NaN, 9]]", "expected four numbers"),
        ('[{"bbox": [0, 0, 9, 9]}]', "the key box is missing"),
        ("[\n[0, 0, 9, 9],]", "line 2: not valid JSON"),
        (json.dumps([[0, 0, 9, 9]] * 51), "51 layers, but model.slots=52 holds 50"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_bad_boxes_are_refused_before_anything_is_written(boxes, message, run, tmp_path, refused):
    poster().save(tmp_path / "p.png")
    (tmp_path / "b.json").write_text(boxes)
    words = "decompose", tmp_path / "p.png", "--model", run, "--out", tmp_path / "out", "--boxes", tmp_path / "b.json"
    assert message in refused(*words) and not (tmp_path / "out").exists()


def test_other_mistakes(run, tmp_path, refused):
    poster().save(picture := tmp_path / "p.png")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "twice.jsonl").write_text('{"image": "a/p.png"}\n{"image": "b/P.jpg"}\n')
    rest = "--model", run, "--out", tmp_path / "out"
    assert "the limits are" in refused("decompose", tmp_path / "huge.png", *rest)
    assert "line 2: the result P is also that of line 1" in refused("decompose", tmp_path / "twice.jsonl", *rest)
    assert "expected any of png,psd,ora" in refused("decompose", picture, *rest, "--format", "pdf")
    assert "cannot change" in refused("decompose", picture, *rest, "optimizer.lr=0.1")
    assert "no effect" in refused("decompose", picture, *rest, "sampling.true_cfg=2")
    assert "layered-flux import" in refused("decompose", picture, "--model", "infer.yaml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_requests_as_people_save_them(tmp_path):
    clean = {"sample_or_stem": "7", "image": "in/é.png", "whole_caption": "Café", "bboxes": [[1, 2, 30, 40]]}
    other = {"Sample_or_stem": 7, "IMAGE": "in\\é.png ", "whole_caption": "Café\0", "bboxes": [[1.0, 2.0, 3e1, 40]]}
    (tmp_path / "in").mkdir()
    (tmp_path / "in/é.png").touch()
    (tmp_path / "a.jsonl").write_text(json.dumps(clean))
    for encoding in ("utf-16", "cp1252"):
        (tmp_path / "b.JSON").write_text(json.dumps([other], indent=1, ensure_ascii=False), encoding, newline="\r\n")
        assert read_requests(tmp_path / "b.JSON") == read_requests(tmp_path / "a.jsonl")


leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3)
keys = st.sampled_from(["box", "name", "kind", "x"])


@given(st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=12))
def test_any_json_is_boxes_or_a_user_error(value):
    try:
        assert all(x0 < x1 and y0 < y1 for (x0, y0, x1, y1), _, _ in named_boxes(value, "file"))
    except UserError as error:
        assert str(error).startswith("file")


@given(
    st.sets(st.text("aA./\\_:\né", min_size=1, max_size=4).map("{}.png".format) | st.text(max_size=300), max_size=6),
    st.randoms(),
)
def test_result_names_are_distinct_and_stay_in_the_folder(paths, rng):
    names = folder_names(sorted(paths), lambda name, index: rng.random() < 0.3)
    assert len({name.casefold() for name in names}) == len(paths)
    assert all(name[0] != "." and not set(name) & set("/\\\0") and len(name.encode()) <= 255 for name in names)


def test_no_earlier_work_is_lost(run, command, refused, tmp_path):
    picture, options = tmp_path / "poster.png", ["--model", run, "--out", tmp_path / "out"]
    boxes = tmp_path / "out" / "poster" / "boxes.json"
    poster().save(picture)
    command("decompose", picture, *options)
    boxes.write_text('[{"box": [0, 0, 90, 90], "name": "My logo"}]')
    command("decompose", picture, *options)
    poster().rotate(180).save(picture)
    assert "pass it as --boxes" in refused("decompose", picture, *options)
    (boxes.parent / ".git").mkdir()
    assert ".git is your own work" in refused("decompose", picture, *options, "--boxes", boxes)
    (boxes.parent / ".git").rmdir()
    command("decompose", picture, *options, "--boxes", boxes)
    poster().save(tmp_path / "poster.jpg")
    assert "another picture" in refused("decompose", tmp_path / "poster.jpg", *options)
    assert meta(boxes.parent)["names"] == ["My logo"]


def test_a_result_keeps_its_folder_when_a_namesake_comes_or_goes(run, tmp_path):
    def go(folder):
        found = lf.decompose(tmp_path / folder, run, tmp_path / "out", boxes=BOXES)
        return found["written"], found["skipped"], sorted(path.name for path in (tmp_path / "out").iterdir())

    (tmp_path / "in").mkdir()
    poster((60, 50)).save(tmp_path / "in/a.png")
    assert go("in") == (1, 0, ["a"])
    poster((70, 50)).save(tmp_path / "in/a.jpg")
    assert go("in") == (1, 1, ["a", "a.jpg"])
    (tmp_path / "in").rename(tmp_path / "moved")
    (tmp_path / "moved/a.png").unlink()
    assert go("moved") == (0, 1, ["a", "a.jpg"])


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.PSD", "", [], "a.PSD is no flat picture"),
        ("a.jsonl", "\n", [], "holds no requests"),
        ("a.jsonl", '{"image": "a.png"}\n{"bboxes": []}', [], "line 2: the key image is missing"),
        ("a.jsonl", '{"image": "a.png", "boxes": []}', [], "did you mean bboxes"),
        ("a.jsonl", '{"image": "a.png"}', ["--start", 2], "past the last request"),
        ("a.png", "", ["--boxes", "absent.json"], "absent.json: No such file"),
        ("a.png", "", ["--image-dir", "."], "is for a JSONL file"),
        ("in/notes.txt", "", [], "holds no images, only other files such as notes.txt"),
    ],
)
def test_files_are_checked_before_the_model_is_opened(name, content, options, message, tmp_path, refused):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    words = "decompose", tmp_path / name.partition("/")[0], "--model", tmp_path / "none", "--out", tmp_path / "out"
    assert message in refused(*words, *options) and not (tmp_path / "out").exists()


def test_a_designers_folder_is_not_refused_as_a_whole(tmp_path, caplog):
    for name in ("a.png", "source.psd", "phone.heic", "b.npy"):
        (tmp_path / name).touch()
    assert [request.image.name for request in read_requests(tmp_path)] == ["a.png", "phone.heic"]
    assert "source.psd is left out" in caplog.text


def test_a_flattened_psd_is_no_blank_design(tmp_path):
    from psd_tools import PSDImage

    PSDImage.frompil(poster()).save(tmp_path / "flat.psd")
    with pytest.raises(UserError, match="no visible layers"):
        lf.read_design(tmp_path / "flat.psd")


def test_a_cmyk_layer_keeps_its_transparency(tmp_path):
    from psd_tools import PSDImage

    document, mask = PSDImage.new("CMYK", (24, 24)), Image.new("L", (16, 16))
    ImageDraw.Draw(mask).ellipse((0, 0, 15, 15), 255)
    document.create_pixel_layer(Image.new("CMYK", (24, 24), (255, 0, 0, 0)))
    layer = document.create_pixel_layer(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), top=4, left=4)
    (layer.update_mask if layer.has_mask() else layer.create_mask)(mask, top=4, left=4)
    document.save(tmp_path / "print.psd")
    assert (lf.read_design(tmp_path / "print.psd").layers[0].pixels[..., 3] == np.asarray(mask)).all()
