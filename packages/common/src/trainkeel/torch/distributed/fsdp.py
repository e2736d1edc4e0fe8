"""FSDP2: each rank holds a slice of every weight, and a block is whole only while it runs."""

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
    """Under `run.strategy=fsdp` on several ranks, shard `model` in place. All ranks must then call it equally often.

    Args:
        blocks: Gathered one at a time, inner ones first; the other weights together. Only a block's own `forward`
            may read its weights. They may still be on the host, and move to the device as they are sharded.
        replicated: Weights that stay whole on every rank.

    Returns:
        A model on the same shards, for optimizers, averages and checkpoints; `model` itself if nothing is sharded.
    """
    if not ranks.sharded:
        return model
    from torch.distributed.fsdp import fully_shard

    # FSDP's modules cannot be copied, and swap their weights as they run.
    view = _copy_with(model, {name: nn.Parameter(p.to("meta")) for name, p in model.named_parameters()})
    units: list[nn.Module] = [*blocks, model]
    for module in units:
        module.register_forward_hook(_without_views)
        fully_shard(module, mesh=mesh(), ignored_params=set(replicated))
    return _copy_with(view, dict(model.named_parameters()), dict(model.named_buffers()))


def unsharded(model: M) -> M:
    """A frozen, whole copy of what `shard` has returned, or the model itself if it is whole. Every rank calls it."""
    if not any(map(is_sharded, model.parameters())):
        return model
    weights: dict[str, Any] = {name: p.detach() for name, p in model.named_parameters()}
    whole = {name: nn.Parameter(p.full_tensor() if is_sharded(p) else p, False) for name, p in weights.items()}
    return _copy_with(model, whole)


@contextmanager
def outer_weights(model: Any) -> Iterator[None]:
    """Keep the weights outside a sharded model's blocks whole, so that other methods than `forward` can run."""
    if not hasattr(model, "unshard"):
        yield
        return
    model.unshard()
    yield
    model.reshard()


def load_whole(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_state_dict` of whole weights, into a model that may be sharded."""
    own = model.state_dict()
    model.load_state_dict({name: split_like(own.get(name), x) for name, x in weights.items()})


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor would cost every command a second.


def local(tensor: Any) -> Tensor:
    """This rank's slice, which shares its memory."""
    return cast(Tensor, tensor.detach().to_local() if is_sharded(tensor) else tensor)


def split_like(own: Any, given: Any) -> Any:
    """This rank's slice of `given`, if that is a whole tensor with the shape of the sharded `own`."""
    if not is_sharded(own) or is_sharded(given) or not isinstance(given, Tensor) or given.shape != own.shape:
        return given
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(given, own.device_mesh, own.placements, src_data_rank=None)


@cache
def mesh() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu" if dist.get_backend() == "gloo" else "cuda", (dist.get_world_size(),))


def _without_views(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """FSDP hangs its backward hook on the outputs, and a view that is later written to would lose it."""
    return tree_map_only(Tensor, lambda x: x if x._base is None else x.clone(), outputs)


@torch.no_grad()
def _copy_with(model: M, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None = None) -> M:
    """A copy of the modules alone, with these tensors in their places. By default it shares the buffers."""
    memo = {id(p): parameters[name] for name, p in model.named_parameters()}
    memo |= {id(x): x if buffers is None else buffers[name] for name, x in model.named_buffers()}
    return copy.deepcopy(model, memo)
