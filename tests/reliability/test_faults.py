"""Bad disks and diverging runs, met by real commands."""

import resource
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mdn_jax
import rl_tools
from tests.common import toys
from tests.processes import ENV, outcome, python, run, saved_step
from tests.reliability import jobs
from trainkeel import Checkpoints, RunError, inspect_run, read_metrics
from trainkeel.checkpoints import atomic_folder as sealed

GROWING = ["growing=true", "run.steps=200", "run.save_every=30", "run.eval_every=0", "run.log_every=200"]


def toy(out, *keys):
    return python("-m", "tests.common.toys", "train", "--out", out, *keys)


@pytest.mark.parametrize("flip", [True, False])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_run_ends_as_it_would_have(tmp_path, flip):
    toys.train(tmp_path / "straight")
    toys.train(tmp_path / "hit", "run.steps=20")
    file = tmp_path / "hit" / "checkpoints" / "step_00000020" / "model.safetensors"
    raw = file.read_bytes()
    file.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1])) if flip else file.unlink()
    said = run(toy(tmp_path / "hit")).stderr
    assert "step_00000020 (model.safetensors" in said and "is at step 15" in said
    assert outcome(tmp_path / "hit") == outcome(tmp_path / "straight")


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.slow
def test_a_full_disk_is_one_line_and_the_run_continues_once_there_is_room(tmp_path, background):
    def fill_up():  # The checkpoints grow past this size.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    keys = [*GROWING, f"run.save_in_background={background}"]
    (*_, line) = run(toy(tmp_path / "full", *keys), status=1, preexec_fn=fill_up).stderr.splitlines()
    assert (
        "could not write" in line
        and f"step_{saved_step(tmp_path / 'full') + 30:08d}" in line
        and "File too large" in line
    )
    assert saved_step(tmp_path / "full") > 0 and not list(tmp_path.glob("full/checkpoints/.tmp-*"))
    assert all(found["verified"] for found in inspect_run(tmp_path / "full")["checkpoints"])
    for name in ("full", "straight"):
        toys.train(tmp_path / name, *keys)
    assert outcome(tmp_path / "full") == outcome(tmp_path / "straight")


def test_a_background_save_holds_the_state_of_its_own_step(tmp_path):
    store, go_on, seal = Checkpoints(tmp_path, keep=3), threading.Event(), sealed.AtomicFolder.seal
    state = {"model": {"w": torch.zeros(3), "rows": np.zeros(2), "history": [0]}}
    with mock.patch.object(sealed.AtomicFolder, "seal", lambda *args: go_on.wait() and seal(*args)):
        for step in (1, 2, 3):
            go_on.clear()
            store.save(step, state, background=True)
            state["model"]["w"] += 1
            state["model"]["rows"] = np.full(2 + step // 2, step)  # Another dtype, and then another shape.
            state["model"]["history"].append(step)
            assert len(store.all()) == step - 1
            go_on.set()
            store.wait()
    saved = [checkpoint.read("model") for checkpoint in store.all()]
    assert [x["w"].tolist() for x in saved] == [[0] * 3, [1] * 3, [2] * 3]
    assert [x["rows"].tolist() for x in saved] == [[0, 0], [1, 1], [2, 2, 2]]
    assert [x["history"] for x in saved] == [[0], [0, 1], [0, 1, 2]]


def pixels(out, keys):
    jobs.pixels(out, keys | {"optimizer.lr": 0.01, "optimizer.weight_decay": 1e20})


def agent(out, keys):
    rl_tools.train(out, preset="tiny", overrides=keys | {"optimizer.warmup": 0})


def posterior(out, keys):
    mdn_jax.train(out, preset="tiny", overrides=keys)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("diverging")
    jobs.do(work / "runs", "sources")
    return work / "runs"


@pytest.mark.parametrize("train", [jobs.tokenizer, jobs.prior, jobs.vae, jobs.score_prior, pixels, agent, posterior])
@pytest.mark.slow
def test_a_diverging_run_stops_and_its_checkpoints_are_finite(work, train):
    out = work / train.__name__
    with pytest.raises(RunError, match=r"nan|inf|finite"):
        train(out, {"optimizer.lr": 1e30, "run.save_every": 1, "run.log_every": 7, "run.keep": 99})
    for path in out.glob("checkpoints/*/*.safetensors"):
        assert not [key for key, x in load_file(path).items() if not np.isfinite(x).all()], path
    assert all(value is not None for row in read_metrics(out) for key, value in row.items() if "loss" in key)


class Chunks:
    """Files that never change once they are written, as a replay's rows."""

    def __init__(self):
        self.count = 0

    def save_to(self, folder):
        for path in (folder / str(number) for number in range(self.count)):
            if not sealed.share_earlier(path):
                path.write_text(path.name)

    def load_from(self, folder):
        self.count = len(list(folder.iterdir()))


@pytest.mark.parametrize("keep", [2, 3])
def test_damage_to_a_file_that_checkpoints_share_leaves_one_to_continue_from(tmp_path, keep):
    store, chunks = Checkpoints(tmp_path, keep), Chunks()
    for chunks.count in range(1, 6):
        store.save(chunks.count, {"chunks": chunks})
    older, _, newest = (tmp_path / f"step_0000000{step}" / "chunks" / "0" for step in (3, 4, 5))
    assert keep == 2 or newest.samefile(older)
    newest.write_text("x")
    assert store.restore({"chunks": chunks}) == chunks.count == 4


@pytest.mark.slow
def test_a_full_disk_is_one_line_under_orbax_too(tmp_path):
    def fill_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    words = python("-m", "mdn_jax", "train", "--preset=tiny", "--out", tmp_path, "run.save_every=1")
    said = run(words, status=1, preexec_fn=fill_up, env=ENV | {"PYTHONDONTWRITEBYTECODE": "1"}).stderr
    assert "could not write" in said.splitlines()[-1] and "Traceback" not in said
