"""Weights and checkpoints in the original's formats. These helpers alone write pickles."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkeel.io import PathLike, atomic_file
from trainkeel.torch import read_torch


def save(model: nn.Module, model_path: PathLike) -> None:
    with atomic_file(model_path) as file:
        torch.save(model.state_dict(), file)


def load(model: nn.Module, model_path: PathLike) -> None:
    """Load a state dict from any device. Nothing but tensors is unpickled."""
    Path(model_path).stat()  # As in the original, a missing file is a FileNotFoundError.
    model.load_state_dict(read_torch(model_path))


def save_checkpoint(state: Any, is_best: bool, save: PathLike) -> None:
    """Write checkpoint.pth.tar in the folder `save` and, if it is the best, model_best.pth.tar; both atomically."""
    path = Path(save) / "checkpoint.pth.tar"
    with atomic_file(path) as file:
        torch.save(state, file)
    if is_best:
        with path.open("rb") as source, atomic_file(path.with_name("model_best.pth.tar")) as file:
            shutil.copyfileobj(source, file)


def create_exp_dir(path: PathLike, scripts_to_save: Iterable[PathLike] | None = None) -> None:
    """Make the folder, and copy these files into its `scripts`."""
    (Path(path) if scripts_to_save is None else Path(path) / "scripts").mkdir(parents=True, exist_ok=True)
    for script in scripts_to_save or ():
        shutil.copyfile(script, Path(path) / "scripts" / Path(script).name)
