"""Saving and loading sharded tensors with torch's Distributed Checkpoint.

A checkpoint can be read by another number of ranks than wrote it.
"""

import pickle
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as distributed

from trainkeel.errors import RunError, UserError
from trainkeel.torch.distributed.fsdp import mesh, split_like

# The types that a metadata file may name, by module.
_METADATA_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write this rank's shards of the tensors into `folder`. Every rank must call this."""
    try:
        dcp.save(dict(tensors), storage_writer=_Writer(folder), planner=dcp.DefaultSavePlanner(False))
    except dcp.CheckpointException as error:
        raise RunError(f"could not write {folder}: {_cause(error)}; what was saved before is intact") from None


def read_shards(folder: Path, sharded: bool) -> dict[str, Tensor]:
    """Read all tensors in `folder`. No rank waits for another.

    With `sharded`, they are split over the current ranks. Otherwise, they are whole and on the host.
    """
    reader = _Reader(folder)
    tensors: dict[str, Tensor] = {}
    empty: Any = torch.empty
    if sharded:
        empty = partial(distributed.empty, device_mesh=mesh(), placements=[distributed.Shard(0)])
    for key, metadata in reader.read_metadata().state_dict_metadata.items():
        tensors[key] = empty(metadata.size, dtype=metadata.properties.dtype)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that it loads in a single process.
            dcp.load(tensors, storage_reader=reader, planner=dcp.DefaultLoadPlanner(False), no_dist=True)
    except dcp.CheckpointException as error:
        raise UserError(f"{folder} cannot be read: {_cause(error)}") from None
    return tensors


def placed_like(part: object, state: Any) -> Any:
    """Return a model's or an optimizer's saved state, with whole tensors sharded as the weights of `part` are."""
    if isinstance(part, nn.Module):
        own = part.state_dict()
        return {name: split_like(own.get(name), x) for name, x in state.items()}
    if isinstance(part, torch.optim.Optimizer):
        weights = [p for group in part.param_groups for p in group["params"]]
        moments = {
            index: {name: split_like(weights[index], x) for name, x in saved.items()}
            for index, saved in state["state"].items()
        }
        return state | {"state": moments}
    return state


def _cause(error: Any) -> str:
    """Return the message of the first rank's failure in a `CheckpointException`."""
    cause = next(iter(error.failures.values()))[0]
    return str(cause.__context__ if isinstance(cause.__context__, OSError) else cause)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leave out the folder's path and a random id, so that equal states give equal files."""


class _Reader(dcp.FileSystemReader):
    """Reads a checkpoint without trusting its metadata file."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        path = Path(self.path, ".metadata")
        with path.open("rb") as file:
            try:
                metadata = _MetadataUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} is refused: {error}") from None
        if any(Path(x.relative_path).name != x.relative_path for x in metadata.storage_data.values()):
            raise UserError(f"{path} is refused: it names a file outside its folder")
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the types that checkpoint metadata needs. torch's own reader would run any code in the file."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_TYPES.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)
