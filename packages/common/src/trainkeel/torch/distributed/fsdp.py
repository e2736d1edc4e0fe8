"""Sharding with FSDP2. Each rank holds a slice of every weight, and a block is whole only while it runs."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainkeel.ranks import Ranks

M = TypeVar("M", bound=nn.Module)


def shard(model: M, blocks: Iterable[nn.Module], ranks: Ranks, replicated: Collection[nn.Parameter] = ()) -> M:
    """Shard a model in place, if `run.strategy` is `fsdp` and there are several ranks.

    All ranks must then call the model equally often.

    Args:
        model: The model. Its weights may still be on the host; they move to the device as they are sharded.
        blocks: The submodules that are gathered one at a time, inner ones first. Only a block's own `forward` may read
            its weights. The weights outside all blocks are gathered together.
        ranks: The ranks, usually a `Runtime`.
        replicated: Weights that stay whole on every rank.

    Returns:
        A second model on the same shards, to give to optimizers, averages and checkpoints. If nothing is sharded, this
        is `model` itself.
    """
    if not ranks.sharded:
        return model
    from torch.distributed.fsdp import fully_shard

    # FSDP's modules cannot be copied and swap their weights as they run, so a plain skeleton is copied first.
    skeleton = _copy_with(model, {name: nn.Parameter(p.to("meta")) for name, p in model.named_parameters()})
    units: list[nn.Module] = [*blocks, model]
    for module in units:
        module.register_forward_hook(_without_views)
        fully_shard(module, mesh=mesh(), ignored_params=set(replicated))
    return _copy_with(skeleton, dict(model.named_parameters()), dict(model.named_buffers()))


def unsharded(model: M) -> M:
    """Gather a sharded model, for example to evaluate it. Every rank must call this.

    Args:
        model: What `shard` has returned, or a copy of it.

    Returns:
        A frozen copy with whole weights, or the model itself if it is not sharded.
    """
    if not any(map(is_sharded, model.parameters())):
        return model
    weights: dict[str, Any] = {name: p.detach() for name, p in model.named_parameters()}
    whole = {name: nn.Parameter(p.full_tensor() if is_sharded(p) else p, False) for name, p in weights.items()}
    return _copy_with(model, whole)


@contextmanager
def outer_weights(model: Any) -> Iterator[None]:
    """Gather the weights outside a sharded model's blocks, so that methods other than `forward` can use them."""
    if not hasattr(model, "unshard"):
        yield
        return
    model.unshard()
    yield
    model.reshard()


def load_whole(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load whole weights into a model that may be sharded.

    Args:
        model: The model. If it is sharded, each rank keeps its own slice.
        weights: A state dict with exactly the model's names and shapes.
    """
    own = model.state_dict()
    model.load_state_dict({name: split_like(own.get(name), x) for name, x in weights.items()})


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor would cost every command a second.


def local(tensor: Any) -> Tensor:
    """Return this rank's slice of a tensor, sharing its memory. A whole tensor is returned as it is."""
    return cast(Tensor, tensor.detach().to_local() if is_sharded(tensor) else tensor)


def split_like(own: Any, given: Any) -> Any:
    """Shard `given` as `own` is sharded, if it is a whole tensor of the same shape. Otherwise, return it as it is."""
    if not is_sharded(own) or is_sharded(given) or not isinstance(given, Tensor) or given.shape != own.shape:
        return given
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(given, own.device_mesh, own.placements, src_data_rank=None)


@cache
def mesh() -> Any:
    """Return the one-dimensional device mesh of all ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu" if dist.get_backend() == "gloo" else "cuda", (dist.get_world_size(),))


def _without_views(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Clone outputs that are views. FSDP puts its backward hook on them, and writing to a view would drop the hook."""
    return tree_map_only(Tensor, lambda x: x if x._base is None else x.clone(), outputs)


@torch.no_grad()
def _copy_with(model: M, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None = None) -> M:
    """Copy a model's modules, with the given tensors in place of its own. By default, the buffers are shared."""
    memo = {id(p): parameters[name] for name, p in model.named_parameters()}
    memo |= {id(x): x if buffers is None else buffers[name] for name, x in model.named_buffers()}
    return copy.deepcopy(model, memo)
