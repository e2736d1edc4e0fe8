"""BatchNorm that normalises over the examples of all ranks, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint


class BatchNorm(nn.SyncBatchNorm):
    """A replacement for torch's SyncBatchNorm, which needs CUDA and makes the host wait for it in every layer."""

    use_batch = False  # Whether to use the batch's statistics even in eval mode, without updating the running ones.

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-5, momentum=0.05)

    def forward(self, input: Tensor) -> Tensor:
        if self.use_batch:
            return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        if self.training and dist.is_initialized() and dist.get_world_size() > 1:
            return self._across_ranks(input)
        return super().forward(input)

    def _across_ranks(self, x: Tensor) -> Tensor:
        ranks, channels = dist.get_world_size(), x.shape[1]
        moments = x.new_zeros(ranks, 2, channels, dtype=torch.float32)
        # Recomputing the moments in the backward pass saves autograd from keeping a float32 copy of x.
        moments[dist.get_rank()] = checkpoint(_moments, x, use_reentrant=False, preserve_rng_state=False)
        variances, means = _SumOverRanks.apply(moments).unbind(1)
        between, mean = torch.var_mean(means, 0, correction=0)  # Every rank has the same number of examples.
        var = variances.mean(0) + between
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            count = x.numel() // channels * ranks
            self.num_batches_tracked += 1
            momentum = 1 / self.num_batches_tracked.float() if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach(), momentum)
            self.running_var.lerp_(var.detach() * count / (count - 1), momentum)
        gain, bias = (self.weight, self.bias) if self.affine else (1, 0)
        scale = gain * torch.rsqrt(var + self.eps)
        shape = channels, *[1] * (x.ndim - 2)
        return (x * scale.view(shape) + (bias - mean * scale).view(shape)).to(x.dtype)


def _moments(x: Tensor) -> Tensor:
    """Return the variance and the mean of each channel of [B, C, ...], as [2, C]."""
    return torch.stack(torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0))


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. Torch's public one is deprecated, and its successor is private."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)


def synchronise(network: nn.Module) -> None:
    """Replace torch's BatchNorm layers in a user's network with `BatchNorm`, keeping their tensors and settings."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
                layer = BatchNorm(1)
                vars(layer).update(vars(child))
                setattr(parent, name, layer)


def running_statistics(network: nn.Module) -> list[Tensor]:
    """Return the running means and variances of all of a network's BatchNorm layers."""
    layers = (layer for layer in network.modules() if isinstance(layer, _BatchNorm))
    return [x for layer in layers for x in (layer.running_mean, layer.running_var) if x is not None]


@contextmanager
def batch_statistics(network: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Make a network's `BatchNorm` layers use each batch's own statistics within a `with` block, if `enabled`."""
    layers = [layer for layer in network.modules() if isinstance(layer, BatchNorm)]
    try:
        for layer in layers:
            layer.use_batch = enabled
        yield
    finally:
        for layer in layers:
            layer.use_batch = False
