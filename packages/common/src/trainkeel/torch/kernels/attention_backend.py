"""Choosing torch's attention backend for bfloat16 training on a CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainkeel.torch.kernels import switch

MAX_SCORES = 2**24  # The math backend keeps all attention scores for the backward pass, so their number is limited.


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0, causal: bool = False
) -> Tensor:
    """Return `F.scaled_dot_product_attention` of q, k and v, each [batch, heads, length, head size].

    For training in bfloat16 on an AMD CPU with AVX-512, this picks torch's math backend, which takes half the time of
    the default one there. In float32, the math backend is the slower one.
    """
    attend = partial(F.scaled_dot_product_attention, q, k, v, mask, dropout, causal)
    if torch.compiler.is_compiling() or not (q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16):
        return attend()
    scores = q.shape[:-1].numel() * k.shape[-2]
    if scores > MAX_SCORES or not (switch.is_amd_with_avx512() and switch.use_fast_path()):
        return attend()
    # Without this setting, the math backend computes in float32. Despite its name, it also holds for CPUs.
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    try:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        with sdpa_kernel(SDPBackend.MATH):
            return attend()
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)
