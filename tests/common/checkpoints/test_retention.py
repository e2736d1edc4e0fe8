"""What is pruned, and what never is."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.common import toys
from tests.common.checkpoints.test_checkpoints import flip_a_bit, state, steps
from tests.common.training.test_loop import contents
from trainkeel import Checkpoints, UserError, inspect_run, open_checkpoint, read_metrics
from trainkeel.checkpoints.atomic_folder import MANIFEST, sha256, write_atomic_folder

RANKING = ("score", "max")


def saved(folder, which, **rule):
    """Save these steps under one rule. Step 2 scores best, and then those nearest to it."""
    store = Checkpoints(folder, **rule)
    for step in which:
        store.save(step, state(step), {"score": -abs(step - 2.1)})
    return store


def test_loading_changes_no_file(tmp_path):
    store = saved(tmp_path, range(1, 6), keep=9, ranking=RANKING)
    before = contents(tmp_path)
    assert Checkpoints(tmp_path).restore(state()) == 5 and store.restore(state(), store.best()) == 2
    assert contents(tmp_path) == before


def test_a_lower_keep_prunes_only_what_is_saved_under_it(tmp_path):
    saved(tmp_path, [1, 2, 3], keep=9)
    saved(tmp_path, [4, 5, 6], keep=1)
    assert steps(saved(tmp_path, [7, 8], keep=1)) == [1, 2, 3, 8]


def test_another_ranking_spares_the_earlier_best(tmp_path):
    saved(tmp_path, range(1, 5), keep=1, ranking=RANKING)
    assert steps(saved(tmp_path, [5, 6], keep=1)) == [2, 6]


@pytest.mark.parametrize(("keep", "expected"), [(9, [5, 10, 15, 20, 35, 40]), (2, [35, 40])])
def test_checkpoints_that_record_no_rule_have_it_in_their_config(tmp_path, keep, expected):
    toys.train(tmp_path, "run.steps=20", f"run.keep={keep}", "run.best_metric=null")
    for folder in (tmp_path / "checkpoints").iterdir():
        about, manifest = (json.loads((folder / name).read_text()) for name in ("config.json", MANIFEST))
        del about["retention"]
        (folder / "config.json").write_text(json.dumps(about))
        manifest["sha256"]["config.json"] = sha256(folder / "config.json")
        (folder / MANIFEST).write_text(json.dumps(manifest))
    toys.train(tmp_path, "run.best_metric=null")
    assert steps(Checkpoints(tmp_path / "checkpoints")) == expected


def test_a_damaged_checkpoint_takes_no_whole_ones_place(tmp_path):
    saved(tmp_path, [1, 2, 3, 4], ranking=RANKING)
    for step in (2, 4):
        flip_a_bit(tmp_path / f"step_{step:08d}" / "model.safetensors")
    store = saved(tmp_path, [5, 6, 7], ranking=RANKING)
    assert store.best().step == 3 and steps(store) == [2, 3, 6, 7]


def test_what_is_not_wholly_ours_is_not_pruned(tmp_path):
    folder = tmp_path / "checkpoints"
    store = saved(folder, [1, 2], keep=2)
    (folder / "step_00000001" / "notes.txt").write_text("mine")
    (folder / "step_00000002").symlink_to((folder / "step_00000002").rename(tmp_path / "archived"))
    for name in ("step_3", "step_100"):
        (folder / name).mkdir()
        (folder / name / "model.bin").write_text("another tool's")
    before = contents(tmp_path)
    for step in (3, 4, 5):
        store.save(step, state(step))
    assert steps(store) == [1, 2, 4, 5] and before.items() <= contents(tmp_path).items()


def test_a_foreign_folder_in_the_way_is_refused(tmp_path):
    (tmp_path / "step_00000001").mkdir()
    (tmp_path / "step_00000001" / "model.bin").write_text("another tool's")
    with pytest.raises(UserError, match="no checkpoint of trainkeel's"):
        saved(tmp_path, [1])
    assert [path.name for path in contents(tmp_path)] == ["model.bin"]


def test_saving_an_earlier_step_sets_the_later_ones_aside(tmp_path):
    saved(tmp_path, [10, 20])
    assert steps(saved(tmp_path, [10])) == [10]
    assert [open_checkpoint(path).step for path in sorted(tmp_path.glob("superseded-*"))] == [10, 20]


def test_a_replaced_folder_with_a_foreign_file_is_kept(tmp_path):
    for _ in range(2):
        write_atomic_folder(tmp_path / "a", "kind", lambda new: (new / "ours").touch())
    assert os.listdir(tmp_path) == ["a"]
    (tmp_path / "a" / "notes.txt").write_text("mine")
    write_atomic_folder(tmp_path / "a", "kind", lambda new: (new / "ours").touch())
    assert (tmp_path / "replaced-a" / "notes.txt").read_text() == "mine"


def test_a_checkpoint_outlives_its_reader(tmp_path):
    store = saved(tmp_path / "checkpoints", [1], keep=1)
    opened = open_checkpoint(tmp_path)
    store.save(2, state(2))
    assert opened.read("model")["w"][0] == 1
    del opened
    store.save(3, state(3))
    assert steps(store) == [3]


def test_a_run_prunes_what_its_own_process_has_read(tmp_path):
    toys.train(tmp_path, "run.steps=5", "run.best_metric=null")
    opened = open_checkpoint(tmp_path)
    toys.train(tmp_path, "run.best_metric=null")
    assert not opened.path.exists()


@pytest.mark.parametrize("read", [lambda run: open_checkpoint(run).step, lambda run: inspect_run(run)["step"]])
def test_a_reader_moves_on_if_what_it_has_listed_is_pruned(tmp_path, monkeypatch, read):
    store, listing, calls = saved(tmp_path / "checkpoints", [1], keep=1), Checkpoints.all, []

    def overtaken(self):
        found = listing(self)
        if self is not store:
            calls.append(self)
            if len(calls) == 2:  # The first listing only finds the ranking.
                store.save(2, state(2))
        return found

    monkeypatch.setattr(Checkpoints, "all", overtaken)
    assert read(tmp_path) == 2


def test_a_folder_with_a_foreign_lock_is_no_run(tmp_path):
    (tmp_path / "checkpoints" / "step_100").mkdir(parents=True)
    for name in (".lock", "config.yaml", "checkpoints/step_100/model.bin"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not a run folder"):
        toys.train(tmp_path)
    assert contents(tmp_path) == before


def test_a_history_outlives_its_checkpoints(tmp_path):
    toys.train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    before, rows = contents(tmp_path), read_metrics(tmp_path)
    with pytest.raises(UserError, match="checkpoints are gone"):
        toys.train(tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "results.json").unlink()  # Now it looks like a run that was killed before its first save.
    toys.train(tmp_path, "run.steps=4")
    assert read_metrics(tmp_path / "superseded" / "1") == rows


def test_a_kill_while_a_step_is_saved_again_loses_nothing(tmp_path):
    toys.train(tmp_path, "run.steps=5", "run.keep=1")
    (tmp_path / "checkpoints" / "step_00000005").rename(tmp_path / "checkpoints" / "replaced-step_00000005")
    assert toys.train(tmp_path, "run.steps=5", "run.keep=1")["best"]["step"] == 5
    assert os.listdir(tmp_path / "checkpoints") == ["step_00000005"]


def test_a_folder_whose_name_is_not_utf8_loads(tmp_path):
    loaded = state()
    saved(tmp_path / os.fsdecode(b"pri\xe9r"), [7]).restore(loaded)
    np.testing.assert_equal(loaded, state(7))
