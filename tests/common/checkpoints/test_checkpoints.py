import json
import os
import resource
import shutil
import signal
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkeel import Checkpoint, Checkpoints, RunError, UserError, open_checkpoint, write_export


def flip_a_bit(path, at=-1):
    raw = bytearray(path.read_bytes())
    raw[at] ^= 1
    path.write_bytes(raw)


def steps(store):
    return [checkpoint.step for checkpoint in store.all()]


def state(value=0.0):
    return {"model": {"w": np.full(3, value)}}


@pytest.fixture
def store(tmp_path):
    store = Checkpoints(tmp_path / "checkpoints", keep=3, ranking=("score", "max"))
    for step, score in [(1, 0.5), (2, 0.9), (3, 0.1)]:
        store.save(step, state(step), {"score": score})
    return store


def test_every_kind_of_value_comes_back(tmp_path):
    shared = torch.randn(4, 6)
    plain = {"none": None, "big": 2**100, "text": "é", "inf": -np.inf, "bytes": b"\0\1", "$tuple": [1, (2.5, [3])]}
    plain |= {"keys": {0: "a", (1, 2): "b"}, "pcg": np.random.default_rng(1).bit_generator.state, "empty": {}}
    tensors = {"tied": shared, "again": shared, "view": shared.T, "bf16": shared.bfloat16(), "zero_d": torch.tensor(3)}
    arrays = {"rng": np.random.get_state(), "scalar": np.cos(0.5), "a.b": np.ones(2), "a": {"b": np.eye(2).T[::-1]}}
    Checkpoints(tmp_path).save(1, {"mixed": plain | tensors | arrays, "arrays": arrays})
    found = Checkpoints(tmp_path).latest().read("mixed")
    assert {key: found[key] for key in plain} == plain
    torch.testing.assert_close({key: found[key] for key in tensors}, tensors, rtol=0, atol=0)
    for loaded in (found, Checkpoints(tmp_path).latest().read("arrays")):
        np.testing.assert_equal({key: loaded[key] for key in arrays}, arrays)
        assert type(loaded["scalar"]) is np.float64
        np.random.set_state(loaded["rng"])


def test_files_are_safetensors_and_json_that_others_can_read(store):
    files = list(store.latest().path.iterdir())
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in files}) == 1


@pytest.mark.parametrize("value", [Path("x"), deque(), np.array([None]), torch.Generator(), {1}])
def test_anything_else_is_refused_by_key_when_saving(store, value):
    with pytest.raises(TypeError, match=r"cannot save part\.inner\.0"):
        store.save(4, {"part": {"inner": [value]}})
    assert sorted(os.listdir(store.folder)) == [f"step_0000000{n}" for n in (1, 2, 3)]


def test_missing_state_is_an_error(store):
    with pytest.raises(UserError, match="no state for ema"):
        store.restore({**state(), "ema": {"count": 0}})
    with pytest.raises(UserError, match=r"no state for model\.count"):
        store.restore({"model": {"w": None, "count": 0}})


def test_a_full_disk_leaves_earlier_checkpoints_whole(store):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))  # The kernel now refuses the write half way.
    try:
        with pytest.raises(RunError, match=r"could not write .*step_00000004"):
            store.save(4, {"model": {"w": np.zeros(2**20)}})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(os.listdir(store.folder)) == 3
    assert all(checkpoint.damage() is None for checkpoint in store.all())
    store.save(4, state(4))
    assert store.latest().step == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_bit(folder / "model.safetensors"), "model.safetensors does not match"),
        (lambda folder: flip_a_bit(folder / "config.json", 12), "config.json does not match"),
        (lambda folder: (folder / "model.json").unlink(), "model.json is missing"),
        (lambda folder: (folder / "manifest.json").write_text('{"form'), "manifest.json is missing or unreadable"),
    ],
)
def test_the_newest_that_verifies_is_taken_and_the_skipped_are_named(store, caplog, damage, message):
    damage(store.folder / "step_00000003")
    with pytest.raises(UserError, match=f"step_00000003 is damaged: {message}"):
        open_checkpoint(store.folder.parent, 3)
    loaded = state()
    assert store.restore(loaded) == 2 and loaded["model"]["w"][0] == 2
    assert f"step_00000003 ({message}" in caplog.text
    assert steps(store) == [1, 2, 3]  # Loading changes nothing; the next save makes room.
    store.save(3, state(3))
    assert store.latest().step == 3 and (store.folder / "damaged-step_00000003").is_dir()


def test_none_verifying_is_an_error_and_deletes_nothing(store):
    for checkpoint in store.all():
        flip_a_bit(checkpoint.path / "model.safetensors")
    with pytest.raises(UserError, match=r"no checkpoint .* verifies: step_00000003"):
        store.restore(state())
    assert steps(store) == [1, 2, 3]


def test_a_half_written_folder_is_invisible_and_cleared(store):
    shutil.copytree(store.latest().path, store.folder / ".tmp-0123456789ab")
    (store.folder / ".tmp-notes").write_text("mine")
    store = Checkpoints(store.folder)
    assert store.restore(state()) == 3 and (store.folder / ".tmp-0123456789ab").exists()
    store.save(4, state(4))
    assert [path.name for path in store.folder.glob(".tmp-*")] == [".tmp-notes"]


def test_a_newer_format_is_not_passed_over(store):
    path = store.latest().path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="version 99"):
        store.restore(state())


def test_newest_and_best_both_survive_in_numeric_order(tmp_path):
    store = Checkpoints(tmp_path / "checkpoints", keep=1, ranking=("loss", "min"))
    for step, loss in [(9, 1.0), (10, 0.2), (99_999_999, np.nan), (100_000_000, 0.7)]:
        store.save(step, state(step), {"loss": loss})
    assert steps(store) == [10, 100_000_000]
    assert [open_checkpoint(tmp_path, which).step for which in ("best", "last", "10")] == [10, 100_000_000, 10]
    with pytest.raises(UserError, match="no checkpoint 9; choose best, last or a step: 100000000, 10"):
        open_checkpoint(tmp_path, 9)


def test_an_export_replaces_only_an_export(tmp_path):
    write_export(tmp_path / "e", state(1), step=1)
    write_export(tmp_path / "e", state(2), step=2)
    assert open_checkpoint(tmp_path / "e").read("model")["w"][0] == 2
    (tmp_path / "e" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"holds notes\.txt"):
        write_export(tmp_path / "e", state(3), step=3)
    assert (tmp_path / "e" / "notes.txt").read_text() == "mine"


json_values = st.recursive(
    st.none() | st.floats() | st.integers(-2, 1) | st.sampled_from(["../x", "/x", "x", "", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["../x", "/x", "x", "\0"]), inner),
    max_leaves=4,
)


@given(json_values, json_values)
def test_any_manifest_is_damage_and_not_a_crash(tmp_path_factory, version, files):
    folder = tmp_path_factory.mktemp("manifest")
    (folder / "manifest.json").write_text(json.dumps({"format": "x", "version": version, "sha256": files}))
    try:
        assert isinstance(Checkpoint(folder).damage(), str)
    except UserError as error:
        assert "format version" in str(error)
