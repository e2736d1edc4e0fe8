"""Reading the original's LMDB and Omniglot files."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import lsgm_utils as lsgm
from lsgm_utils.original.data_files import read_data
from tests.lsgm_utils.own import SMALL, pictures
from trainkeel import UserError
from trainkeel.vision import DataConfig, open_data, to_pixels

pytestmark = pytest.mark.usefixtures("no_report")


def pixels(images):
    return to_pixels(images.load_batch(np.arange(len(images)))["images"])


def write_lmdb(path, values, first=0):
    with pytest.importorskip("lmdb").open(str(path)) as database, database.begin(write=True) as transaction:
        for index, value in enumerate(values, first):
            transaction.put(str(index).encode(), value)


def encoded(image):
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_lmdb_holds_raw_or_encoded_images_and_works_in_workers(tmp_path, monkeypatch):
    images = pictures(12)
    images[0, 0, 0] = 255, 216, 255  # These are the first bytes of a JPEG file.
    write_lmdb(tmp_path / "train.lmdb", [image.tobytes() for image in images])
    write_lmdb(tmp_path / "validation.lmdb", map(encoded, images[:3]))
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0), reader=read_data)
    assert np.array_equal(pixels(data.train), images) and np.array_equal(pixels(data.test), images[:3])
    monkeypatch.setattr("trainkeel.vision.data.image_set.CACHE_BYTES", 0)
    keys = {"data.source": str(tmp_path), "data.workers": 1, "model.light.hidden": [8]}
    lsgm.train(tmp_path / "run", overrides=SMALL | keys)
    assert lsgm.evaluate(tmp_path / "run", overrides=["eval.samples=0"])["data"].endswith("validation.lmdb")


def test_a_bad_lmdb_is_named(tmp_path):
    write_lmdb(tmp_path / "from-1", [bytes(12)], first=1)
    write_lmdb(tmp_path / "text", [bytes(12), b"hello"])
    write_lmdb(tmp_path / "torn", [bytes(30_000)] * 9)
    os.truncate(tmp_path / "torn" / "data.mdb", 50_000)
    for name, cause in {"from-1": "no key 0", "text": r"text\[1\]", "torn": "cut short"}.items():
        with pytest.raises(UserError, match=cause):
            read_data(tmp_path / name)


def test_omniglot_is_stored_by_columns(tmp_path):
    images = pictures(5, 28, 1)
    columns = np.stack([image[..., 0].flatten("F") / 255 for image in images], 1)
    savemat(file := Path(tmp_path / "chardata.mat"), {"data": columns, "testdata": columns[:, :2], "target": np.eye(2)})
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0), reader=read_data)
    assert np.array_equal(pixels(data.train), images) and np.array_equal(pixels(data.test), images[:2])
    for arrays, cause in (
        ({"data": columns.T}, "expected .784, N"),
        ({"data": 9 * columns}, "outside 0 to 1"),
        ({"x": 1}, "only: x"),
    ):
        savemat(file, arrays)
        with pytest.raises(UserError, match=cause):
            read_data(file)
