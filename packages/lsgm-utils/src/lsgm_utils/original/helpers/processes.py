"""Joining a process group, and averaging over it."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainkeel.torch import average_gradients as average_in_buckets

DEFAULT_PORT = "6020"


@torch.no_grad()
def average_tensor(t: Tensor, is_distributed: bool) -> None:
    """Replace a floating-point tensor by its mean over ranks."""
    if not is_distributed:
        return
    if not t.is_floating_point():
        raise ValueError(f"a tensor of {t.dtype} cannot hold a mean; use reduce_tensor")
    t.copy_(reduce_tensor(t, dist.get_world_size()))


def reduce_tensor(tensor: Tensor, world_size: int) -> Tensor:
    """The mean over ranks, as a new tensor."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    if world_size > 1 or dist.is_initialized():
        dist.all_reduce(total)
    return total / world_size


def average_params(params: Iterable[Tensor], is_distributed: bool) -> None:
    for param in params:
        average_tensor(param, is_distributed)


@torch.no_grad()
def broadcast_params(params: Iterable[Tensor], is_distributed: bool) -> None:
    """Copy rank 0's values. Frozen ones are copied too: a Fourier embedding is drawn anew on each rank."""
    for param in params if is_distributed else ():
        dist.broadcast(values := param.detach().contiguous(), 0)
        param.copy_(values)


def average_gradients(params: Iterable[Tensor], is_distributed: bool) -> None:
    """Replace gradients by their means, in one flat reduce for each 128 MiB. Frozen parameters are skipped, and a
    missing gradient counts as zero."""
    if is_distributed:
        average_in_buckets(params)


def init_processes(rank: int, size: int, fn: Callable[[Any], object], args: Any) -> None:
    """Run `fn(args)` in a group at `args.master_address`: NCCL on the GPU `args.local_rank`, or gloo without CUDA."""
    os.environ["MASTER_ADDR"] = args.master_address
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(args.local_rank)
    dist.init_process_group("nccl" if cuda else "gloo", "env://", rank=rank, world_size=size)
    try:
        fn(args)
        dist.barrier()
    finally:
        dist.destroy_process_group()
