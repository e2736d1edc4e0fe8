"""Seeded properties of the parsers: any input gives a sound result or one line."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image

from layered_flux.decomposition.requests import read_boxes
from layered_flux.formats.samples import Sample
from mdn_jax.data.folders import read_description
from mdn_jax.data.tables import read_table
from tests.files.oversized import Config
from tokenizer_train.data.token_files import TokenFile
from tokenizer_train.original.translation.arithmetic import calculate
from trainkeel import UserError, load_config
from trainkeel.checkpoints.atomic_folder import find_damage, write_atomic_folder
from trainkeel.config import references
from trainkeel.vision import open_images

leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3)
values = st.recursive(leaves, lambda x: st.lists(x, max_size=4) | st.dictionaries(st.text(max_size=2), x), max_leaves=5)


@contextmanager
def or_one_line(name=""):
    try:
        yield
    except UserError as error:
        assert name in str(error) and "\n" not in str(error)


@st.composite
def damaged(draw, value):
    """The JSON value with one part, at any depth, replaced or missing."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(values)
    key, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    if draw(st.integers(0, 3)) == 3:
        del copy[key]
    else:
        copy[key] = draw(damaged(value[key]))
    return copy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsers")
    for name in ("whole_image.png", "base_image.png", "layer_00.png"):
        Image.new("L", (8, 8)).save(folder / name)
    return folder


@given(st.lists(st.sampled_from([*"1209.e+-*/%(),j' ", "**", "//", "round(", "min(", "int(", "\0"]), max_size=9))
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_any_expression_is_pythons_number_or_refused(parts):
    with or_one_line("cannot calculate"):
        result = calculate(text := "".join(parts))
        assert result == eval(text) and abs(result) <= 1e30


@given(
    st.lists(st.tuples(st.sampled_from(["text", "list", "dict"]), st.lists(st.integers(0, 99), max_size=3)), max_size=6)
)
def test_the_estimate_of_growth_is_never_below_the_real_expansion(keys):
    root = {"a0": "x"}
    for index, (kind, targets) in enumerate(keys, 1):
        dots = "." * (1 + (kind != "text"))
        items = [f"${{{dots * (target % 2)}a{target % index}}}" for target in targets]
        root[f"a{index}"] = {"text": "".join(items), "list": items, "dict": dict(zip("pqr", items, strict=False))}[kind]
    references.check_growth(root)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="could expand"):
        patch.setattr(
            references, "MAX_EXPANDED", str(OmegaConf.to_container(OmegaConf.create(root), resolve=True)).count("x") - 1
        )
        references.check_growth(root)


def test_many_harmless_references_load_and_a_circle_is_named(monkeypatch):
    monkeypatch.setenv("PLACE", "p")
    paths = [f"k.b{index}=${{oc.env:PLACE}}/${{k.a}}/${{k.sizes.${{k.a}}}}" for index in range(20)]
    assert load_config(Config, overrides=["k.a=s", "k.sizes.s=3", *paths]).k["b19"] == "p/s/3"
    with pytest.raises(UserError, match=r"k\.a: .* lead back to it"):
        load_config(Config, overrides=["k.a=${k.b}", "k.b=${k.a}"])


corners = st.tuples(st.integers(-99, 999), st.integers(-99, 999), st.integers(1, 999), st.integers(1, 999))


@given(st.lists(corners, max_size=3), st.sampled_from([int, float, str]), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_boxes_come_back_however_their_numbers_were_saved(folder, places, kind, encoding):
    boxes = [(x, y, x + width, y + height) for x, y, width, height in places]
    (folder / "boxes.txt").write_text(json.dumps([{"Box": list(map(kind, box))} for box in boxes], indent=1), encoding)
    assert [entry.box for entry in read_boxes(folder / "boxes.txt")] == boxes


@given(st.integers(0, 999), st.integers(0, 7), st.booleans())
def test_a_manifest_with_a_flipped_bit_or_a_cut_never_passes_a_changed_file(folder, place, bit, cut):
    (sealed := folder / ".sealed").mkdir(exist_ok=True)
    if not any(sealed.iterdir()):
        write_atomic_folder(sealed / "a", "x", lambda new: [(new / name).write_text(name) for name in "ab"])
        (sealed / "a/b").write_text("changed")
        (sealed / "original").write_bytes((sealed / "a/manifest.json").read_bytes())
    raw = bytearray((sealed / "original").read_bytes())
    raw[place % len(raw)] ^= 1 << bit
    (sealed / "a/manifest.json").write_bytes(raw[: place % len(raw)] if cut else raw)
    with or_one_line("format version"):
        assert find_damage(sealed / "a") is not None


@given(damaged({"labels": [["whole_image.png", 0], ["base_image.png", 1], ["layer_00.png", 1]]}))
def test_any_dataset_json(folder, content):
    (folder / "dataset.json").write_text(json.dumps(content))
    with or_one_line("dataset.json"):
        images = open_images(folder)
        assert images.labels is None or all(0 <= label < len(images.classes) for label in images.labels)


@given(
    damaged({"version": 1, "whole_caption": "a", "layers": [{"layer_idx": 0, "box": [1, 1, 5, 5], "image_path": ""}]})
)
def test_any_metadata_json(folder, content):
    (folder / "metadata.json").write_text(json.dumps(content))
    with or_one_line():
        assert Sample.open(folder).read().size == (8, 8)


LAYOUT = {"visual_length": 2, "visual_codes": 4, "prologue_length": 0, "prologue_codes": 0}


@given(damaged({"version": 1, "layout": LAYOUT, "classes": ["a"], "tokenizer": "f"}))
def test_any_description_of_a_token_file(folder, content):
    np.savez(folder / "tokens.npz", data=[[1, 2, 0]], about=json.dumps(content))
    with or_one_line("tokens.npz"):
        assert {"layout", "classes", "tokenizer"} <= TokenFile(folder / "tokens.npz", 2).about.keys()


SIMULATIONS = {"simulations": 9, "parameters": ["a"], "support": ["real"], "observations": [], "summary": None}
SIMULATIONS |= {"task": "t", "task_kwargs": {}, "seed": 0, "chunk": 3}


@given(damaged(SIMULATIONS))
def test_any_description_of_simulations(folder, content):
    content = {"format": "mdn-jax-simulations", "version": 1, **content} if isinstance(content, dict) else content
    (folder / "simulations.json").write_text(json.dumps(content))
    with or_one_line(folder.name):
        about = read_description(folder)
        assert about.keys() >= SIMULATIONS.keys() and len(about["parameters"]) == len(about["support"])


@given(st.text('a1.,;\t "#\n-', max_size=30))
def test_any_text_is_a_table_or_refused(folder, text):
    (folder / "t.csv").write_text(text)
    with or_one_line("t.csv"):
        table = read_table(folder / "t.csv")
        assert table.numbers(range(len(table.header))).shape == (len(table.lines), len(table.header))
