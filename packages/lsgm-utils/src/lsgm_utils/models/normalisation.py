"""BatchNorm over the examples of all ranks, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorm(nn.SyncBatchNorm):
    """In place of torch's SyncBatchNorm, which on several ranks needs CUDA and waits for it in every layer."""

    use_batch = False  # In eval mode too, without touching the running statistics.

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-5, momentum=0.05)

    def forward(self, input: Tensor) -> Tensor:
        if self.use_batch:
            return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        if self.training and dist.is_initialized() and dist.get_world_size() > 1:
            return self._across_ranks(input)
        return super().forward(input)

    def _across_ranks(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            each = x.new_zeros(dist.get_world_size(), 2, x.shape[1], dtype=torch.float32)
            each[dist.get_rank()] = torch.stack(torch.var_mean(x.float(), _axes(x), correction=0))
            dist.all_reduce(each)
            between, mean = torch.var_mean(each[:, 1], 0, correction=0)  # Every rank has a share of the same size.
            var = each[:, 0].mean(0) + between
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            count = x.numel() // x.shape[1] * dist.get_world_size()
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked.float() if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(var * count / (count - 1), rate)
        gain, bias = (self.weight, self.bias) if self.affine else (torch.ones_like(mean), torch.zeros_like(mean))
        y: Tensor = _Normalise.apply(x, gain, bias, mean, (var + self.eps).rsqrt())
        return y


def _axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _like_channels(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


class _Normalise(torch.autograd.Function):
    """By the mean and 1/σ of all ranks' x. It keeps only x, where autograd would keep three float32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, mean, inverse)
        gain, bias, mean, inverse = _like_channels(x, gain, bias, mean, inverse)
        return torch.addcmul(bias, x - mean, gain * inverse).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *vectors = ctx.saved_tensors
        gain, mean, inverse = _like_channels(x, *vectors)
        unit, grad = (x - mean).mul_(inverse), grad.float()
        dgain, dbias = (grad * unit).sum(_axes(x)), grad.sum(_axes(x))
        dist.all_reduce(means := torch.stack([dgain, dbias]) / (x.numel() // x.shape[1] * dist.get_world_size()))
        along, shift = _like_channels(x, *means)
        return (grad - unit.mul_(along).add_(shift)).mul_(gain * inverse).to(x.dtype), dgain, dbias, None, None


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
