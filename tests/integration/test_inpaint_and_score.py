"""`inpaint` and `score` are one mechanism, so each test runs on both image packages."""

import csv

import numpy as np
import PIL.Image
import pytest

import lsgm_utils as lsgm
import tokenizer_train as tt
from lsgm_utils.__main__ import main as lsgm_main
from tokenizer_train.__main__ import main as tokenizer_main
from trainkeel.errors import UserError

SIDE = 8
IMAGES = np.random.default_rng(0).integers(100, 140, (120, SIDE, SIDE), dtype=np.uint8)
HOLE = np.zeros((SIDE, SIDE), bool)
HOLE[1:5, :4] = True
SHORT = {"run.steps": 3, "eval.shown": 0}


@pytest.fixture(scope="module", params=[tt, lsgm], ids=["tokenizer", "lsgm"])
def package(request):
    return request.param


@pytest.fixture(scope="module")
def prior(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    np.save(folder / "images.npy", IMAGES)
    data = {"source": str(folder / "images.npy"), "image_size": SIDE, "eval_fraction": 0.4}
    light = {} if package is tt else {"model.decoder_dist": "dl"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainkeel.training.loop.write_report", lambda folders: None)
        package.train(folder / "first", preset="tiny", overrides=SHORT | light | {"data": data})
        package.train_prior(folder / "first", folder / "prior", overrides=SHORT)
    return folder / "prior"


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr("lsgm_utils.models.completion.STEPS", 3)


@pytest.fixture
def main(package):
    return lambda *words: (tokenizer_main if package is tt else lsgm_main)(list(map(str, words)))


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path)
    return path


def test_known_pixels_are_kept_and_hidden_ones_are_never_read(package, prior):
    filled = package.inpaint(prior, source=IMAGES[:3], mask=HOLE, completions=2)["images"]
    assert filled.shape == (3, 2, SIDE, SIDE, 1)
    np.testing.assert_array_equal(filled[:, 1, ~HOLE, 0], IMAGES[:3, ~HOLE])
    assert (filled[:, 0] != filled[:, 1]).any()
    blanked = np.where(HOLE, 255, IMAGES[:3]).astype(np.uint8)
    np.testing.assert_array_equal(package.inpaint(prior, source=blanked, mask=HOLE, completions=2)["images"], filled)
    assert (package.inpaint(prior, source=IMAGES[:3], mask=HOLE, completions=2, seed=1)["images"] != filled).any()


def test_a_mask_means_the_same_however_it_is_saved(package, prior, tmp_path):
    right = np.indices((SIDE, SIDE))[1] >= SIDE // 2
    cut_out = np.zeros((SIDE, SIDE, 4), np.uint8)
    cut_out[~right, 3] = 255
    masks = [
        right,
        np.stack([right, right]).astype(np.float32),
        save(tmp_path / "bits.png", right),
        save(tmp_path / "ones.png", right.astype(np.uint8)),
        save(tmp_path / "colour.jpg", np.dstack([right * np.uint8(255)] * 3)),
        save(tmp_path / "transparent.png", cut_out),
    ]
    expected = package.inpaint(prior, source=IMAGES[:2], mask="right", completions=1)["images"]
    for mask in masks:
        np.testing.assert_array_equal(
            package.inpaint(prior, source=IMAGES[:2], mask=mask, completions=1)["images"], expected
        )


def test_whole_pictures_find_their_masks_by_name(prior, main, tmp_path):
    sizes, rng = {"a": (13, 21), "trip/b": (5, 9)}, np.random.default_rng(0)
    pictures = {name: rng.integers(256, size=size, dtype=np.uint8) for name, size in sizes.items()}
    holes = {name: np.indices(size).sum(0) % 7 < 3 for name, size in sizes.items()}
    for name in sizes:
        save(tmp_path / f"photos/{name}.bmp", pictures[name])
        save(tmp_path / f"masks/{name}.png", holes[name])
    words = ["inpaint", prior, "--source", tmp_path / "photos", "--mask", tmp_path / "masks", "--completions", 2]
    assert main(*words, "--full-size", "--out", tmp_path / "out") == 0
    for name, hole in holes.items():
        filled = np.asarray(PIL.Image.open(tmp_path / f"out/{name}-2.png"))
        np.testing.assert_array_equal(filled[~hole], pictures[name][~hole])
        assert (filled[hole] != pictures[name][hole]).mean() > 0.9
    assert main(*words, "--out", tmp_path / "sheet.png") == 0
    assert PIL.Image.open(tmp_path / "sheet.png").size == (4 * (SIDE + 2) + 2, 2 * (SIDE + 2) + 2)
    assert main(*words, "--out", tmp_path / "filled.npz") == 0
    stored = np.load(tmp_path / "filled.npz")
    assert stored["arr_0"].shape == (2, 2, SIDE, SIDE, 1) and stored["names"].tolist() == ["a.bmp", "trip/b.bmp"]


def test_inpaint_refuses_before_it_writes(package, prior, tmp_path):
    photos = save(tmp_path / "photos/a.png", IMAGES[0]).parent
    save(tmp_path / "masks/b.png", HOLE)
    for arguments, message in [
        ({"mask": np.zeros_like(HOLE)}, "marks no pixel"),
        ({"mask": np.ones_like(HOLE)}, "marks 100.0% of the pixels"),
        ({"mask": np.arange(SIDE**2).reshape(SIDE, SIDE) > 0}, "marks 98.4% of the pixels"),
        ({"mask": HOLE[:5]}, r"is 5×8, but a\.png is 8×8"),
        ({"mask": np.stack([HOLE] * 3)}, "3 masks for 1 pictures"),
        ({"mask": tmp_path / "masks"}, r"has no mask for a\.png"),
        ({"mask": "upper"}, "--mask upper: expected a file"),
        ({"mask": IMAGES[0]}, "is largely grey"),
        ({"mask": "top", "completions": 0}, "--completions must be from 1"),
        ({"mask": "top", "full_size": True}, "--out must name a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            package.inpaint(prior, tmp_path / "out.png", source=photos, **arguments)
    with pytest.raises(UserError, match="but no prior"):
        package.inpaint(prior.with_name("first"), tmp_path / "out.png", source=photos, mask="top")
    mask = save(tmp_path / "mask.png", HOLE)
    with pytest.raises(UserError, match=r"mask\.png"):
        package.inpaint(prior, mask, source=photos, mask=mask)
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize("stage", ["first", "prior"])
def test_an_odd_picture_gets_the_smallest_p_value(package, prior, main, stage, tmp_path):
    fresh = np.random.default_rng(1).integers(100, 140, (5, SIDE, SIDE), dtype=np.uint8)
    for number, image in enumerate(fresh):
        save(tmp_path / f"photos/{number}.png", image)
    save(tmp_path / "photos/=odd.png", (np.indices((SIDE, SIDE)).sum(0) % 2 * 255).astype(np.uint8))
    run = prior.with_name(stage)
    assert main("score", run, "--source", tmp_path / "photos", "--out", tmp_path / "scores.csv") == 0
    rows = {row["name"]: row for row in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())}
    results = package.score(run, source=tmp_path / "photos")
    assert len(rows) == 6 and results["most_unusual"][0] == "=odd.png"
    assert float(rows["'=odd.png"]["p_value"]) == pytest.approx(1 / (results["reference_images"] + 1))
    assert ("nll" in rows["0.png"]) == (stage == "prior" or package is lsgm)
    sheet = np.asarray(PIL.Image.open(tmp_path / "scores-unusual.png"))
    assert sheet[2, 2:6, 0].tolist() == [0, 255, 0, 255]


def test_scores_agree_with_the_other_commands(package, prior):
    scores = package.score(prior, split="validation")["scores"]
    psnr = package.reconstruct(prior, split="validation")["psnr"]
    assert -10 * np.log10(scores["mse"]).mean() == pytest.approx(psnr, abs=0.01)
    assert package.score(prior, source=np.full_like(IMAGES[:1], 120))["unusual"] == 1  # A blank image.
    # The reference images' own p-values are evenly spread.
    count = len(scores["p_value"])
    np.testing.assert_allclose(np.sort(scores["p_value"]), np.arange(2, count + 2) / (count + 1))
    evaluated = package.evaluate(prior, split="validation", overrides=["eval.samples=0"])
    expected = evaluated["bits_per_image"] * np.log(2) if package is tt else evaluated["nelbo"]
    assert scores["nll"].mean() == pytest.approx(expected, rel=0.01)


def test_score_needs_images_that_were_held_out(package, prior, tmp_path, caplog):
    with pytest.raises(UserError, match=r"trained on all of .*--reference"):
        data = {"source": str(prior.with_name("images.npy")), "image_size": SIDE, "eval_fraction": 0}
        package.train(tmp_path / "run", preset="tiny", overrides=SHORT | {"data": data})
        package.score(tmp_path / "run", source=IMAGES[:2])
    np.save(tmp_path / "new.npy", 255 - IMAGES)
    with pytest.raises(UserError, match=r"data\.source would replace the held-out images"):
        package.score(prior, overrides={"data.source": str(tmp_path / "new.npy")})
    assert package.score(tmp_path / "run", source=IMAGES[:2], reference=IMAGES[2:9])["reference_images"] == 7
    assert "no p-value is below 0.05" in caplog.text
