"""Gradients across ranks, and their size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkeel.torch.distributed.fsdp import is_sharded, local
from trainkeel.torch.distributed.launch import control_group

BUCKET_BYTES = 2**27


@torch.no_grad()
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each gradient by its mean over ranks; a missing one counts as zero. Nothing happens on one process.

    Unlike DistributedDataParallel's, the buckets are the same from the first step on, so a resume is exact on any
    number of ranks, and it does not matter which methods or losses led to the gradients.
    """
    if _alone():
        return
    for bucket in _buckets([p for p in parameters if p.requires_grad]):
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in bucket])
        dist.all_reduce(flat)
        for p, grad in zip(bucket, flat.div_(dist.get_world_size()).split([p.numel() for p in bucket]), strict=True):
            p.grad = (torch.empty_like(p) if p.grad is None else p.grad).copy_(grad.view(p.shape))


def used_on_any_rank(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Those with a gradient. Ranks can differ in that, as under layer drop; they agree on the host, not the device."""
    used = [p.grad is not None for p in parameters]
    if parameters and not _alone():
        group = control_group()
        counts = torch.tensor(used, dtype=torch.int32, device=parameters[0].device if group is None else "cpu")
        dist.all_reduce(counts, group=group)
        used = counts.tolist()
    return list(compress(parameters, used))


def _alone() -> bool:
    return not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    start = size = 0
    for end, parameter in enumerate(parameters, 1):
        size += parameter.nbytes
        if size >= BUCKET_BYTES or end == len(parameters):
            yield parameters[start:end]
            start, size = end, 0


def gradient_norms(model: nn.Module) -> dict[str, Tensor]:
    """The L2 norm of each parameter's gradient, left on its device."""
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return dict(zip(grads, gradient_norms_of(list(grads.values())), strict=True)) if grads else {}


def gradient_norms_of(gradients: list[Tensor]) -> Tensor:
    """[len(gradients)]. If some are sharded, those that are whole must be the same on every rank."""
    norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients]))
    if any(map(is_sharded, gradients)):
        norms.square_()
        for index in (index for index, gradient in enumerate(gradients) if not is_sharded(gradient)):
            norms[index] /= dist.get_world_size()
        dist.all_reduce(norms)
        norms.sqrt_()
    return norms
