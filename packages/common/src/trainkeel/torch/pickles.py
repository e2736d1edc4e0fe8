"""Reading `torch.save` files and plain pickles without running any code that they name."""

import argparse
import pickle
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainkeel.errors import UserError
from trainkeel.io.archives import reading
from trainkeel.io.atomic import PathLike
from trainkeel.torch import legacy_pickles


def read_torch(path: PathLike, allowed: Sequence[Any] = ()) -> Any:
    """Read a `torch.save` file of tensors and plain values onto the CPU.

    An `argparse.Namespace` counts as a plain value, since many training scripts save their arguments in one.

    Args:
        path: The file, in the zip format or the legacy one.
        allowed: Further harmless types, in the form that `torch.serialization.safe_globals` takes.

    Raises:
        UserError: If the file is missing or damaged, or holds any other object.
    """
    allowed = [argparse.Namespace, *allowed]
    if not Path(path).is_file():
        raise UserError(f"{path} is a folder; name the file in it" if Path(path).exists() else f"{path} does not exist")
    try:
        with Path(path).open("rb") as file:
            if file.peek(2)[:2] != b"PK":  # Every zip file begins so.
                return legacy_pickles.load(file, allowed)
        with torch.serialization.safe_globals(list(allowed)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol|.*TorchScript archive")
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's message is not shown, since it advises to turn the check off.
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(f"{path} is refused as not safe: it holds a {found[1]}, which is never loaded") from error
        raise UserError(f"{path} is refused: it is damaged, or holds more than tensors and plain values") from error
    except OSError as error:
        raise UserError(f"{path} is damaged or cannot be read: {error.strerror}") from error
    except Exception as error:  # A truncated file can fail with almost any exception.
        cause = re.split(r"\. |\n", str(error).strip())[0] or "it ends too early"
        raise UserError(f"{path} is damaged, or is no torch checkpoint: {cause}") from error


def read_pickle(path: Path) -> Any:
    """Read a plain pickle that holds only arrays, tensors and plain values."""
    with reading(path, "a pickle"), path.open("rb") as file:
        try:
            return legacy_pickles.Unpickler(file).load()
        except (AttributeError, TypeError) as error:  # A damaged file can call an allowed type wrongly.
            raise pickle.UnpicklingError(error) from error
