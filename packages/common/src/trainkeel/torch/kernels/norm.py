"""RMSNorm (Zhang and Sennrich, 2019), for which torch has no CPU kernel. The plain form is `F.rms_norm`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkeel.torch.kernels.switch import use_fast_path


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalise x [..., width] over its last axis and multiply it by `gain` [width]. The result has the gain's dtype.

    The fast path makes a small agent's update, or a step of a small FLUX, only about 3% shorter on a CPU. It stays
    because both are near or below their speed targets.
    """
    suits = x.is_cpu and x.dtype == gain.dtype == torch.float32 and not torch.compiler.is_compiling()
    if suits and use_fast_path("aten.native_layer_norm_backward"):
        y: Tensor = _RmsNormOnCpu.apply(x, gain, eps)
        return y
    # Under autocast, torch uses its fused kernel only if the input has the dtype of the gain.
    return F.rms_norm(x.to(gain.dtype), gain.shape, gain, eps)


def inverse_rms(x: Tensor, eps: Tensor) -> Tensor:
    """Return 1 / sqrt(mean(x²) + eps) over the last axis, for use without gradients."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RmsNormOnCpu(torch.autograd.Function):
    """Borrows LayerNorm's backward kernel, which nearly is RMSNorm's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        r = inverse_rms(x, x.new_full((), eps))
        ctx.save_for_backward(x, gain, r)
        return (x * r).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain, r = ctx.saved_tensors
        kernel = torch.ops.aten.native_layer_norm_backward.default
        wanted = True, ctx.needs_input_grad[1], False
        dx, dgain, _ = kernel(grad, x, gain.shape, torch.zeros_like(r), r, gain, None, wanted)
        # That kernel includes the gradient of subtracting the mean, which RMSNorm does not do, so it is added back.
        return dx.add_((grad @ gain).unsqueeze(-1).mul_(r), alpha=1 / x.shape[-1]), dgain, None
