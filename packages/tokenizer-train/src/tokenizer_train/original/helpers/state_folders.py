"""Checkpoints as accelerate and the original write them: saving, loading the weights, and deleting."""

import glob
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenizer_train.original.helpers.processes import AcceleratorRanks
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, remove_folder, swap_folder, temporary_beside
from trainkeel.torch import read_torch

if TYPE_CHECKING:
    from accelerate import Accelerator

log = logging.getLogger(__name__)

# What `save_state` writes. A former save may have had more models or ranks, whose files must not linger.
STATE_FILE = re.compile(
    r"model(_\d+)?\.safetensors|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
)
# Without one of these, a model.safetensors in the folder may be anyone's, such as a pretrained model's.
SIGNS_OF_A_SAVE = ("extra_state.pt", "random_states_0.pkl")


def save_training_state(
    accelerator: "Accelerator", save_path: PathLike, extra_state: dict[str, Any], **updates: Any
) -> None:
    """Put `updates` into `extra_state`, and write it as `extra_state.pt` beside `accelerator.save_state`'s files.

    All ranks call this, and if it fails on one it raises on all. The folder is built under another name, so
    `save_path` never holds a part of a checkpoint or a mix of two. Other files that it held are kept. A folder
    that holds a model but no former save is refused, and so is the current folder.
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
    def link(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:  # Not every file system has hard links.
            shutil.copy2(source, destination)

    replaced = [path.name for path in old.iterdir() if STATE_FILE.fullmatch(path.name) or (new / path.name).exists()]
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda parent, _: replaced if Path(parent) == old else [],
        copy_function=link,
        dirs_exist_ok=True,
    )


def load_accelerate_weights_only(
    *,
    accelerator: "Accelerator",
    input_dir: PathLike,
    strict: bool = True,
    map_location: str | torch.device | None = "cpu",
) -> None:
    """Load the prepared models, in their order, from a `save_state` folder. Optimizers and generators stay as they are.

    Model i comes from `model_i.safetensors`, else from `pytorch_model_i.bin`; the first has no number.
    """
    folder = Path(input_dir).expanduser()
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    models, device = accelerator._models, str(map_location or "cpu")
    if not models:
        log.warning("nothing was loaded from %s: the accelerator has not prepared any model", folder)
    paths = [_weights_file(folder, index) for index in range(len(models))]  # All of them, before a model changes.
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
    """The weights under this model's names: either side may be compiled, and a file has tied weights only once."""
    own = model.state_dict(keep_vars=True)
    names = {name.replace("_orig_mod.", ""): name for name in own}
    named = {names.get(name.replace("_orig_mod.", ""), name): x for name, x in weights.items()}
    by_tensor = {id(own[name]): x for name, x in named.items() if name in own}
    return {name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor} | named


def remove_old_best_checkpoints(ckpt_dir: PathLike, metric_type: str = "gFID") -> None:
    """Delete every folder `best-*-<metric_type>=*` in `ckpt_dir`. A failure is only a warning."""
    try:
        paths = sorted(Path(ckpt_dir).glob(f"best-*-{glob.escape(metric_type)}=*"))
    except (OSError, ValueError) as error:
        log.warning("could not list %s: %s", ckpt_dir, error)
        return
    for path in paths:
        try:
            if path.is_dir():
                path.unlink() if path.is_symlink() else remove_folder(path)
        except OSError as error:
            log.warning("could not remove %s: %s", path, error)


def safe_remove_file(path: PathLike | None) -> None:
    """Delete a file if there is one. A failure is only a warning."""
    try:
        if path:
            Path(path).unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        log.warning("could not remove %s: %s", path, error)
