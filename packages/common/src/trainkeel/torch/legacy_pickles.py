"""The format that `torch.save` wrote before 1.6, and in which plain pickles still hold their tensors.

Newer releases of torch read it only with `weights_only=False`, which runs what a file names. The published Inception
and LPIPS weights have it. It is five pickles (a magic number, a version, the machine, the object, its storages' keys)
and then, for each key, the number of elements as 8 bytes and the elements.
"""

import codecs
import io
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

MAGIC, VERSION = 0x1950A86A20F9469CFC6C, 1001
STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


class Unpickler(pickle.Unpickler):
    """Builds arrays, tensors, plain values and what is `allowed`: objects, or pairs of an object and its name.

    A storage becomes a flat tensor, so that torch checks the bounds of each view of it.
    """

    def __init__(self, file: BinaryIO, allowed: Sequence[Any] = ()) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        start = file.tell()
        self._unclaimed = file.seek(0, io.SEEK_END) - file.seek(start)
        self._known = {f"torch.{name}Storage": dtype for name, dtype in STORAGES.items()} | {
            "_codecs.encode": codecs.encode,
            "collections.OrderedDict": OrderedDict,
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy._core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor": _view,
            "torch._utils._rebuild_tensor_v2": _view,
            "torch.storage._load_from_bytes": lambda data: load(io.BytesIO(data)),
        }
        for x, name in (x if isinstance(x, tuple) else (x, f"{x.__module__}.{x.__qualname__}") for x in allowed):
            self._known[name] = x

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy.core.", "numpy._core.").replace("torch.cuda.", "torch.")
        if key not in self._known:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return self._known[key]

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, count, view = pid
        if key not in self.storages:
            self._unclaimed -= count * dtype.itemsize
            if self._unclaimed < 0:
                raise EOFError("its tensors are larger than the file")
            self.storages[key] = torch.zeros(count, dtype=dtype, device="cpu")
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])


def _view(flat: Tensor, offset: int, size: Sequence[int], stride: Sequence[int], *_: Any) -> Tensor:
    return flat.as_strided(size, stride, flat.storage_offset() + offset)


def load(file: BinaryIO, allowed: Sequence[Any] = ()) -> Any:
    if Unpickler(file).load() != MAGIC or Unpickler(file).load() != VERSION:
        raise ValueError("torch.save did not write it")
    Unpickler(file).load()
    found = (reader := Unpickler(file, allowed)).load()
    if sorted(keys := Unpickler(file).load()) != sorted(reader.storages):
        raise ValueError("its list of storages is not that of its tensors")
    for flat in map(reader.storages.__getitem__, keys):
        count, memory = len(flat).to_bytes(8, "little"), flat.view(torch.uint8).numpy()
        if file.read(8) != count or file.readinto(memory) != len(memory):  # type: ignore[attr-defined]
            raise EOFError("it ends too early")
    return found
