"""Averaging gradients over ranks, and measuring their norms."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkeel.errors import RunError
from trainkeel.torch.distributed.fsdp import is_sharded, local
from trainkeel.torch.distributed.launch import control_group

BUCKET_BYTES = 2**27
# A backward pass raises RuntimeError for many reasons, so only the words of gloo or NCCL tell that a rank has gone.
LOST_RANK = re.compile("(closed|reset) by peer|Broken pipe|remote process exited")


@torch.no_grad()
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each gradient by its mean over all ranks. In a single process, this does nothing.

    Call it after the backward pass. The buckets are the same from the first step on, so a resumed run is exact on any
    number of ranks. For a large model, `Updater.overlap` does the same work during the backward pass.

    Args:
        parameters: The same parameters, in the same order, on every rank. A missing gradient counts as zero.

    Raises:
        RunError: If another rank has died.
    """
    if is_alone():
        return
    for bucket in _buckets([p for p in parameters if p.requires_grad]):
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in bucket])
        with reporting_lost_ranks():
            dist.all_reduce(flat)
        means = flat.div_(dist.get_world_size()).split([p.numel() for p in bucket])
        for p, grad in zip(bucket, means, strict=True):
            p.grad = (torch.empty_like(p) if p.grad is None else p.grad).copy_(grad.view(p.shape))


def used_on_any_rank(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters that have a gradient on at least one rank.

    Ranks can differ in this, for example under layer drop. They compare on the host, so that none waits for its GPU.
    """
    used = [p.grad is not None for p in parameters]
    if parameters and not is_alone():
        group = control_group()
        counts = torch.tensor(used, dtype=torch.int32, device=parameters[0].device if group is None else "cpu")
        with reporting_lost_ranks():
            dist.all_reduce(counts, group=group)
        used = counts.tolist()
    return list(compress(parameters, used))


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Turn the error of a collective whose peer has died into a `RunError` of one line."""
    try:
        yield
    except RuntimeError as error:
        if not LOST_RANK.search(str(error)):
            raise
        raise RunError(f"rank {dist.get_rank()} has lost another rank; the same command continues the run") from error


def is_alone() -> bool:
    """Return whether this process is the only rank."""
    return not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Split parameters into consecutive groups of about `BUCKET_BYTES`."""
    start = size = 0
    for end, parameter in enumerate(parameters, 1):
        size += parameter.nbytes
        if size >= BUCKET_BYTES or end == len(parameters):
            yield parameters[start:end]
            start, size = end, 0


def gradient_norms(model: nn.Module) -> dict[str, Tensor]:
    """Measure each parameter's gradient.

    Args:
        model: A model after a backward pass. If it is sharded, every rank must call this.

    Returns:
        The L2 norm of each gradient by parameter name, as scalars on the model's device. Parameters without a gradient
        are left out.
    """
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return dict(zip(grads, gradient_norms_of(list(grads.values())), strict=True)) if grads else {}


def gradient_norms_of(gradients: list[Tensor]) -> Tensor:
    """Return the L2 norms, [len(gradients)]. If some gradients are sharded, the whole ones must agree on all ranks."""
    norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients]))
    if any(map(is_sharded, gradients)):
        norms.square_()
        for index, gradient in enumerate(gradients):
            if not is_sharded(gradient):  # Every rank adds it, but it must count once.
                norms[index] /= dist.get_world_size()
        dist.all_reduce(norms)
        norms.sqrt_()
    return norms
