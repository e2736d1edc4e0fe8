"""Large float32 matmuls through oneDNN, on the CPUs where it is the faster library. The plain form is `F.linear`.

torch sends float32 matmuls to MKL, which leaves AVX-512 unused on AMD's CPUs and so takes up to twice as long. The
choice follows from the CPU's make and the shapes, never from a timing, so that a run repeats exactly. Only linear
layers take this path: sending attention's matmuls to oneDNN as well makes small models slower.
"""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkeel.torch.kernels import switch

M = TypeVar("M", bound=nn.Module)
# For smaller matmuls, oneDNN's set-up and its copies cost more than it saves.
MIN_MULTIPLICATIONS = 2**23
MIN_SIDE = 48


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """Say whether `linear` uses oneDNN for x [..., inputs] and weight [outputs, inputs]."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() * len(weight) < MIN_MULTIPLICATIONS:
        return False
    return (
        switch.is_amd_with_avx512()
        and switch.use_fast_path("mkldnn._linear_pointwise")
        and bool(torch.backends.mkldnn.enabled)
        and min(*weight.shape, x.numel() // x.shape[-1]) >= MIN_SIDE
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        # Tensor subclasses, tracers and transforms such as vmap do not know the private operator.
        and type(x) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


class _OneDnnLinear(torch.autograd.Function):
    """oneDNN's linear operator, which has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        grad_x = None if weight is None else linear(grad, weight.T)
        grad_weight = None if x is None else outer_sum(rows, x.flatten(0, -2))
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, up to rounding."""
    y: Tensor = _OneDnnLinear.apply(x, weight, bias) if takes_onednn(x, weight) else F.linear(x, weight, bias)
    return y


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """Return aᵀ·b, [A, B], for a [rows, A] and b [rows, B].

    oneDNN makes a transposed copy of the first factor, so the narrower matrix goes first.
    """
    return linear(a.T, b.T) if a.shape[1] <= b.shape[1] else linear(b.T, a.T).T


class Linear(nn.Linear):
    """An `nn.Linear` that uses oneDNN where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def with_fast_linears(model: M) -> M:
    """Turn each plain `nn.Linear` of a model into a `Linear`, in place. The weights and their names stay the same."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model
