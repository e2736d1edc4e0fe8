"""BatchNorm over the examples of all ranks, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorm(nn.SyncBatchNorm):
    """torch's SyncBatchNorm, which on several ranks needs CUDA, with a plain version for the other devices."""

    use_batch = False  # In eval mode too, without touching the running statistics.

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-5, momentum=0.05)

    def forward(self, input: Tensor) -> Tensor:
        if self.use_batch:
            return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        if self.training and not input.is_cuda and dist.is_initialized() and dist.get_world_size() > 1:
            return self._across_ranks(input.float()).to(input.dtype)
        return super().forward(input)

    def _across_ranks(self, x: Tensor) -> Tensor:
        axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        mean = _mean_over_ranks(x.mean(axes))  # Every rank has a share of the same size.
        x = x - mean.view(shape)
        var = _mean_over_ranks(x.square().mean(axes))
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            count = x.numel() // x.shape[1] * dist.get_world_size()
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked.float() if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach(), rate)
            self.running_var.lerp_(var.detach() * count / (count - 1), rate)
        x = x * (var + self.eps).rsqrt().view(shape)
        return x * self.weight.view(shape) + self.bias.view(shape) if self.affine else x


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x)
        return x.div_(dist.get_world_size())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _MeanOverRanks.forward(ctx, gradient)


def _mean_over_ranks(x: Tensor) -> Tensor:
    mean: Tensor = _MeanOverRanks.apply(x)
    return mean


def synchronise(network: nn.Module) -> None:
    """Replace torch's BatchNorm layers in a user's network by ours, with the same tensors and settings."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
                layer = BatchNorm(1)
                vars(layer).update(vars(child))
                setattr(parent, name, layer)


def running_statistics(network: nn.Module) -> list[Tensor]:
    layers = (layer for layer in network.modules() if isinstance(layer, _BatchNorm))
    return [x for layer in layers for x in (layer.running_mean, layer.running_var) if x is not None]


@contextmanager
def batch_statistics(network: nn.Module, enabled: bool = True) -> Iterator[None]:
    layers = [layer for layer in network.modules() if isinstance(layer, BatchNorm)]
    try:
        for layer in layers:
            layer.use_batch = enabled
        yield
    finally:
        for layer in layers:
            layer.use_batch = False
