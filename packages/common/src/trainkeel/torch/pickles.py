"""Files of `torch.save` and plain pickles, read without running what they name."""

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
from trainkeel.torch import legacy_pickles as _old_format


def read_torch(path: PathLike, allowed: Sequence[Any] = ()) -> Any:
    """A file of tensors and plain values, on the CPU. `allowed` are more harmless types, as for `safe_globals`.

    An `argparse.Namespace`, in which many training scripts save their arguments, counts as a plain value.
    """
    allowed = [argparse.Namespace, *allowed]
    if not Path(path).is_file():
        raise UserError(f"{path} is a folder; name the file in it" if Path(path).exists() else f"{path} does not exist")
    try:
        with Path(path).open("rb") as file:
            if file.peek(2)[:2] != b"PK":
                return _old_format.load(file, allowed)
        with torch.serialization.safe_globals(list(allowed)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol|.*TorchScript archive")
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # Its own text advises to turn the check off.
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(f"{path} is refused as not safe: it holds a {found[1]}, which is never loaded") from error
        raise UserError(f"{path} is refused: it is damaged, or holds more than tensors and plain values") from error
    except OSError as error:
        raise UserError(f"{path} is damaged or cannot be read: {error.strerror}") from error
    except Exception as error:  # A torn file fails in many ways.
        cause = re.split(r"\. |\n", str(error).strip())[0] or "it ends too early"
        raise UserError(f"{path} is damaged, or is no torch checkpoint: {cause}") from error


def read_pickle(path: Path) -> Any:
    """A plain pickle that holds only arrays, tensors and plain values."""
    with reading(path, "a pickle"), path.open("rb") as file:
        try:
            return _old_format.Unpickler(file).load()
        except (AttributeError, TypeError) as error:  # The file says what is called, and with which arguments.
            raise pickle.UnpicklingError(error) from error
