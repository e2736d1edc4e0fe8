"""Nothing in a file is run, and nothing in it names a place outside it."""

import argparse
import os
import pickle
import zipfile
from functools import partial

import numpy as np
import pytest
import torch

import layered_flux as lf
import lsgm_utils
from lsgm_utils.data.latents import open_latents
from mdn_jax.config import DataConfig
from mdn_jax.data.sources import read_source
from tokenizer_train import read_tokens
from trainkeel import UserError, write_report
from trainkeel.torch.pickles import read_torch
from trainkeel.vision import open_images
from trainkeel.vision.fidelity.statistics import read_statistics

NPZ_READERS = {
    "images": open_images,
    "latents": partial(open_latents, key="key"),
    "simulations": lambda path: read_source(str(path), DataConfig()),
    "statistics": partial(read_statistics, network="x"),
    "tokens": partial(read_tokens, length=1),
}
KEYS = "arr_0", "theta", "x", "mu", "sigma", "data"


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [torch.save, partial(torch.save, _use_new_zipfile_serialization=False), pickle.dump])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_in_any_container_runs_nothing(save, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Some clusters set it, for old code.
    with (tmp_path / "a.pt").open("wb") as file:
        save({"weight": Runs(tmp_path / "ran")}, file)
    with pytest.raises(UserError, match=r"^.*a\.pt is refused.*$"):
        read_torch(tmp_path / "a.pt")
    with pytest.raises(UserError):
        lsgm_utils.load(torch.nn.Identity(), tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_the_format_before_torch_1_6_is_read_whole_or_refused(tmp_path):
    path, whole = tmp_path / "a.pt", torch.arange(24.0).view(2, 3, 4)
    state = {"whole": whole, "view": whole[1].T, "empty": torch.zeros(0), "weight": torch.nn.Parameter(whole[0, 1])}
    state |= {str(dtype): whole.to(dtype) for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.float64)}
    torch.save({"state": state, "step": 3}, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_torch(path), {"state": state, "step": 3}, atol=0, rtol=0)
    saved = path.read_bytes()
    too_large, past_the_end = saved.replace(b"K\x18N", b"J\0\0\0\x7fN"), saved.replace(b"QK\x0c", b"QK\x0d")
    for damaged in (saved[:-1], saved[:200], b"", too_large, past_the_end):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"^.*a\.pt is.* damaged.*$"):
            read_torch(path)


@pytest.mark.parametrize("kind", NPZ_READERS)
def test_every_npz_reader_refuses_pickles_and_paths_that_leave_it(kind, tmp_path):
    path, read = tmp_path / "a.npz", NPZ_READERS[kind]
    np.savez(path, **dict.fromkeys(KEYS, np.array([Runs(tmp_path / "ran")])))
    with pytest.raises(UserError, match=r"a\.npz/\w+\.npy holds pickled Python objects"):
        read(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("..\\out.npy", b"")
    with pytest.raises(UserError, match="points outside the archive"):
        read(path)
    path.write_bytes(pickle.dumps(Runs(tmp_path / "ran")))
    with pytest.raises(UserError, match=r"a\.npz cannot be read as a \.npz file"):
        read(path)
    assert os.listdir(tmp_path) == ["a.npz"]


def test_openraster_with_any_member_outside_is_refused(tmp_path):
    lf.write_ora(lf.Design(np.full((4, 4, 4), 255, np.uint8), ()), tmp_path / "a.ora")
    with zipfile.ZipFile(tmp_path / "a.ora", "a") as archive:
        archive.writestr("data/../../unused.png", b"")
    with pytest.raises(UserError, match="points outside the archive"):
        lf.read_design(tmp_path / "a.ora")


@pytest.mark.parametrize(
    ("name", "content"), [("results.json", "[1]"), ("config.yaml", "a: !!python/name:os.x"), ("media/a/1.png", "<p>")]
)
def test_a_report_names_a_foreign_file_and_writes_nothing(name, content, tmp_path):
    (tmp_path / "media/a").mkdir(parents=True)
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=name):
        write_report(tmp_path, csv=tmp_path / "runs.csv")
    assert not [*tmp_path.glob("*.html"), *tmp_path.glob("*.csv")]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_script_s_arguments_are_plain_values(zipped, tmp_path):
    save = partial(torch.save, f=tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    save({"args": argparse.Namespace(lr=0.1, sizes=[1, 2])})
    assert vars(read_torch(tmp_path / "a.pt")["args"]) == {"lr": 0.1, "sizes": [1, 2]}
    save({"args": argparse.Namespace(lr=Runs(tmp_path / "ran"))})
    with pytest.raises(UserError, match="is refused"):
        read_torch(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
