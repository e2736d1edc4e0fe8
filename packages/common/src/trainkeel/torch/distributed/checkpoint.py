"""Sharded tensors on disk, through Distributed Checkpoint. Any number of ranks reads what any other wrote."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as distributed

from trainkeel.errors import RunError, UserError
from trainkeel.torch.distributed.fsdp import mesh, split_like

_RECORDS = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        dcp.save(dict(tensors), storage_writer=_Writer(folder), planner=dcp.DefaultSavePlanner(False))
    except dcp.CheckpointException as error:
        raise RunError(f"could not write {folder}: {_cause(error)}; what was saved before is intact") from None


def read_shards(folder: Path, sharded: bool) -> dict[str, Tensor]:
    """All tensors: whole on the host, or split over the present ranks. No rank waits for another."""
    reader = _Reader(folder)
    tensors: dict[str, Tensor] = {}
    for key, about in reader.read_metadata().state_dict_metadata.items():
        placed: dict[str, Any] = {"device_mesh": mesh(), "placements": [distributed.Shard(0)]} if sharded else {}
        tensors[key] = (distributed if sharded else torch).empty(about.size, dtype=about.properties.dtype, **placed)
    try:
        with warnings.catch_warnings(action="ignore"):  # That it loads in a single process.
            dcp.load(tensors, storage_reader=reader, planner=dcp.DefaultLoadPlanner(False), no_dist=True)
    except dcp.CheckpointException as error:
        raise UserError(f"{folder} cannot be read: {_cause(error)}") from None
    return tensors


def placed_like(part: object, state: Any) -> Any:
    """A model's or an optimizer's saved state, with what was saved whole split as the part's weights are."""
    if isinstance(part, nn.Module):
        own = part.state_dict()
        return {name: split_like(own.get(name), x) for name, x in state.items()}
    if isinstance(part, torch.optim.Optimizer):
        weights = [p for group in part.param_groups for p in group["params"]]
        moments = {i: {k: split_like(weights[i], x) for k, x in kept.items()} for i, kept in state["state"].items()}
        return state | {"state": moments}
    return state


def _cause(error: Any) -> str:
    cause = next(iter(error.failures.values()))[0]
    return str(cause.__context__ if isinstance(cause.__context__, OSError) else cause)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would add the folder's path and a random id, so that equal states gave different files."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        path = Path(self.path, ".metadata")
        with path.open("rb") as file:
            try:
                metadata = _Records(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} is refused: {error}") from None
        if any(Path(x.relative_path).name != x.relative_path for x in metadata.storage_data.values()):
            raise UserError(f"{path} is refused: it names a file outside its folder")
        return metadata


class _Records(pickle.Unpickler):
    """torch's own reader would run whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)
