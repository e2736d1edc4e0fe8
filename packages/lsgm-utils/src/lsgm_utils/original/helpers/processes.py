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
    """Replace a tensor, in place, with its mean over all ranks.

    Args:
        t: A floating-point tensor.
        is_distributed: Whether there is a process group. Without one, nothing happens.

    Raises:
        ValueError: If the tensor holds integers.
    """
    if not is_distributed:
        return
    if not t.is_floating_point():
        raise ValueError(f"a tensor of {t.dtype} cannot hold a mean; use reduce_tensor")
    t.copy_(reduce_tensor(t, dist.get_world_size()))


def reduce_tensor(tensor: Tensor, world_size: int) -> Tensor:
    """Average a tensor over all ranks.

    Args:
        tensor: This rank's values, which are left as they are.
        world_size: The number of ranks.

    Returns:
        The mean, as a new tensor.
    """
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    if world_size > 1 or dist.is_initialized():
        dist.all_reduce(total)
    return total / world_size


def average_params(params: Iterable[Tensor], is_distributed: bool) -> None:
    """Replace parameters, in place, with their means over all ranks.

    Args:
        params: The parameters.
        is_distributed: Whether there is a process group. Without one, nothing happens.
    """
    for param in params:
        average_tensor(param, is_distributed)


@torch.no_grad()
def broadcast_params(params: Iterable[Tensor], is_distributed: bool) -> None:
    """Give every rank the parameters of rank 0.

    Args:
        params: The parameters. Frozen ones are copied too, since each rank draws its own Fourier embedding.
        is_distributed: Whether there is a process group. Without one, nothing happens.
    """
    for param in params if is_distributed else ():
        values = param.detach().contiguous()
        dist.broadcast(values, 0)
        param.copy_(values)


def average_gradients(params: Iterable[Tensor], is_distributed: bool) -> None:
    """Replace gradients with their means over all ranks, in one all-reduce for each 128 MiB.

    Args:
        params: The parameters. Frozen ones are skipped, and a missing gradient counts as zero.
        is_distributed: Whether there is a process group. Without one, nothing happens.
    """
    if is_distributed:
        average_in_buckets(params)


average_gradients_naive = average_gradients  # The original has a second implementation with the same result.


def init_processes(rank: int, size: int, fn: Callable[[Any], object], args: Any) -> None:
    """Run a function inside a process group, which uses NCCL if there is CUDA and gloo otherwise.

    Args:
        rank: This process's rank.
        size: The number of ranks.
        fn: The function, which is called as `fn(args)`.
        args: The original's arguments. `master_address` is rank 0's host, and `local_rank` is this process's GPU. The
            port is the environment's `MASTER_PORT`, or else 6020.
    """
    os.environ["MASTER_ADDR"] = args.master_address
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
    if torch.cuda.is_available():
        torch.cuda.set_device(args.local_rank)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", "env://", rank=rank, world_size=size)
    try:
        fn(args)
        dist.barrier()
    finally:
        dist.destroy_process_group()
