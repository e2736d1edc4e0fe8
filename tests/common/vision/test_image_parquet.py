"""Parquet shards and metadata tables, laid out as `datasets` 5.2 writes them."""

import io
import json
import logging
import multiprocessing
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from trainkeel.vision import DataConfig, open_data, open_images
from trainkeel.vision.data import image_set
from trainkeel.vision.sources import parquet, parquet_groups

CLASSES = ("zebra", "ant", "moth")
IMAGES = np.random.default_rng(0).integers(0, 256, (24, 6, 6, 3), np.uint8)
IMAGES[3] = IMAGES[1]  # Dictionary encoding stores these two once.
LABELS = np.arange(24) % 3
CLASS_LABEL = {"names": CLASSES, "_type": "ClassLabel"}


def png(values):
    file = io.BytesIO()
    Image.fromarray(values).save(file, "PNG")
    return file.getvalue()


def cells(images):
    return [{"bytes": png(values), "path": "x.png"} for values in images]


@pytest.fixture
def shard(tmp_path):
    """Write some rows of IMAGES and LABELS, or the given columns, as a shard."""

    def write(name="x.parquet", rows=slice(None), columns=None, features=None, **options):
        table = pa.table(columns or {"image": cells(IMAGES[rows]), "label": LABELS[rows]})
        features = {"image": {"_type": "Image"}, "label": CLASS_LABEL} if features is None else features
        if features:
            table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, **{"compression": "none", "use_dictionary": False, "row_group_size": 5} | options)
        return path

    return write


@pytest.fixture
def streamed(monkeypatch):
    """Read batch by batch, as for a large source."""
    monkeypatch.setattr(image_set, "CACHE_BYTES", 0)
    monkeypatch.setattr(parquet_groups, "KEPT_BYTES", 1500)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": True},
        {"compression": "snappy", "use_dictionary": True},
        {"compression": "zstd", "data_page_version": "2.0"},
        {"column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}},
        {"row_group_size": 100, "data_page_size": 1, "write_batch_size": 2},
    ],
)
def test_rows_in_any_order(shard, streamed, rng, options):
    path = shard(**options)
    before = path.read_bytes()
    images, order = open_images(path), rng.permutation(24)
    batch = images.load_batch(order)
    np.testing.assert_allclose(batch["images"], IMAGES[order].transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    assert batch["labels"].tolist() == LABELS[order].tolist() and images.classes == CLASSES
    assert images.item_name(17) == "x.parquet/17"
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize("dictionary", [False, True])
def test_uncompressed_images_are_read_without_their_row_group(shard, streamed, pixels, monkeypatch, dictionary):
    images = open_images(shard(use_dictionary=dictionary))
    monkeypatch.delattr(pq, "ParquetFile")
    assert (pixels(images) == IMAGES).all()


def test_unpacked_groups_are_bounded(shard, streamed, pixels, monkeypatch, caplog):
    monkeypatch.setattr(parquet, "SLOW_GROUP_BYTES", 100)
    images = open_images(shard(compression="snappy"))
    size = len(pickle.dumps(images))
    pixels(images)
    assert 0 < sum(len(image) for group in images._store._unpacked._groups.values() for image in group) <= 1500
    assert len(pickle.dumps(images)) == size and "compressed in row groups" in caplog.text


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(shard, streamed, tmp_path, method):
    shard("a.parquet", slice(12))
    shard("b.parquet", slice(12, 24), compression="snappy")
    images = open_images(tmp_path)
    expected = images.load_batch(np.arange(24))["images"]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert (pool.apply_async(images.load_batch, [np.arange(24)]).get(60)["images"] == expected).all()


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        ("train-00000-of-00002-9a.parquet", "train-00001-of-00002-0f.parquet", "validation-00000-of-00001-1c.parquet"),
        ("default/train/0000.parquet", "default/train/0001.parquet", "default/test/0000.parquet"),
        ("my train1.PARQUET", "my train2.PARQUET", "Val.parquet"),
    ],
)
def test_a_downloaded_folder(shard, put, pixels, tmp_path, names):
    for name, rows in zip(names, (slice(9), slice(9, 20), slice(20, 24)), strict=True):
        shard(name, rows)
    put("README.md", "A data set.")
    put(".cache/huggingface/x.parquet", "")
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0))
    assert (pixels(data.train) == IMAGES[:20]).all() and (pixels(data.test) == IMAGES[20:]).all()
    assert data.classes == CLASSES and data.test.labels.tolist() == LABELS[20:].tolist()


def test_other_splits_and_patterns(shard, put, pixels, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    shard("data/train-00000-of-00001.parquet", slice(10))
    shard("data/train_extra-00000-of-00001.parquet", slice(10, 12))
    shard("data/validation-00000-of-00001.parquet", slice(12, 20))
    shard("data/test-00000-of-00001.parquet", columns={"image": cells(IMAGES[20:]), "label": [-1] * 4})
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0))
    assert len(data.train) == 10 and len(data.test) == 4 and data.test.labels is None
    assert "validation is not used" in caplog.text and "train_extra is not used" in caplog.text
    data = open_data(DataConfig(source=str(tmp_path), eval_source=f"{tmp_path}/data/validation-*.parquet"))
    assert (pixels(data.validation) == IMAGES[12:20]).all()
    assert len(open_images(f"{tmp_path}/data/{{train,validation}}-*")) == 18 and "joins the splits" in caplog.text
    put("preview.png", 7)
    assert len(open_images(tmp_path)) == 1 and "holds images and Parquet shards" in caplog.text


def test_the_fingerprint_follows_the_rows_and_not_the_files(shard, pixels, tmp_path):
    def opened(source):
        return open_data(DataConfig(source=str(source), eval_fraction=0.25))

    whole = opened(shard())
    shard("parts/a.parquet", slice(7), compression="zstd")
    shard("parts/b.parquet", slice(7, 24))
    parts = opened(tmp_path / "parts")
    assert parts.fingerprint == whole.fingerprint and (pixels(parts.validation) == pixels(whole.validation)).all()
    edited = IMAGES.copy()
    edited[int(whole.train.item_name(9).partition("/")[2]), 0, 0, 0] ^= 1
    others = [
        shard("a.parquet", columns={"image": cells(edited), "label": LABELS}),
        shard("b.parquet", columns={"image": cells(IMAGES), "label": LABELS[::-1]}),
        shard("c.parquet", features={"label": CLASS_LABEL | {"names": ["a", "b", "c"]}}),
    ]
    assert whole.fingerprint not in {opened(path).fingerprint for path in others}


def test_a_shard_that_changes_under_a_run(shard, streamed, pixels, refused):
    images = open_images(shard())
    shard(rows=slice(None, None, -1))
    refused(r"x.parquet, row 0 has changed", pixels, images)


@pytest.mark.parametrize(
    ("columns", "features", "classes", "labels"),
    [
        ({"Label": ["b", "a"]}, {}, ("a", "b"), [1, 0]),
        ({"class": pa.array(["b", "a"]).dictionary_encode()}, {}, ("a", "b"), [1, 0]),
        ({"label": [1.0, 0.0], "mask": [b"1", b"2"]}, {}, ("0", "1"), [1, 0]),
        ({"species": [2, 0]}, {"species": CLASS_LABEL}, CLASSES, [2, 0]),
        ({"coarse_label": [0, 0], "fine_label": [2, 1]}, {"fine_label": CLASS_LABEL}, CLASSES, [2, 1]),
        ({"artist": [0, 0], "genre": [2, 1]}, {"artist": CLASS_LABEL, "genre": CLASS_LABEL}, (), None),
        ({"labels": [[0, 1], [2]]}, {"labels": [CLASS_LABEL]}, (), None),
    ],
)
def test_columns(shard, pixels, caplog, columns, features, classes, labels):
    encoded = pa.array([png(values) for values in IMAGES[:2]], pa.large_binary())
    images = open_images(shard(columns=columns | {"img": encoded}, features=features))
    assert (pixels(images) == IMAGES[:2]).all() and images.classes == classes
    assert images.labels.tolist() == labels if labels else "no labels are used" in caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "x.parquet has no column of encoded images, only text"),
        ({"left": cells(IMAGES[:1]), "right": cells(IMAGES[:1])}, "columns left, right may hold the images"),
        ({"image": [*cells(IMAGES[:6]), {"bytes": None, "path": "a.png"}]}, "x.parquet, row 6 holds no image"),
        ({"image": [*cells(IMAGES[:1]), None]}, "x.parquet, row 1 holds no image"),
        ({"image": [png(IMAGES[0]), b"no picture"]}, "x.parquet, row 1"),
        ({"image": pa.array([], pa.binary())}, "x.parquet holds no images"),
        ({"image": cells(IMAGES[:2]), "label": [0, None]}, "row 1 has no label, unlike others"),
        ({"image": cells(IMAGES[:2]), "label": [0, -1]}, "row 1 has no label, unlike others"),
        ({"image": cells(IMAGES[:2]), "label": [0, 3]}, "row 1: its label 3 is not a class from 0 to 2"),
        ({"image": cells(IMAGES[:2]), "label": [0, 0.5]}, "row 1: its label 0.5 is not a class"),
    ],
)
def test_bad_rows(shard, refused, columns, message):
    refused(message, open_images, shard(columns=columns))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "only 2 of the 3 shards"),
        (["train-00000-of-00001-aa", "train-00000-of-00001-bb"], "two versions"),
        (["train-00000-of-00001", "train-00001-of-00002"], "two versions"),
        (["small/train-00000-of-00001", "large/train-00000-of-00001"], "several data sets; name one, such as .*small"),
        (["test", "validation"], "unclear which of test.parquet, validation.parquet"),
        (["train", "more"], "unclear which of more.parquet, train.parquet"),
    ],
)
def test_bad_folders(shard, refused, tmp_path, names, message):
    for name in names:
        shard(f"{name}.parquet", slice(2))
    refused(message, open_images, tmp_path)


def test_bad_files(shard, put, refused, tmp_path, monkeypatch):
    path = shard("a/1.parquet")
    shard("a/2.parquet", features={"label": CLASS_LABEL | {"names": CLASSES[::-1]}})
    refused("2.parquet has other class names than .*1.parquet", open_images, tmp_path / "a")
    refused("cut.parquet cannot be read as a Parquet file", open_images, put("cut.parquet", path.read_bytes()[:-50]))
    refused("git lfs pull", open_images, put("lfs.parquet", "version https://git-lfs.github.com/spec/v1\n"))
    monkeypatch.setattr(parquet_groups, "MAX_GROUP_BYTES", 500)
    refused("1.parquet: row group 0 is larger than the limit", open_images, path)
    repeated = shard(columns={"image": cells(IMAGES[:1]) * 9}, use_dictionary=True, row_group_size=9)
    refused("x.parquet: row group 0 is larger than the limit", open_images, repeated)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    refused("is not installed; for the extra parquet", open_images, path)


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("metadata.csv", 'image_file_name,label,text\n"im/é, 0.png",b,"a ""x"",\nb"\nim/1.png,a,\n'),
        ("metadata.jsonl", '{"file_name":"im\\/\\u00e9, 0.png","label":"b"}\n{"file_name":"im\\/1.png","label":"a"}\n'),
    ],
)
def test_metadata_tables_as_datasets_writes_them(put, tmp_path, table, text):
    put("im/é, 0.png", 0)
    put("im/1.png", 1)
    put(table, text)
    images = open_images(tmp_path)
    assert images.classes == ("a", "b") and images.labels.tolist() == [0, 1]
