import copy
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn

from tokenizer_train import (
    load_accelerate_weights_only,
    remove_old_best_checkpoints,
    safe_remove_file,
    save_training_state,
)
from trainkeel import UserError


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@torch.no_grad()
def scramble(*models):
    for model in models:
        for parameter in model.parameters():
            parameter.normal_()


@pytest.fixture
def model(accelerator):
    model = nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model


def test_the_folder_is_accelerates_with_one_more_file(accelerator, model):
    extra, weight = {"global_step": 0, "best": 2.5}, model.weight.clone()
    save_training_state(accelerator, "run/last", extra, global_step=7)
    accelerator.save_state("plain")
    assert names("run") == ["last"]
    assert names("run/last") == sorted([*names("plain"), "extra_state.pt"])
    assert torch.load("run/last/extra_state.pt", weights_only=True) == extra == {"global_step": 7, "best": 2.5}
    scramble(model)
    accelerator.load_state("run/last")
    assert torch.equal(model.weight, weight)


def test_saving_again_drops_stale_state_and_keeps_other_files(accelerator, model):
    save_training_state(accelerator, "last", {}, step=1)
    Path("last/notes").mkdir()
    for name in "model_1.safetensors", "random_states_3.pkl", "config.yaml", "notes/model.safetensors":
        Path("last", name).write_text("old")
    save_training_state(accelerator, "last", {}, step=2)
    assert torch.load("last/extra_state.pt", weights_only=True) == {"step": 2}
    kept = [name.as_posix() for name, data in contents("last").items() if data == b"old"]
    assert sorted(kept) == ["config.yaml", "notes/model.safetensors"]
    assert names() == ["last"]


def test_a_failed_save_changes_nothing(accelerator, model):
    save_training_state(accelerator, "last", {})
    before = contents("last")
    scramble(model)
    for path in "last", "new":
        with pytest.raises(TypeError, match="pickle"):
            save_training_state(accelerator, path, {}, loader=(x for x in ()))
    assert names() == ["last"] and contents("last") == before


def test_a_failed_swap_puts_the_old_folder_back(accelerator, model, monkeypatch):
    save_training_state(accelerator, "last", {}, step=1)
    before, rename, outcomes = contents("last"), Path.rename, iter([True, False, True])

    def second_fails(path, target):
        if not next(outcomes):
            raise OSError("no space left")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", second_fails)
    with pytest.raises(OSError, match="no space"):
        save_training_state(accelerator, "last", {}, step=2)
    assert names() == ["last"] and contents("last") == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_during_a_save_leaves_the_old_checkpoint(accelerator, model):
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    save_training_state(accelerator, "last", {})
    before = contents("last")
    scramble(model)
    if not (child := os.fork()):
        try:
            save_training_state(accelerator, "last", {}, last=Fatal())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert contents("last") == before


def test_places_that_cannot_take_a_checkpoint(accelerator):
    Path("file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        save_training_state(accelerator, "file", {})
    numbering = Accelerator(cpu=True, project_config=ProjectConfiguration("run", automatic_checkpoint_naming=True))
    with pytest.raises(ValueError, match="automatic_checkpoint_naming"):
        save_training_state(numbering, "last", {})
    assert names() == ["file"]


@pytest.mark.parametrize("safe", [True, False])
def test_weights_load_in_order_also_tied_and_into_a_compiled_model(accelerator, safe):
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    models = accelerator.prepare(nn.Linear(2, 2), tied)
    accelerator.save_state("state", safe_serialization=safe)
    expected = copy.deepcopy([model.state_dict() for model in models])
    scramble(*models)
    other = Accelerator(cpu=True)
    other.prepare(torch.compile(models[0], backend="eager"), models[1])
    generator = torch.get_rng_state()
    load_accelerate_weights_only(accelerator=other, input_dir="state")
    torch.testing.assert_close([model.state_dict() for model in models], expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_missing_file_is_found_before_anything_loads(accelerator, model):
    accelerator.save_state("state")
    accelerator.prepare(nn.Linear(1, 1))
    scramble(model)
    weight = model.weight.clone()
    with pytest.raises(FileNotFoundError, match=r"model_1\.safetensors nor pytorch_model_1\.bin"):
        load_accelerate_weights_only(accelerator=accelerator, input_dir="state")
    assert torch.equal(model.weight, weight)


def test_missing_keys_need_strict_off(accelerator, model):
    torch.save({"bias": torch.ones(2)}, "pytorch_model.bin")
    with pytest.raises(RuntimeError, match="weight"):
        load_accelerate_weights_only(accelerator=accelerator, input_dir=".")
    scramble(model)
    load_accelerate_weights_only(accelerator=accelerator, input_dir=".", strict=False, map_location=None)
    assert model.bias.tolist() == [1, 1]


def test_a_pickle_of_other_objects_is_refused(accelerator, model):
    torch.save({"bias": Path("anything")}, "pytorch_model.bin")
    with pytest.raises(UserError, match="never loaded"):
        load_accelerate_weights_only(accelerator=accelerator, input_dir=".")


def test_only_that_metrics_best_folders_go():
    folder = Path("run[1]")
    for name in "best-5-gFID=3.1", "best-9-gFID=2.0", "best-5-gFID_nocfg=9.0", "best-5-rFID=1.0", "last":
        (folder / name / "inner").mkdir(parents=True)
    (folder / "best-5-gFID=3.1.txt").touch()
    (folder / "best-7-gFID=2.5").symlink_to("last")
    remove_old_best_checkpoints(str(folder))
    remove_old_best_checkpoints(folder, "rFID")
    remove_old_best_checkpoints("absent")
    assert names(folder) == ["best-5-gFID=3.1.txt", "best-5-gFID_nocfg=9.0", "last"]
    assert names(folder / "last") == ["inner"]


def test_a_failed_deletion_is_a_warning(monkeypatch, caplog):
    def denied(path):
        raise PermissionError("read-only")

    Path("best-1-gFID=1").mkdir()
    Path("file").touch()
    for path in "file", "absent", "best-1-gFID=1":
        safe_remove_file(path)
    assert names() == ["best-1-gFID=1"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", denied)
        remove_old_best_checkpoints(".")
    assert [message.split(":")[0] for message in caplog.messages] == ["could not remove best-1-gFID=1"] * 2


def test_saving_replaces_no_one_else_s_model(accelerator, model):
    Path("pretrained").mkdir()
    Path("pretrained/model.safetensors").write_text("mine")
    for folder, message in ("pretrained", "would be lost"), (".", "current folder"):
        with pytest.raises(UserError, match=message):
            save_training_state(accelerator, folder, {})
    Path("pretrained/model.safetensors").rename("pretrained/model.pt")
    for _ in range(2):
        save_training_state(accelerator, "pretrained", {})
    assert Path("pretrained/model.pt").read_text() == "mine"
