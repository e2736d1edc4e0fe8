"""Folders, zip archives and tar shards, with their labels."""

import io
import json
import logging
import multiprocessing
import shutil
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trainkeel.vision import DataConfig, open_data, open_images
from trainkeel.vision.data import image_set
from trainkeel.vision.data.splits import open_run_data


def names(images):
    return [images.item_name(index) for index in range(len(images))]


def grey(level):
    file = io.BytesIO()
    Image.new("L", (4, 4), level).save(file, "png")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_class_folders_with_clutter_and_links(put, tmp_path, pixels, caplog):
    caplog.set_level(logging.INFO)
    put("set/dog/deep/1.PNG", 30)
    put("set/cat/1.png", np.full((4, 4, 3), (1, 2, 3), np.uint8))
    put("elsewhere/1.png", 50)
    for name in (".DS_Store", "cat/._1.png", "cat/Thumbs.db", "__MACOSX/cat/1.png", ".git/a.png", "cat/notes.txt"):
        put(f"set/{name}", "not an image")
    (tmp_path / "set/owl").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/cat/above").symlink_to(tmp_path)
    images = open_images(tmp_path / "set")
    assert names(images) == ["cat/1.png", "dog/deep/1.PNG", "owl/1.png"]
    assert images.classes == ("cat", "dog", "owl") and images.labels.tolist() == [0, 1, 2]
    assert pixels(images)[:, 0, 0].tolist() == [[1, 2, 3], [30] * 3, [50] * 3]
    assert "skipped 1 other file(s), such as cat/notes.txt" in caplog.text


def test_folders_that_are_not_classes(put, tmp_path, caplog, refused):
    for name in ("a/cat/1.png", "a/2.png", "b/train/x/1.png", "b/val/x/1.png", "c/all/x/1.png", "c/all/y/1.png"):
        put(name, 0)
    mixed = open_images(tmp_path / "a")
    assert mixed.labels is None and mixed.classes == () and "2.png lie outside the class folders" in caplog.text
    assert mixed.load_batch([0, 1])["labels"].tolist() == [-1, -1]
    refused("splits, not classes.*b/train", open_images, tmp_path / "b")
    assert open_images(tmp_path / "c").classes == ("x", "y")


def test_mistakes_in_a_folder(put, tmp_path, rng, refused, monkeypatch):
    (tmp_path / "photos").mkdir()
    folder = DataConfig(source=str(tmp_path / "photos"), image_size=4)
    refused("photos holds no images", open_data, folder)
    refused("data.source=.*did you mean .*photos/a", open_data, DataConfig(source=str(tmp_path / "fotos/a")))
    refused("did you mean fashion-mnist", open_data, DataConfig(source="fashion_mnist"))
    put("photos/a.png", 0)
    whole = put("photos/b.jpg", rng.integers(0, 256, (64, 64), np.uint8)).read_bytes()
    refused("a.png is 4×4, b.jpg is 64×64.*data.image_size", open_images, tmp_path / "photos")
    put("photos/b.jpg", whole[:-900])
    refused("photos/b.jpg.*truncated", open_data, folder)
    monkeypatch.setattr(image_set, "CACHE_BYTES", 0)
    refused("photos/b.jpg.*truncated", open_images(folder.source, folder).load_batch, [1])
    put("photos/b.jpg", "")
    refused("photos/b.jpg", open_data, folder)
    put("photos/c.HEIC", "")
    refused("c.HEIC.*convert", open_data, folder)


@pytest.mark.parametrize(
    ("rows", "encoding", "labels", "classes"),
    [
        ([["x/é.png", 2], ["x/B.png", 0]], "utf-8", [0, 2], ("0", "1", "2")),
        ([["x\\e\u0301.png", "1"], ["./x/b.PNG", 0.0]], "utf-16", [0, 1], ("0", "1")),
        ({"x/é.png": "cat", "x/B.png": "dog"}, "cp1252", [1, 0], ("cat", "dog")),
        (None, "utf-8-sig", None, ()),
    ],
)
def test_dataset_json(rows, encoding, labels, classes, put, tmp_path):
    put("x/B.png", 0)
    put("x/é.png", 0)
    put("dataset.json", json.dumps({"labels": rows}, ensure_ascii=False).encode(encoding))
    images = open_images(tmp_path)
    assert (labels and images.labels.tolist(), images.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": []}', "no label for a.png"),
        ('{"labels": [["a.png", 0], ["a.png", 1]]}', "label 2: a.png has two classes"),
        ('{"labels": [["a.png", 0.5]]}', "not a whole number"),
        ('{"labels": [["a.png", [0.5, 1]]]}', "neither a class number"),
        ('{"labels": [["a.png", 1000000000]]}', "not between 0 and"),
        ('{"labels": [["a.png"]]}', "label 1"),
        ('{"labels":\n[', "line 2"),
        ("{}", "expected"),
    ],
)
def test_bad_dataset_json(text, message, put, tmp_path, refused):
    put("a.png", 0)
    put("dataset.json", text)
    refused(f"dataset.json.*{message}", open_images, tmp_path)


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_kaggle_layout(separator, encoding, put, tmp_path, refused):
    inner = "ILSVRC/Data/CLS-LOC/val"
    for name in ("val_1.JPEG", "val_2.JPEG"):
        put(f"kaggle/{inner}/{name}", 0)
    rows = "ImageId,PredictionString\r\nval_2,n01 1 2 3 4 n01 5 6 7 8\r\n\r\nval_1,n03 1 2 3 4\r\n"
    put("kaggle/LOC_val_solution.csv", rows.replace(",", separator).encode(encoding))
    put("kaggle/LOC_synset_mapping.txt", "n01 tench, Tinca\nn02 goldfish\nn03 shark\n".encode(encoding))
    archive = shutil.make_archive(tmp_path / "kaggle", "zip", tmp_path / "kaggle")
    for root in (tmp_path / "kaggle", archive):
        images = open_images(f"{root}/{inner}")
        assert images.labels.tolist() == [2, 0] and images.classes == ("n01", "n02", "n03")
    put(f"kaggle/{inner}/val_3.JPEG", 0)
    refused("no label for val_3.JPEG", open_images, tmp_path / "kaggle" / inner)


def test_a_zip_equals_its_folder_and_stays_untouched(put, tmp_path, pixels, refused):
    files = {f"pets/{'cé'[index % 2]}/{index}.png": grey(index) for index in range(20)}
    for name, content in files.items():
        put(name, content)
    from_a_mac = {unicodedata.normalize("NFD", name): content for name, content in files.items()}
    archive = write_zip(tmp_path / "pets.zip", {**from_a_mac, "__MACOSX/pets/._0.png": b""})
    before = archive.read_bytes()
    expected = open_data(DataConfig(source=str(tmp_path / "pets"), eval_fraction=0.3))
    for source in (archive, archive / "pets"):
        data = open_data(DataConfig(source=str(source), eval_fraction=0.3))
        assert (data.fingerprint, data.classes) == (expected.fingerprint, ("c", "é"))
        np.testing.assert_array_equal(pixels(data.validation), pixels(expected.validation))
    assert archive.read_bytes() == before
    refused("did you mean pets", open_images, archive / "pest")
    refused("outside the archive", open_images, write_zip(tmp_path / "bad.zip", {"../a.png": grey(0)}))
    refused("cut.zip cannot be read", open_images, put("cut.zip", before[:200]))


def test_shards(tmp_path, pixels, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tar("s-09.tar", {"a.cls": b"2\n", "a.png": grey(1), "a.mask.png": grey(9), "a.txt": b"caption"})
    write_tar("s-10.tar", {"./a.json": b'{"label": 0}', "./a.PNG": grey(2), "./._a.PNG": b""})
    for source in (tmp_path, "s-{09..10}.tar", "s-{09,10}.tar", f"{tmp_path}/s-*.tar"):
        images = open_images(source)
        assert names(images) == ["s-09.tar/a.png", "s-10.tar/a.PNG"]
        assert images.labels.tolist() == [2, 0] and pixels(images)[:, 0, 0, 0].tolist() == [1, 2]
    refused("no file matches s-11.tar", open_images, "s-{09..11}.tar")
    refused("from 1 to", open_images, "s-{0..99999999999}.tar")
    refused("from 1 to", open_images, "s-{a,{0..9999}{0..9999}}.tar")
    refused("braces do not match", open_images, "s-{0..1.tar")
    assert open_images(write_tar("plain.tar", {"x/1.png": grey(0), "y/1.png": grey(0)})).classes == ("x", "y")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"a.pkl": b""}, "a.pkl is a pickle"),
        ({"a.pth.gz": b""}, "is a pickle"),
        ({"../b.png": b""}, "outside the archive"),
        ({"b.png": b"", "b.cls": b"1"}, "a.png has no label"),
        ({"b.png": b"text"}, "s.tar/b.png cannot be read"),
    ],
)
def test_bad_shards(extra, message, tmp_path, refused):
    refused(message, open_images, write_tar(tmp_path / "s.tar", {"a.png": grey(0), **extra}))


@pytest.mark.parametrize("length", [540, 1024, 1100])
def test_a_cut_shard_is_not_taken_for_a_short_one(length, put, tmp_path, refused):
    whole = write_tar(tmp_path / "s.tar", {"a.png": grey(0), "b.png": grey(0)}).read_bytes()
    refused("s.tar", open_images, put("s.tar", whole[:length]))


def test_large_sets_load_in_spawned_workers(tmp_path, put, monkeypatch):
    monkeypatch.setattr(image_set, "CACHE_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    files = {f"{level}.png": grey(level) for level in (0, 255)}
    stack = np.stack([np.full((4, 4), level, np.uint8) for level in (0, 255)])
    sources = [write_zip("a.zip", files), write_tar("a.tar", files), put("a.npy", stack).name]
    opened = [open_data(DataConfig(source=source, eval_fraction=0)) for source in sources]
    assert all(data.config.workers >= 1 for data in opened)
    monkeypatch.chdir(Path.cwd().parent)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for data in opened:
            assert pool.apply(data.train.load_batch, ([1, 0],))["images"][:, 0, 0, 0].tolist() == [1, -1]


def labelled(images):
    return {name.partition("/")[2]: images.classes[images.labels[i]] for i, name in enumerate(names(images))}


def test_dots_in_a_shard_s_names_keep_each_label_with_its_image(tmp_path, refused, caplog):
    expected = {"shot_0.25.png": "a", "shot_0.50.png": "b", "shot_0.png": "c", "shot_0.50.1.png": "d"}
    members = {name: grey(0) for name in [*expected, "shot_0.25.mask.png"]}
    members |= {name.replace("png", "cls"): label.encode() for name, label in expected.items()}
    members["shot_0.50.1.meta.json"] = b'{"label": "%s"}' % members.pop("shot_0.50.1.cls")
    assert labelled(open_images(write_tar(tmp_path / "a.tar", members))) == expected
    assert "1 image(s) such as shot_0.25.mask.png are left out" in caplog.text
    views = {"1.left.png": grey(0), "1.right.png": grey(0), "1.output.cls": b"x", "1.meta.json": b'{"label": 3}'}
    assert labelled(open_images(write_tar(tmp_path / "b.tar", views))) == {"1.left.png": "x", "1.right.png": "x"}
    astray = {"s.1.png": grey(0), "s.1.cls": b"0", "s.2.png": grey(0), "s.3.cls": b"1"}
    refused("s.3.cls is a label, but no image has its name", open_images, write_tar(tmp_path / "c.tar", astray))


def test_a_run_that_began_with_one_label_for_dotted_names_keeps_them(tmp_path, caplog):
    members = {"s.1.png": grey(0), "s.1.cls": b"a", "s.2.png": grey(9), "s.2.cls": b"b"}
    config = DataConfig(source=str(write_tar(tmp_path / "a.tar", members)), eval_fraction=0)
    write_tar(tmp_path / "a.tar", members | {"s.2.cls": b"a"})  # The labels that version 0.1 gave the real shard.
    began = {"data.source": open_data(config).fingerprint}
    write_tar(tmp_path / "a.tar", members)
    assert open_data(config).classes == ("a", "b")
    assert open_run_data(config, None, None, began).classes == ("a",) and "as when this run began" in caplog.text


def test_a_label_file_that_mixes_encodings_is_named(tmp_path, refused):
    mixed = "größe".encode() + "größe".encode("cp1252")
    shard = write_tar(tmp_path / "a.tar", {"1.png": grey(0), "1.cls": mixed})
    refused(r"a\.tar/1\.cls, line 1: the byte 0xF6", open_images, shard)
    archive = write_zip(tmp_path / "a.zip", {"1.png": grey(0), "metadata.csv": b"file_name,label\n1.png," + mixed})
    refused(r"a\.zip/metadata\.csv, line 2: the byte 0xF6", open_images, archive)


def test_what_an_archive_hides_is_named(tmp_path, caplog):
    write_tar(tmp_path / "a.tar", {"1.png": grey(0), "metadata.csv": b"file_name,label\n1.png,cat"})
    with tarfile.open(tmp_path / "a.tar", "a") as tar:
        info = tarfile.TarInfo("1.png")
        info.size = len(grey(9))
        tar.addfile(info, io.BytesIO(grey(9)))
    with zipfile.ZipFile(write_zip(tmp_path / "a.zip", {"1.png": grey(0)}), "a") as archive, pytest.warns(UserWarning):
        archive.writestr("1.png", grey(9))
    for name in ("a.tar", "a.zip"):
        assert len(open_images(tmp_path / name)) == 1
        assert f"{name} holds 1 name(s) more than once, such as 1.png" in caplog.text
    assert "metadata.csv is not read inside a tar archive" in caplog.text


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": 'file_name,text,label\na/1.png,"one,\ntwo",dog\na/2.png,,cat\nb/1.png,,dog\n'},
        {"Metadata.CSV": "Pets\r\n\r\nLabel; File_Name\r\ndog; a\\1.png\r\n;\r\ncat;./a/2.PNG\r\ndog;b/1.png;"},
        {
            "a/metadata.jsonl": '{"file_name": "1.png", "label": "dog"}\n\n{"file_name": "2.png", "label": "cat"}',
            "b/metadata.csv": '"file_name"\t"class"\n"1.png"\t"dog"',
        },
    ],
)
def test_labels_of_a_metadata_table(tables, put, tmp_path):
    files = {name: grey(0) for name in ("a/1.png", "a/2.png", "b/1.png")} | tables
    for name, content in files.items():
        put(f"pets/{name}", content)
    archive = write_zip(tmp_path / "pets.zip", {f"pets/{name}": content for name, content in files.items()})
    for source in (tmp_path / "pets", archive):
        images = open_images(source)
        assert (images.classes, images.labels.tolist()) == (("cat", "dog"), [1, 0, 1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,cat", "has no label for b.png"),
        ("a.png,cat\nb.png,", "has no label for b.png"),
        ("a.png,cat\nb.png,cat\na.png,dog", "line 4: a.png has two classes"),
        ("a.png,cat\nb.png,shark, white", "line 3 has 3 cells"),
        ("a.png,cat\n,dog", "line 3: file_name must name an image"),
    ],
)
def test_a_bad_metadata_table(rows, message, put, tmp_path, refused):
    put("a.png", 0)
    put("b.png", 0)
    put("metadata.csv", f"file_name,label\n{rows}")
    refused(f"metadata.csv.*{message}", open_images, tmp_path)


def test_a_table_of_captions_leaves_the_class_folders_and_splits_stay_refused(put, tmp_path, caplog, refused):
    for name in ("pets/cat/1.png", "pets/dog/1.png", "all/train/1.png", "all/test/1.png"):
        put(name, 0)
    put("pets/metadata.csv", "file_name,text\ncat/1.png,a cat\ndog/1.png,a dog")
    assert open_images(tmp_path / "pets").classes == ("cat", "dog") and "metadata.csv is not used" in caplog.text
    put("all/metadata.csv", "file_name,label\ntrain/1.png,cat\ntest/1.png,dog")
    refused("splits, not classes", open_images, tmp_path / "all")
