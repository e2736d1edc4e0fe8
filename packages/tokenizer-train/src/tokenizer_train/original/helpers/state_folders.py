"""Saving, loading and deleting checkpoint folders in the format of accelerate and the original project."""

import glob
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenizer_train.original.helpers.processes import AcceleratorRanks
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, remove_folder, swap_folder, temporary_beside
from trainkeel.torch import read_torch

log = logging.getLogger(__name__)

# The files that `save_state` writes. An earlier save may have had more models or ranks, whose files must not remain.
STATE_FILE = re.compile(
    r"model(_\d+)?\.safetensors|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
)
# Without one of these files, a model.safetensors in the folder may be something else, such as a pretrained model.
SIGNS_OF_A_SAVE = ("extra_state.pt", "random_states_0.pkl")


def save_training_state(
    accelerator: Accelerator, save_path: PathLike, extra_state: dict[str, Any], **updates: Any
) -> None:
    """Save an accelerator's state, with `extra_state.pt` beside it.

    All ranks must call this. If it fails on one, it raises on all. The folder is built under another name and then
    renamed, so `save_path` never holds part of a checkpoint or a mix of two.

    Args:
        accelerator: The accelerator whose `save_state` is called.
        save_path: The folder. An earlier save there is replaced, and other files in it are kept.
        extra_state: The caller's own state.
        **updates: Values that are put into `extra_state` first.

    Raises:
        UserError: If the folder holds a model but no earlier save, or contains the current folder.
        ValueError: If the accelerator has `automatic_checkpoint_naming` on.
    """
    if getattr(getattr(accelerator, "project_configuration", None), "automatic_checkpoint_naming", False):
        raise ValueError("with automatic_checkpoint_naming, accelerate would not write to save_path; turn it off")
    extra_state.update(updates)
    ranks, target = AcceleratorRanks(accelerator), Path(save_path).resolve()
    folder = ranks.on_main(lambda: temporary_beside(_check_target(target)))
    try:
        ranks.on_main(lambda: folder.mkdir(parents=True))
        ranks.on_all(lambda: accelerator.save_state(str(folder)))
        ranks.on_main(lambda: _publish(folder, target, extra_state))
    finally:
        if ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _check_target(target: Path) -> Path:
    check_output(target, folder=True)
    if Path.cwd().is_relative_to(target):
        raise UserError(f"{target} holds the current folder, which saving would swap out; name a folder inside it")
    if target.exists() and not any((target / name).exists() for name in SIGNS_OF_A_SAVE):
        foreign = sorted(path for path in target.iterdir() if STATE_FILE.fullmatch(path.name))
        if foreign:
            raise UserError(f"{foreign[0]} is no part of a saved training state and would be lost; save elsewhere")
    return target


def _publish(folder: Path, target: Path, extra_state: dict[str, Any]) -> None:
    torch.save(extra_state, folder / "extra_state.pt")
    if target.exists():
        _keep_other_files(target, folder)
    old = temporary_beside(target)
    swap_folder(folder, target, old)
    shutil.rmtree(old, ignore_errors=True)


def _keep_other_files(old: Path, new: Path) -> None:
    """Link or copy into `new` the files of `old` that are no part of a saved state."""

    def link(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:  # Not every file system has hard links.
            shutil.copy2(source, destination)

    replaced = [path.name for path in old.iterdir() if STATE_FILE.fullmatch(path.name) or (new / path.name).exists()]

    def ignored(parent: str, _: list[str]) -> list[str]:
        return replaced if Path(parent) == old else []

    shutil.copytree(old, new, symlinks=True, ignore=ignored, copy_function=link, dirs_exist_ok=True)


def load_accelerate_weights_only(
    *,
    accelerator: Accelerator,
    input_dir: PathLike,
    strict: bool = True,
    map_location: str | torch.device | None = "cpu",
) -> None:
    """Load the weights of the prepared models from a `save_state` folder, but no optimizer or random state.

    Model i is read from `model_i.safetensors`, or else from `pytorch_model_i.bin`. The first model has no number.

    Args:
        accelerator: The accelerator that has prepared the models, in the order in which they were saved.
        input_dir: The folder.
        strict: Whether the weights' names must match exactly, as for `load_state_dict`.
        map_location: The device onto which safetensors files are read.

    Raises:
        ValueError: If `input_dir` is not a folder.
        FileNotFoundError: If a model has no file. No model has changed then.
    """
    folder = Path(input_dir).expanduser()
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    models, device = accelerator._models, str(map_location or "cpu")
    if not models:
        log.warning("nothing was loaded from %s: the accelerator has not prepared any model", folder)
    # All files are found first, so that a missing one leaves every model unchanged.
    paths = [_weights_file(folder, index) for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        weights = read_torch(path) if path.suffix == ".bin" else load_file(path, device)
        model.load_state_dict(_named_for(model, weights), strict=strict)


def _weights_file(folder: Path, index: int) -> Path:
    number = f"_{index}" if index else ""
    names = f"model{number}.safetensors", f"pytorch_model{number}.bin"
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder} has neither {names[0]} nor {names[1]}")


def _named_for(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename weights to fit a model. Either side may be compiled, and a file holds tied weights only once."""
    own = model.state_dict(keep_vars=True)
    names = {name.replace("_orig_mod.", ""): name for name in own}
    named = {names.get(name.replace("_orig_mod.", ""), name): x for name, x in weights.items()}
    by_tensor = {id(own[name]): x for name, x in named.items() if name in own}
    return {name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor} | named


def remove_old_best_checkpoints(ckpt_dir: PathLike, metric_type: str = "gFID") -> None:
    """Delete every folder named `best-*-<metric_type>=*`. A failure only logs a warning.

    Args:
        ckpt_dir: The folder that holds the checkpoints.
        metric_type: The metric in their names.
    """
    try:
        paths = sorted(Path(ckpt_dir).glob(f"best-*-{glob.escape(metric_type)}=*"))
    except (OSError, ValueError) as error:
        log.warning("could not list %s: %s", ckpt_dir, error)
        return
    for path in paths:
        try:
            if path.is_dir():
                remove_folder(path)
        except OSError as error:
            log.warning("could not remove %s: %s", path, error)


def safe_remove_file(path: PathLike | None) -> None:
    """Delete a file if it exists. A failure only logs a warning.

    Args:
        path: The file. With None, nothing happens.
    """
    try:
        if path:
            Path(path).unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        log.warning("could not remove %s: %s", path, error)
