"""The config, the held-out split, the fingerprint, crops and flips."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from trainkeel.vision import DataConfig, open_data, open_images
from trainkeel.vision.data import image_set
from trainkeel.vision.sources.store import uniform

SEEDS = np.arange(2**63, 2**63 + 200, dtype=np.uint64)


def names(images):
    return {images.item_name(index) for index in range(len(images))}


def levels(batch):
    return np.moveaxis((batch + 1) * 127.5, -3, -1).round()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("image_size", size) for size in (0, -8, 10**6, (8,), (8, 0), "big", 2.5)],
        *[("intensity_range", limits) for limits in ((1, 1), (0, np.inf), (np.nan, 1), (1,))],
        *[("eval_fraction", share) for share in (-0.1, 1, np.nan)],
        *[("channels", 0), ("crop", "centre"), ("workers", -1), ("source", "")],
    ],
)
def test_impossible_values_are_refused_by_key(key, value, refused):
    refused(f"data.{key}=", DataConfig, **{key: value})


def test_random_numbers_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert uniform(np.array([1234567]), 3)[0].tolist() == [(value >> 11) / 2**53 for value in published]


def test_new_files_move_none_across_the_split(put, tmp_path):
    config = DataConfig(source=str(tmp_path), eval_fraction=0.25)
    for index in range(0, 120, 2):
        put(f"{index}.png", index)
    before = open_data(config)
    for index in range(1, 120, 2):
        put(f"{index}.png", index)
    after = open_data(config)
    assert names(before.train) < names(after.train) and names(before.validation) < names(after.validation)
    assert not names(after.train) & names(after.validation) and 20 <= len(after.validation) <= 40
    assert after.validation.name == f"{tmp_path} (held-out 25%)" and after.test is after.validation


def test_tiny_sets():
    two = np.zeros((2, 4, 4), np.uint8)
    for fraction in (1e-9, 0.999999):
        data = open_data(DataConfig(eval_fraction=fraction), two)
        assert (len(data.train), len(data.validation)) == (1, 1)
    for data in (open_data(DataConfig(eval_fraction=0), two), open_data(DataConfig(), two[:1])):
        assert data.validation.name == data.test.name == "train" and len(data.validation) == len(data.train)


def test_eval_source_is_labelled_by_name(put, tmp_path, refused):
    for name in ("a/cat/1.png", "a/dog/1.png", "b/dog/1.png"):
        put(name, 0)
    config = DataConfig(source=str(tmp_path / "a"), eval_source=str(tmp_path / "b"))
    data = open_data(config)
    assert len(data.train) == 2 and data.validation.labels.tolist() == data.test.labels.tolist() == [1]
    assert open_images(tmp_path / "b", classes=()).labels is None
    put("b/cats/1.png", 0)
    refused("'cats' is not a training class; did you mean cat", open_data, config)


def test_fingerprint(put, tmp_path, rng):
    def fingerprint(source):
        return open_data(DataConfig(eval_fraction=0), source).fingerprint

    put("a/x/1.png", 0)
    put("a/y/2.png", 0)
    seen = [fingerprint(tmp_path / "a")]
    assert fingerprint(shutil.copytree(tmp_path / "a", tmp_path / "b")) == seen[0]
    put("a/x/1.png", rng.integers(0, 256, (4, 4), np.uint8))
    put("b/dataset.json", '{"labels": [["x/1.png", "y"], ["y/2.png", "x"]]}')
    values = np.zeros((9, 4, 4), np.uint8)
    seen += [fingerprint(tmp_path / "a"), fingerprint(tmp_path / "b"), fingerprint(values)]
    values[5, 1, 1] = 1
    assert len({*seen, fingerprint(values)}) == 5


def test_center_crop_and_no_crop(rng, pixels):
    image = rng.integers(0, 256, (1, 45, 75, 3), np.uint8)
    halved = Image.fromarray(image[0]).resize((37, 22), Image.BOX).resize((18, 11), Image.BOX)
    square = np.asarray(halved.resize((13, 8), Image.BICUBIC))[:, 2:10]
    np.testing.assert_array_equal(pixels(open_images(image, DataConfig(image_size=8, crop="random")))[0], square)
    wide = np.asarray(halved.resize((16, 10), Image.BICUBIC))[2:8]
    np.testing.assert_array_equal(pixels(open_images(image, DataConfig(image_size=(6, 16))))[0], wide)
    whole = halved.resize((8, 8), Image.BICUBIC)
    np.testing.assert_array_equal(pixels(open_images(image, DataConfig(image_size=8, crop="none")))[0], whole)
    assert (pixels(open_images(np.full((1, 1, 10**6), 9, np.uint8), DataConfig(image_size=256))) == 9).all()


def test_random_crops_cover_every_zoom_and_side(rng):
    image = rng.integers(0, 256, (15, 15), np.uint8)
    possible = {}
    for side in (8, 9, 10):
        zoomed = np.asarray(Image.fromarray(image).resize((side, side), Image.BICUBIC))
        for top, left, step in np.ndindex(side - 7, side - 7, 2):
            possible[zoomed[top : top + 8, left : left + 8][:, :: 1 - 2 * step].tobytes()] = side, top, left, step
    train = open_data(DataConfig(image_size=8, crop="random", flip=True), image[None]).train
    batch = train.load_batch(np.zeros(600, int), np.arange(600, dtype=np.uint64))["images"]
    assert {possible[crop.astype(np.uint8).tobytes()] for crop in levels(batch)} == set(possible.values())


def test_flips_follow_the_seed_alone_and_leave_the_source_alone(rng):
    values = rng.normal(size=(200, 1, 4, 6)).astype(np.float32)
    data = open_data(DataConfig(flip=True, eval_fraction=0), values)
    rows = np.arange(200)
    plain = data.train.load_batch(rows)["images"]
    flipped = data.train.load_batch(rows, SEEDS)["images"]
    mirrored = (flipped == plain[..., ::-1]).all(axis=(1, 2, 3))
    assert 80 < mirrored.sum() < 120 and (flipped[~mirrored] == plain[~mirrored]).all()
    np.testing.assert_array_equal(data.train.load_batch(rows[::-3], SEEDS[::-3])["images"], flipped[::-3])
    np.testing.assert_array_equal(data.validation.load_batch(rows, SEEDS)["images"], plain)


def test_ten_crop(rng):
    image = rng.integers(0, 256, (22, 22, 3), np.uint8)
    crops = levels(open_images(image[None], DataConfig(image_size=20)).ten_crop([0]))[0]
    for five, view in ((crops[:5], image), (crops[5:], image[:, ::-1])):
        expected = [view[:20, :20], view[:20, 2:], view[2:, :20], view[2:, 2:], view[1:21, 1:21]]
        np.testing.assert_array_equal(five, expected)


@pytest.mark.parametrize("crop", ["center", "random", "none"])
def test_kept_and_streamed_images_are_the_same(crop, put, tmp_path, rng, monkeypatch):
    put("a.jpg", rng.integers(0, 256, (70, 90, 3), np.uint8))
    put("b.png", rng.integers(0, 256, (35, 34), np.uint8))
    put("c.png", rng.integers(0, 65536, (5, 50), np.uint16))
    config = DataConfig(source=str(tmp_path), eval_fraction=0, image_size=(8, 12), crop=crop, flip=True)
    kept = open_data(config)
    monkeypatch.setattr(image_set, "CACHE_BYTES", 0)
    streamed = open_data(replace(kept.config, workers="auto"))
    assert kept.config.workers == 0 < streamed.config.workers
    rows = np.arange(30) % 3
    for seeds in (None, SEEDS[:30]):
        np.testing.assert_array_equal(*(data.train.load_batch(rows, seeds)["images"] for data in (kept, streamed)))
    np.testing.assert_array_equal(kept.train.ten_crop(rows[:3]), streamed.train.ten_crop(rows[:3]))


def test_a_large_jpeg_decoded_smaller_stays_close(put, rng, pixels):
    photo = Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).resize((2048, 2048), Image.BICUBIC)
    path, config = put("a.jpg", photo), DataConfig(image_size=32)
    whole = open_images(np.asarray(Image.open(path))[None], config)
    np.testing.assert_allclose(pixels(open_images(path, config)), pixels(whole), atol=4)
