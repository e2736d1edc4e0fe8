"""The original's pickles, read without running what they name."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeel.reading import reading


def read_pickle(path: Path) -> Any:
    """A plain pickle that holds only arrays, tensors and plain values."""
    with reading(path, "a pickle"), path.open("rb") as file:
        return _Unpickler(file).load()


def _storage(data: bytes) -> Any:
    """In place of torch's `_load_from_bytes`, which would unpickle anything."""
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy._core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch.storage._load_from_bytes": _storage,
        }
        if (key := f"{module}.{name}".replace("numpy.core.", "numpy._core.")) not in allowed:
            raise pickle.UnpicklingError(f"it names {key}, which is not allowed")
        return allowed[key]
