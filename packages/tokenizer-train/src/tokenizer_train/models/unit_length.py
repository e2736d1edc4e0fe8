"""Scaling vectors to unit length, which the RMS norms and the quantizer share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.torch.kernels import use_fast_path

MIN_LENGTH = 1e-12  # It keeps a zero vector finite.


def unit(x: Tensor) -> Tensor:
    """Scale x to unit length along its last axis, in float32."""
    # The fast path stays for its memory: without it, the published presets save a fifth more activations.
    if x.requires_grad and not torch.compiler.is_compiling() and use_fast_path():
        y: Tensor = _UnitFromOutput.apply(x.float())
        return y
    return F.normalize(x.float(), dim=-1, eps=MIN_LENGTH)


class _UnitFromOutput(torch.autograd.Function):
    """Computes the gradient from the output, which the next operation saves anyway. Autograd also saves the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(MIN_LENGTH)
        y = x / length
        ctx.save_for_backward(y, length)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, length = ctx.saved_tensors
        # The part of the gradient along y would only change the length, so it is removed.
        along = (grad * y).sum(-1, keepdim=True)
        return torch.addcmul(grad, y, along, value=-1).div_(length)
