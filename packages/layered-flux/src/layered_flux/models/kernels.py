"""GELU and the RMS norm for eager float32 on a CPU, where torch's own are several times slower."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# GELU's tanh form is x·sigmoid(LINEAR·x + CUBIC·x³).
LINEAR = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * LINEAR


def _applies(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32


def _gate(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_full((), LINEAR), x, x, value=CUBIC).mul_(x).sigmoid_()


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _gate(x).mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.gelu_backward(grad, *ctx.saved_tensors, approximate="tanh")


class Gelu(nn.Module):
    """The tanh form."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Gelu.apply(x) if _applies(x) else F.gelu(x, approximate="tanh")
        return y


class ProjectedGelu(Gelu):
    """In place of the first layer of diffusers' `FeedForward`, with its key."""

    def __init__(self, proj: nn.Module) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.proj(x))


def rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    if not _applies(x) or torch.is_grad_enabled() or norm.eps is None:
        y: Tensor = norm(x)
        return y
    squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return (x * squares.div_(x.shape[-1]).add_(norm.eps).rsqrt_()).mul_(norm.weight)
