"""Weights and checkpoints in the original's formats. These helpers are the only code here that writes pickles."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkeel.io import PathLike, atomic_file
from trainkeel.torch import read_torch


def save(model: nn.Module, model_path: PathLike) -> None:
    """Write a model's state dict atomically.

    Args:
        model: The model.
        model_path: The file to write.
    """
    with atomic_file(model_path) as file:
        torch.save(model.state_dict(), file)


def load(model: nn.Module, model_path: PathLike) -> None:
    """Load a state dict that was saved on any device. Nothing but tensors is unpickled.

    Args:
        model: The model to load it into.
        model_path: The file to read.

    Raises:
        FileNotFoundError: If the file is missing.
        UserError: If the file is damaged or holds other objects.
    """
    Path(model_path).stat()  # As in the original, a missing file is a FileNotFoundError.
    model.load_state_dict(read_torch(model_path))


def save_checkpoint(state: Any, is_best: bool, save: PathLike) -> None:
    """Write checkpoint.pth.tar atomically.

    Args:
        state: What to pickle.
        is_best: Whether to also copy the file to model_best.pth.tar.
        save: The folder to write in.
    """
    path = Path(save) / "checkpoint.pth.tar"
    with atomic_file(path) as file:
        torch.save(state, file)
    if is_best:
        with path.open("rb") as source, atomic_file(path.with_name("model_best.pth.tar")) as file:
            shutil.copyfileobj(source, file)


def create_exp_dir(path: PathLike, scripts_to_save: Iterable[PathLike] | None = None) -> None:
    """Create an experiment's folder.

    Args:
        path: The folder.
        scripts_to_save: Files to copy into its subfolder `scripts`.
    """
    folder = Path(path) if scripts_to_save is None else Path(path) / "scripts"
    folder.mkdir(parents=True, exist_ok=True)
    for script in scripts_to_save or ():
        shutil.copyfile(script, folder / Path(script).name)
