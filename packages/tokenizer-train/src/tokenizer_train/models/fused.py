"""Operations that eager torch does in many passes over memory, written in fewer. The compiler gets the plain forms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.torch.kernels import linear, outer_sum, use_fast_path

LOGITS_AT_ONCE = 2**22


def _takes_fast_path(x: Tensor) -> bool:
    eager_on_cpu = not torch.compiler.is_compiling() and x.is_cpu
    return eager_on_cpu and x.dtype in (torch.float32, torch.bfloat16) and use_fast_path()


def dropout(x: Tensor, p: float) -> Tensor:
    """On a CPU, where drawing is most of the cost, one draw serves four elements; p is then rounded to 1/65,536."""
    dropped = round(p * 2**16)
    if not _takes_fast_path(x) or not 0 < dropped < 2**16:
        return F.dropout(x, p)
    bits = x.new_empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: x.numel()].view(x.shape).ge_(dropped - 2**15).to(x.dtype)
    scale = 2**16 / (2**16 - dropped)
    return x * kept.mul_(scale) if x.dtype == torch.float32 else (x * kept).mul_(scale)  # bfloat16 would round it.


class _LinearCrossEntropy(torch.autograd.Function):
    """A block of the vocabulary at a time. Its one buffer stays in the cache, and is small enough to be reused.

    It holds exp(logit − the block's largest) for all ids but the target. What is left of the softmax is a factor for
    each row, and goes to the narrow matrices.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        width, blocks, peaks, sums = max(LOGITS_AT_ONCE // len(h), 256), [], [], []
        right = h.new_zeros(len(h), dtype=torch.float32)  # The targets' logits.
        for start in range(0, len(weight), width):
            block = linear(h, weight[start : start + width])
            at = (targets - start).clamp(0, block.shape[1] - 1)[:, None]
            here = at == targets[:, None] - start
            right += (block.gather(1, at) * here)[:, 0]
            peaks.append(block.amax(-1, keepdim=True))
            block.sub_(peaks[-1]).exp_()
            blocks.append(block.scatter_(1, at, block.gather(1, at) * ~here))
            sums.append(block.sum(-1, keepdim=True))
        peak = torch.cat(peaks, 1).float()  # [n, blocks]
        odds = (peak + torch.cat(sums, 1).float().log()).logsumexp(1) - right  # Of any other id against the target.
        nats = F.softplus(odds)
        ctx.save_for_backward(h, weight, targets, (peak - (right + nats)[:, None]).exp(), odds.sigmoid(), *blocks)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        h, weight, targets, shares, wrong, *blocks = ctx.saved_tensors
        factors, pull = (shares * grad[:, None]).split(1, 1), -(wrong * grad)[:, None]
        dh = dweight = None
        if ctx.needs_input_grad[0]:
            dh = weight[targets] * pull
            for block, part, factor in zip(blocks, weight.split(blocks[0].shape[1]), factors, strict=True):
                dh.addcmul_(linear(block, part.T), factor)
        if ctx.needs_input_grad[1]:
            parts = [outer_sum(block, (h * x).to(h.dtype)) for block, x in zip(blocks, factors, strict=True)]
            dweight = torch.cat(parts).float().index_add_(0, targets, h * pull)
        return dh, dweight, None


def linear_cross_entropy(h: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The float32 nats [n] of `targets` [n] under the logits h·weightᵀ, for h [n, D] and weight [V, D] of one dtype."""
    if not _takes_fast_path(h) or not h.requires_grad or len(h) * len(weight) <= LOGITS_AT_ONCE:
        return F.cross_entropy(linear(h, weight).float(), targets, reduction="none")
    nats: Tensor = _LinearCrossEntropy.apply(h, weight, targets)
    return nats
