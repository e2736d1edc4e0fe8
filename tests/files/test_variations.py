"""Files as people save them give the clean file's result, or the cause."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import layered_flux as lf
from layered_flux.decomposition.requests import read_boxes, read_requests
from layered_flux.formats.files import DesignFiles
from lsgm_utils.data.latents import open_latents
from mdn_jax.config import DataConfig
from mdn_jax.data.sources import read_source
from mdn_jax.data.tables import read_table
from tests.files.oversized import Config
from tokenizer_train.data.token_files import TokenSet
from trainkeel import UserError, load_config
from trainkeel.vision import DataConfig as ImageConfig
from trainkeel.vision import open_data, open_images
from trainkeel.vision.data import image_set
from trainkeel.vision.sources import arrays

NFD = unicodedata.normalize("NFD", "é")


def pictures(folder, *names):
    folder.mkdir(exist_ok=True)
    for level, name in enumerate(names):
        Image.new("L", (8, 8), level).save(folder / name)
    return folder


@pytest.mark.parametrize("packed", [False, True])
def test_labels_in_any_case_and_encoding_and_what_looks_like_a_slip(packed, tmp_path, caplog):
    folder = pictures(tmp_path / "in", "a.PNG", "b.png", f"{NFD}.png")
    labels = {"a.png": "cat\0", "b.png": "Cat", "é.png": " cat", "gone.png": "cat"}
    (folder / "Dataset.JSON").write_text(json.dumps({"Labels": labels}, indent=1), "utf-16", newline="\r\n")
    images = open_images(shutil.make_archive(folder, "zip", folder) if packed else folder)
    assert (images.labels.tolist(), images.classes) == ([1, 0, 1], ("Cat", "cat"))
    assert (
        "'Cat' and 'cat' are treated as different classes" in caplog.text
        and "not there, such as gone.png" in caplog.text
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: not valid JSON .it is empty"),
        ("[\n[0, 0, 1, 1],]", "line 2: not valid JSON .a comma follows the last item"),
        ("// mine\n[]", "comments are not allowed"),
        ('[{"box": 1, "box": 2}]', "the key 'box' is there twice"),
        ("9" * 5000, "too long a number"),
    ],
    ids=range(5),
)
def test_every_json_reader_names_the_cause(text, cause, tmp_path):
    for name in ("dataset.json", "metadata.json"):
        (pictures(tmp_path, "a.png") / name).write_text(text)
    for read in (open_images, lf.read_design, lambda folder: read_boxes(folder / "metadata.json")):
        with pytest.raises(UserError, match=rf"\.json.*{cause}"):
            read(tmp_path)


def test_a_listing_of_samples_with_numbers_as_text_and_accents_apart(tmp_path):
    pictures(tmp_path / NFD, "whole_image.png", "base_image.png", "layer_00.png", "layer_03.png")
    record = {"sample_dir": "é", "whole_caption": NFD, "layers": [{"layer_idx": 3.0, "box": ["1", "2", "5.0", 6]}]}
    (path := tmp_path / "list.NDJSON").write_text(f"\r\n{json.dumps(record)}\r\n", "utf-8-sig")
    design = DesignFiles.below(path, "data.source")[0]
    assert (design.caption, design.boxes, design.layers[0].pixels[0, 0, 0]) == ("é", [(1, 2, 5, 6)], 3)
    path.write_text(json.dumps(record).replace("3.0", '"n/a"'))
    with pytest.raises(UserError, match="line 1, layer 0: layer_idx must be a whole number"):
        DesignFiles.below(path, "data.source")
    path.write_text('{"image": "é/base_image.png"}', "utf-8")
    assert read_requests(path)[0].image.is_file()
    path.write_text('{"image": "a.png", "prompt": "sale"}')
    with pytest.raises(UserError, match="unknown key prompt; did you mean whole_caption"):
        read_requests(path)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a,b,c\n1,2,3\n#N/A,#N/A,6\n# a remark\n", [[1, 2, 3], [np.nan, np.nan, 6]]),
        ("NA,NA,3\n4,5,6\n", [[np.nan, np.nan, 3], [4, 5, 6]]),
        ("a,b,c\n１．５,2,－3\n", [[1.5, 2, -3]]),
        ('note,a,b,c\n"two\nlines",1,2,3\n', [[1, 2, 3]]),
        ("id,x,a,b,c\n#1,p,1,2,3\n#2,q,NA,NA,NA\n", [[1, 2, 3], [np.nan] * 3]),
    ],
)
def test_no_row_of_a_table_is_lost(text, rows, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    np.testing.assert_array_equal(read_table(tmp_path / "t.csv").numbers([-3, -2, -1]), rows)


def test_a_stray_quote_a_wide_table_and_a_misspelt_group(tmp_path, caplog):
    (path := tmp_path / "t.csv").write_text('a,y,note\n1,2,fine\n3,4,"open\n5,6,fine\n')
    with pytest.raises(UserError, match="row 3: a quote is not closed"):
        read_table(path)
    np.savetxt(path, wide := np.random.default_rng(0).random((1, 5400)), delimiter=",")
    assert np.array_equal(read_table(path).numbers(range(5400)), wide)
    path.write_text("run,a,y\nAnn,1,7\nANN,1,8\n")
    read_source(str(path), DataConfig(parameters=("a",), group="run"))
    assert "'Ann' and 'ANN' are treated as different observations" in caplog.text


def test_a_config_that_is_empty_or_in_capitals_says_so(tmp_path, caplog):
    (path := tmp_path / "c.yaml").touch()
    assert load_config(Config, path) == Config() and "c.yaml is empty" in caplog.text
    path.write_text("K: {}")
    with pytest.raises(UserError, match="unknown key K; did you mean k"):
        load_config(Config, path)


def test_arrays_are_found_in_any_case_and_large_ones_stay_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAPPED_BYTES", 0)
    rows = np.arange(12, dtype=np.uint16).reshape(4, 3)
    np.savez(path := tmp_path / "a.npz", Theta=rows[:, :1], X=rows, Z=rows)
    assert np.array_equal(read_source(str(path), DataConfig()).x, rows)
    latents = open_latents(path, "key")
    assert isinstance(latents.data, arrays.Mapped) and np.array_equal(latents.load_batch([3])["latents"], rows[3:])
    np.save(tmp_path / "rows.npy", rows)
    batch = TokenSet("", tmp_path / "rows.npy", 2, np.array([1, 3])).load_batch(np.array([1, 0]))
    assert (batch["tokens"].tolist(), batch["labels"].tolist()) == ([[9, 10], [3, 4]], [11, 5])


def test_no_part_of_a_large_folder_is_kept_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(image_set, "CACHE_BYTES", 10 * 8 * 8)
    data = open_data(ImageConfig(source=str(pictures(tmp_path, *(f"{index}.png" for index in range(20))))))
    assert len(data.validation) < 10 and not data.validation.in_memory and not data.train.in_memory
