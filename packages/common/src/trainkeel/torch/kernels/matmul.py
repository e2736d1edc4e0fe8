"""Large products through oneDNN where it is the faster library.

torch sends those in float32 to MKL, which leaves AVX-512 unused on AMD's CPUs and so takes up to twice as long. The
choice follows from the CPU's make and the shapes, never from a timing, so that a run repeats exactly.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

M = TypeVar("M", bound=nn.Module)
# Below these, oneDNN's set-up and its copies cost more than it saves.
MIN_MULTIPLICATIONS, MIN_SIDE = 2**23, 48
MAX_SCORES = 2**24  # Of an attention that keeps them all for its backward pass.


@cache
def _amd_with_avx512() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    return (info := Path("/proc/cpuinfo")).exists() and "AuthenticAMD" in info.read_text()


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """For x [..., K] and weight [N, K]. Compilers, tracers and transforms get the plain operator."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() * len(weight) < MIN_MULTIPLICATIONS:
        return False
    return (
        min(*weight.shape, x.numel() // x.shape[-1]) >= MIN_SIDE
        and x.dtype == weight.dtype == torch.float32
        and type(x) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and _amd_with_avx512()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not (torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        dweight = None if x is None else outer_sum(rows, x.flatten(0, -2))
        return (
            None if weight is None else linear(grad, weight.T),
            dweight,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, up to rounding."""
    y: Tensor = _OneDnnLinear.apply(x, weight, bias) if takes_onednn(x, weight) else F.linear(x, weight, bias)
    return y


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b for a [n, A] and b [n, B]. oneDNN copies the first factor, so that is the narrower one."""
    return linear(a.T, b.T) if a.shape[1] <= b.shape[1] else linear(b.T, a.T).T


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0, causal: bool = False
) -> Tensor:
    """`F.scaled_dot_product_attention`. To train in bfloat16 on those CPUs, its plain backend takes half the time."""
    attend = partial(F.scaled_dot_product_attention, q, k, v, mask, dropout, causal)
    trains = not torch.compiler.is_compiling() and q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16
    if not (trains and q.shape[:-1].numel() * k.shape[-2] <= MAX_SCORES and _amd_with_avx512()):
        return attend()
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # Despite its name, it holds for CPUs too.
    try:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        with sdpa_kernel(SDPBackend.MATH):
            return attend()
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def with_fast_linears(model: M) -> M:
    """Turn each plain `nn.Linear` in a model into a `Linear`, with the same weights and keys."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model
