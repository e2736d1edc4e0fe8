"""Operations that eager torch does in many passes over memory, written in fewer. The compiler gets the plain forms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.torch.kernels import linear, outer_sum

aten: Any = torch.ops.aten
FEW = 2**14  # Below so many elements, the number of calls matters more than the passes.
LOGITS_AT_ONCE = 2**22
MIXED = (torch.float32, torch.bfloat16)
# GELU's tanh form is x·sigmoid(LINEAR·x + CUBIC·x³), and torch's sigmoid is five times as fast as its GELU on a CPU.
LINEAR = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * LINEAR


def _eager_on_cpu(x: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> bool:
    return not torch.compiler.is_compiling() and x.is_cpu and x.dtype in dtypes


def _inverse_norm(x: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-12).reciprocal_()
    return inverse


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x * (inverse := _inverse_norm(x))
        ctx.save_for_backward(y, inverse)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        y, inverse = ctx.saved_tensors
        if not y.is_cpu:
            return torch.addcmul(grad, y, (grad * y).sum(-1, keepdim=True), value=-1).mul_(inverse)
        # The same in one pass: it is weight normalisation's gradient, for the direction y and the length `inverse`.
        rows = [x.reshape(-1, x.shape[-1]).contiguous() for x in (grad, y, inverse)]
        return aten._weight_norm_interface_backward(*rows, torch.ones_like(rows[2]), 0)[0].view(y.shape)


def unit(x: Tensor) -> Tensor:
    """x at unit length along its last axis, in float32."""
    if torch.compiler.is_compiling() or not x.requires_grad:
        return F.normalize(x.float(), dim=-1)
    y: Tensor = _Unit.apply(x.float())
    return y


class _ScaledUnit(torch.autograd.Function):
    """torch has no CPU kernel for an RMS norm's gradient, but LayerNorm's nearly is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, inverse := _inverse_norm(x))
        return (x * inverse).mul_(gain)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gain, inverse = ctx.saved_tensors
        grad, size = grad.contiguous(), len(gain)
        dx, dgain, _ = aten.native_layer_norm_backward(
            grad, x, [size], torch.zeros_like(inverse), inverse * size**0.5, gain / size**0.5, None, (True, True, False)
        )
        # That kernel also took out the gradient of a mean, which is not subtracted here.
        return dx.add_((grad @ gain).unsqueeze(-1).mul_(inverse), alpha=1 / size), dgain / size**0.5


def scaled_unit(x: Tensor, gain: Tensor) -> Tensor:
    """unit(x)·gain."""
    if _eager_on_cpu(x) and x.requires_grad and gain.numel() == x.shape[-1]:
        y: Tensor = _ScaledUnit.apply(x.contiguous(), gain.flatten())
        return y
    return unit(x) * gain


class _GatedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, g: Tensor) -> Tensor:
        s = torch.addcmul(g.new_full((), LINEAR), g, g, value=CUBIC).mul_(g).sigmoid_()
        ctx.save_for_backward(a, g, s)
        return (g * s).mul_(a)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, g, s = ctx.saved_tensors
        # ∂gelu/∂g = s·(1 + (1 − s)·g·(LINEAR + 3·CUBIC·g²))
        slope, shared = torch.addcmul(g.new_full((), LINEAR), g, g, value=3 * CUBIC).mul_(g), grad * s
        torch.addcmul(a, a, slope.addcmul_(slope, s, value=-1), out=slope).mul_(shared)
        return shared.mul_(g), slope


def gated_gelu(a: Tensor, g: Tensor) -> Tensor:
    """a·GELU(g), in the tanh form."""
    if _eager_on_cpu(g) and g.requires_grad and g.numel() >= FEW:
        y: Tensor = _GatedGelu.apply(a, g)
        return y
    return a * F.gelu(g, approximate="tanh")


def dropout(x: Tensor, p: float) -> Tensor:
    """On a CPU, where drawing is most of the cost, one draw serves four elements; p is then rounded to 1/65,536."""
    dropped = round(p * 2**16)
    if not _eager_on_cpu(x, MIXED) or not 0 < dropped < 2**16:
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
    if not _eager_on_cpu(h, MIXED) or not h.requires_grad or len(h) * len(weight) <= LOGITS_AT_ONCE:
        return F.cross_entropy(linear(h, weight).float(), targets, reduction="none")
    nats: Tensor = _LinearCrossEntropy.apply(h, weight, targets)
    return nats
