import shutil

import numpy as np
import pytest
import torch

from rl_tools.models.rssm import Latent
from rl_tools.training.replay import Replay
from rl_tools.training.write_back import MAX_HELD, WriteBack
from trainkeel import Checkpoints, open_checkpoint

COLUMNS = {"number": ((2,), "int64"), "stoch": ((), "int64"), "deter": ((), "int64")}
COLUMNS |= dict.fromkeys(("is_first", "is_last"), ((), "bool"))


def ring(folder=None):
    return Replay(COLUMNS, environments=3, capacity=3 * 200, folder=folder)


def fill(replay, rows):
    """Each row holds its own number and its environment's."""
    for i in range(replay.end, replay.end + rows):
        flags = {"is_first": i % 10 == 0, "is_last": False}
        replay.add({"number": [[i, env] for env in range(3)], "stoch": i, "deter": -i, **flags})
    return replay


def contents(replay):
    batch, start, _ = replay.windows(np.full(3, replay.start + 1), np.arange(3), len(replay) - 1)
    return {name: x.tolist() for name, x in (batch | start).items()}


@pytest.mark.parametrize("rows", [6, 198, 199, 1000])
@pytest.mark.parametrize("on_disk", [False, True])
def test_windows_are_uniform_runs_of_one_environment(rows, on_disk, tmp_path):
    replay = fill(ring(tmp_path if on_disk else None), rows)
    batch, start, _ = replay.sample(20_000, 5, np.random.default_rng(0))
    number, env = np.moveaxis(batch["number"], -1, 0)
    assert (np.diff(number) == 1).all() and (np.diff(env) == 0).all() and (start["stoch"] == number[:, 0] - 1).all()
    assert min(rows, 195) <= len(replay) <= 200 and not list(tmp_path.iterdir())
    firsts, counts = np.unique(number[:, 0], return_counts=True)
    assert (
        firsts.tolist() == list(range(rows - len(replay) + 1, rows - 4)) and counts.std() < 1.3 * counts.mean() ** 0.5
    )
    assert (batch["is_last"][:, :-1] == batch["is_first"][:, 1:]).all()


def test_latents_go_back_where_they_came_from():
    replay = fill(ring(), 300)
    batch, _, place = replay.sample(4, 5, np.random.default_rng(0))
    replay.write_latents(place, {"stoch": 7, "deter": batch["number"][..., 0] + 1000})
    changed = replay.arrays["deter"] > 0
    assert (replay.arrays["deter"][changed] == replay.arrays["number"][changed][:, 0] + 1000).all()
    assert changed.sum() == len(np.unique(batch["number"].reshape(-1, 2), axis=0))


def test_checkpoints_share_chunks_and_an_old_one_outlives_the_wrap(tmp_path):
    store, replay, seen = Checkpoints(tmp_path, keep=3, ranking=("score", "max")), ring(), {}
    for step, rows in enumerate([50, 250, 20, 20, 20], 1):
        fill(replay, rows).arrays["deter"][:] += step
        store.save(step, {"replay": replay}, {"score": -step})
        seen[step] = contents(replay)
    assert [checkpoint.step for checkpoint in store.all()] == [1, 3, 4, 5]
    for checkpoint in store.all():
        open_checkpoint(checkpoint.path).load_into({"replay": (loaded := ring())})
        assert contents(loaded) == seen[checkpoint.step]
    links = {path.name: path.stat().st_nlink for path in store.all()[-1].path.glob("replay/*.safetensors")}
    assert links["rows_000000000300_3.safetensors"] == 2 and links["latents_000000000300_3.safetensors"] == 1
    assert not list(tmp_path.rglob("rows_000000000099_*"))  # Only the pruned checkpoint had it.


def test_a_damaged_chunk_is_written_anew(tmp_path):
    store, replay = Checkpoints(tmp_path), fill(ring(), 10)
    store.save(1, {"replay": replay})
    with (store.all()[0].path / "replay" / "rows_000000000000_3.safetensors").open("r+b") as file:
        file.seek(-1, 2), file.write(b"\7")
    store.save(2, {"replay": fill(replay, 1)})
    assert "rows_000000000000_3.safetensors does not match" in store.all()[0].damage()
    assert store.restore({"replay": (loaded := ring())}) == 2 and contents(loaded) == contents(replay)


def test_a_file_system_without_links_gets_copies(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    store, replay = Checkpoints(tmp_path), fill(ring(), 10)
    store.save(1, {"replay": replay}), store.save(2, {"replay": fill(replay, 4)})
    shutil.rmtree(store.all()[0].path)
    assert store.restore({"replay": (loaded := ring())}) == 2 and contents(loaded) == contents(replay)


def test_latents_that_are_held_back_start_windows_as_if_they_were_written():
    rng, holders = np.random.default_rng(0), []
    for _ in range(2):
        replay = Replay({"stoch": ((2,), "uint8"), "deter": ((3,), "float16")}, 2, 16)
        holders.append(WriteBack(replay, 4, torch.device("cpu")))
    held, written = holders
    for _ in range(MAX_HELD + 5):
        place = (rng.integers(8, size=(5, 1)) + np.arange(3)) % 8, rng.integers(2, size=(5, 1))
        torch.testing.assert_close(held.starts(place), written.starts(place), atol=0, rtol=0)
        latent = Latent(torch.randn(5, 3, 2, 4), torch.randn(5, 3, 3))
        for holder in holders:
            holder.add(place, latent)
        written.flush()
    held.flush()
    np.testing.assert_equal(held.replay.arrays, written.replay.arrays)
