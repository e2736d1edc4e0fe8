"""Stores nested state as a JSON file for its structure and a safetensors file for its tensors."""

import importlib
import json
import math
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from safetensors import safe_open


@runtime_checkable
class Stateful(Protocol):
    """A part of the training state that is the same on every rank, such as a torch module or an optimizer."""

    def state_dict(self) -> Mapping[str, Any]:
        """Describe the present state.

        Returns:
            Tensors, arrays and plain values, nested in any way.
        """

    def load_state_dict(self, state: Any, /) -> object:
        """Restore a saved state.

        Args:
            state: What `state_dict` returned.

        Returns:
            Anything. The result is ignored.
        """


@runtime_checkable
class FolderState(Protocol):
    """A part of the training state that writes its own files, such as an Orbax tree or a replay buffer."""

    def save_to(self, folder: Path, /) -> None:
        """Write the state. Every rank calls this.

        Args:
            folder: An existing folder inside the checkpoint, the same for all ranks.
        """

    def load_from(self, folder: Path, /) -> None:
        """Restore the state. Every rank calls this.

        Args:
            folder: The folder that `save_to` wrote.
        """


Part = Stateful | FolderState | dict[str, Any]
State = Mapping[str, Part]


class Snapshot:
    """A part's state, split into the JSON outline and the tensors that its files will hold.

    Args:
        name: The part's name.
        tree: The part's state dict.
        buffers: If given, the tensors are copied into these buffers, so that training can go on while they are written.
            The next snapshot reuses them. Without buffers, the snapshot refers to the live tensors.
    """

    def __init__(self, name: str, tree: Any, buffers: dict[str, Any] | None = None) -> None:
        self.name, found = name, dict[str, Any]()
        self.outline = json.dumps(_encode(tree, (name,), found), allow_nan=False)
        self.sharded = {key: x for key, x in found.items() if _is_sharded(x)}
        self.tensors = {key: x for key, x in found.items() if key not in self.sharded}
        if buffers is not None:
            self.tensors = {key: _copy(x, buffers.pop(key, None)) for key, x in self.tensors.items()}
            buffers.clear()
            buffers.update(self.tensors)

    def write(self, folder: Path) -> None:
        """Write NAME.json and, if there are tensors, NAME.safetensors with their dotted paths as keys."""
        outline, weights = folder / f"{self.name}.json", folder / f"{self.name}.safetensors"
        outline.write_text(self.outline)
        if self.tensors:
            _write_tensors(weights, dict(self.tensors))
            shutil.copymode(outline, weights)  # safetensors makes its files private, whatever the umask.

    def write_shards(self, folder: Path) -> None:
        """Write NAME.shards, which holds the tensors that are split over the ranks. Every rank calls this."""
        if self.sharded:
            _shards().write_shards(folder / f"{self.name}.shards", self.sharded)


def write_tree(folder: Path, name: str, tree: Any) -> None:
    """Write nested tensors and plain values as NAME.json and NAME.safetensors."""
    Snapshot(name, tree).write(folder)


def load_part(folder: Path, name: str, part: Stateful, sharded: bool) -> None:
    """Load the saved part `name` into `part`. With `sharded`, each rank reads only its shards."""
    tree = read_tree(folder, name, sharded)
    part.load_state_dict(_shards().placed_like(part, tree) if sharded else tree)
    for group in getattr(part, "param_groups", ()):
        for weight in group["params"] if group.get("fused") else ():
            _lay_out_like(weight, part.state.get(weight, {}))  # type: ignore[attr-defined]


def _lay_out_like(weight: Any, moments: dict[str, Any]) -> None:
    """Give an optimizer's moments the strides of their weight, which differ from the file's under channels_last.

    A fused optimizer pairs elements by their place in memory.
    """
    for key, x in moments.items():
        if getattr(x, "shape", None) == weight.shape and x.stride() != weight.stride():
            moments[key] = sys.modules["torch"].empty_like(weight, dtype=x.dtype).copy_(x)


def read_tree(folder: Path, name: str, sharded: bool = False) -> Any:
    """Read what `write_tree` wrote. Saved shards are joined, or with `sharded` split over the present ranks."""
    files: dict[str, Any] = {}

    def tensor(key: str, framework: str) -> Any:
        if framework not in files:
            files[framework] = _open_tensors(folder / f"{name}.safetensors", framework)
        return files[framework].get_tensor(key)

    shards = cache(lambda: _shards().read_shards(folder / f"{name}.shards", sharded))
    readers: dict[str, Callable[[Any], Any]] = {
        "$dict": dict,
        "$tuple": tuple,
        "$float": float,
        "$bytes": bytes.fromhex,
        "$torch": lambda key: tensor(key, "pt").clone(),  # The copy is aligned, and frees the mapped file.
        "$shards": lambda key: shards()[key],
        "$numpy": lambda key: tensor(key, "np").copy(),
        "$scalar": lambda key: tensor(key, "np")[()],
    }

    def decode(node: dict[str, Any]) -> Any:
        tag = next(iter(node), "")
        return readers[tag](node[tag]) if tag in readers else node

    return json.loads((folder / f"{name}.json").read_bytes(), object_hook=decode)


def _open_tensors(path: Path, framework: str) -> Any:
    if not re.search(r"[\udc80-\udcff]", str(path)):
        return safe_open(path, framework)
    with path.open("rb") as file:  # The name is not UTF-8, and safetensors opens no other.
        return safe_open(f"/dev/fd/{file.fileno()}", framework)


def _encode(value: Any, path: tuple[Any, ...], tensors: dict[str, Any]) -> Any:
    """Return the JSON form of a value. Its tensors go into `tensors`, and the JSON names them by their keys."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if is_torch or (hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"):
        key = ".".join(map(str, path[1:]))
        while key in tensors:  # {"a.b": x} and {"a": {"b": y}} have the same dotted path.
            key += "'"
        tensors[key] = value if is_torch else np.asarray(value, order="C")
        if is_torch:
            return {"$shards" if _is_sharded(value) else "$torch": key}
        return {"$scalar" if isinstance(value, np.generic) else "$numpy": key}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if type(value) in (list, tuple):
        items = [_encode(item, (*path, i), tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        values = {key: _encode(item, (*path, key), tensors) for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in values):
            return values
        return {"$dict": [[_encode(key, (*path, key), tensors), item] for key, item in values.items()]}
    where = ".".join(map(str, path))
    raise TypeError(f"cannot save {where}: it is a {type(value).__name__}, not a tensor, an array or a plain value")


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _shards() -> Any:
    """Import the module for sharded tensors by its name, since the rest of the core needs no torch."""
    return importlib.import_module("trainkeel.torch.distributed.checkpoint")


def _copy(tensor: Any, buffer: Any) -> Any:
    """Copy a tensor to the host, into `buffer` if that fits. Reusing memory is several times faster than allocating."""
    fits = type(buffer) is np.ndarray if isinstance(tensor, np.ndarray) else hasattr(buffer, "copy_")
    fits = fits and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype)
    if isinstance(tensor, np.ndarray):
        buffer = buffer if fits else np.empty_like(tensor)
        np.copyto(buffer, tensor)
        return buffer
    if not fits:
        buffer = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return buffer.copy_(tensor.detach())


def _write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        from safetensors.numpy import save_file as save_arrays

        save_arrays(tensors, path)
        return
    from safetensors.torch import save_file

    torch, seen = sys.modules["torch"], set()
    for key, value in tensors.items():
        tensor = (torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().cpu()).contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.clone() if storage in seen else tensor  # safetensors refuses tied weights.
        seen.add(storage)
    save_file(tensors, path)
