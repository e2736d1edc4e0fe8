"""A safe reader for the format that `torch.save` wrote before torch 1.6.

The published Inception and LPIPS weights have this format, and so do tensors inside plain pickles. Newer releases of
torch read it only with `weights_only=False`, which runs any code that a file names.

A file is five pickles: a magic number, a version, a description of the machine, the saved object, and the keys of its
storages. For each key there follow the number of elements, as 8 bytes, and the elements.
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
    """An unpickler that builds only arrays, tensors, plain values and the types in `allowed`.

    A storage becomes a flat tensor, so that torch checks the bounds of every view of it.

    Args:
        file: The open file, positioned at the start of a pickle.
        allowed: Further types. Each is a type, or a pair of a type and its name in the pickle.
    """

    def __init__(self, file: BinaryIO, allowed: Sequence[Any] = ()) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        start = file.tell()
        # A file may not claim more memory for its storages than it has bytes left.
        self._unclaimed = file.seek(0, io.SEEK_END) - start
        file.seek(start)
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
        for entry in allowed:
            kind, name = entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
            self._known[name] = kind

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy.core.", "numpy._core.").replace("torch.cuda.", "torch.")
        if key not in self._known:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return self._known[key]

    def persistent_load(self, pid: Any) -> Tensor:
        """Return a storage that is still all zeros. Its elements come later in the file."""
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
    """Read the object that a file in the legacy format holds."""
    if Unpickler(file).load() != MAGIC or Unpickler(file).load() != VERSION:
        raise ValueError("torch.save did not write it")
    Unpickler(file).load()  # The description of the machine is not needed.
    reader = Unpickler(file, allowed)
    found = reader.load()
    keys = Unpickler(file).load()
    if sorted(keys) != sorted(reader.storages):
        raise ValueError("its list of storages is not that of its tensors")
    for key in keys:
        count = len(reader.storages[key]).to_bytes(8, "little")
        memory = reader.storages[key].view(torch.uint8).numpy()
        if file.read(8) != count or file.readinto(memory) != len(memory):  # type: ignore[attr-defined]
            raise EOFError("it ends too early")
    return found
