"""The prior's output layer and cross-entropy as one operation, which needs less memory than the two apart.

Shapes: n rows, D width, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.torch.kernels import linear, outer_sum, use_fast_path

LOGITS_AT_ONCE = 2**22


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of `targets` [n] under the logits hidden·weightᵀ, in nats, as float32 [n].

    `hidden` is [n, D] and `weight` is [V, D], of the same dtype.
    """
    # The fast path stays for its memory. With the published 17,409 ids and 8 sequences, a training step of a prior of
    # 4 layers of width 128 peaked at 800 MB with it and at 1,061 MB without, on a Zen 3 core. That step also took 29%
    # less time, but a wider prior gains only a few percent.
    eager_on_cpu = not torch.compiler.is_compiling() and hidden.is_cpu
    is_large = len(hidden) * len(weight) > LOGITS_AT_ONCE
    has_fast_dtype = hidden.dtype in (torch.float32, torch.bfloat16)
    if eager_on_cpu and hidden.requires_grad and is_large and has_fast_dtype and use_fast_path():
        nats: Tensor = _BlockwiseCrossEntropy.apply(hidden, weight, targets)
        return nats
    return F.cross_entropy(linear(hidden, weight).float(), targets, reduction="none")


class _BlockwiseCrossEntropy(torch.autograd.Function):
    """Works on one block of the vocabulary at a time, and keeps one number for each logit where autograd keeps several.

    A block holds exp(logit − the block's largest logit) for all ids but the target. The rest of the softmax is one
    factor for each row and block. The backward pass applies it to the [n, D] matrices, not to the wide blocks.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        width = max(LOGITS_AT_ONCE // len(hidden), 256)
        blocks, peaks, sums = [], [], []
        target_logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
        for start in range(0, len(weight), width):
            block = linear(hidden, weight[start : start + width])  # [n, width]
            column = (targets - start).clamp(0, block.shape[1] - 1)[:, None]
            has_target = column == targets[:, None] - start
            target_logits += (block.gather(1, column) * has_target)[:, 0]
            peaks.append(block.amax(-1, keepdim=True))
            block.sub_(peaks[-1]).exp_()
            blocks.append(block.scatter_(1, column, block.gather(1, column) * ~has_target))
            sums.append(block.sum(-1, keepdim=True))
        peak = torch.cat(peaks, 1).float()  # [n, blocks]
        # The log-odds of all other ids against the target keep their precision when the target is almost certain.
        log_odds = (peak + torch.cat(sums, 1).float().log()).logsumexp(1) - target_logits
        nats = F.softplus(log_odds)
        to_probability = (peak - (target_logits + nats)[:, None]).exp()  # [n, blocks]
        ctx.save_for_backward(hidden, weight, targets, to_probability, log_odds.sigmoid(), *blocks)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight, targets, to_probability, miss_probability, *blocks = ctx.saved_tensors
        factors = (to_probability * grad[:, None]).split(1, 1)
        target_grad = -(miss_probability * grad)[:, None]  # The gradient of each target's logit, [n, 1].
        hidden_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            hidden_grad = weight[targets] * target_grad
            for block, part, factor in zip(blocks, weight.split(blocks[0].shape[1]), factors, strict=True):
                hidden_grad.addcmul_(linear(block, part.T), factor)
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight, dtype=torch.float32)
            # Each part is stored while it is in the cache. Concatenating them would also need their memory twice.
            for block, part, factor in zip(blocks, weight_grad.split(blocks[0].shape[1]), factors, strict=True):
                part.copy_(outer_sum(block, (hidden * factor).to(hidden.dtype)))
            weight_grad.index_add_(0, targets, hidden * target_grad)
        return hidden_grad, weight_grad, None
