"""Operations that eager torch does in many passes over memory, written in fewer. The compiler gets the plain forms."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainkeel.torch.products import linear, outer_sum, takes_onednn

aten: Any = torch.ops.aten
FEW = 2**14  # Below so many elements, the number of calls matters more than the passes.
# GELU's tanh form is x·sigmoid(LINEAR·x + CUBIC·x³), and torch's sigmoid is five times as fast as its GELU on a CPU.
LINEAR = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * LINEAR


def _eager_on_cpu(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32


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
    if not _eager_on_cpu(x) or not 0 < dropped < 2**16:
        return F.dropout(x, p)
    bits = x.new_empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: x.numel()].view(x.shape).ge_(dropped - 2**15).float()
    return x * kept.mul_(2**16 / (2**16 - dropped))


def _large_matrix(rows: int, columns: int) -> Tensor:
    """From numpy, which unlike torch asks for huge pages: mapping small ones adds a fifth to the product's time."""
    memory = torch.from_numpy(np.empty(rows * columns + 16, np.float32))
    start = -memory.data_ptr() % 64 // 4  # Aligned as torch's are, since a product's rounding may depend on that.
    return memory[start : start + rows * columns].view(rows, columns)


class _LinearCrossEntropy(torch.autograd.Function):
    """One [n, V] buffer holds the logits, then the log-probabilities, then their gradient. Autograd makes four."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        at, plain = targets[:, None], not takes_onednn(h, weight)
        buffer = torch.mm(h, weight.T, out=_large_matrix(len(h), len(weight))) if plain else linear(h, weight)
        nats = torch.log_softmax(buffer, -1, out=buffer).gather(1, at).neg_()
        ctx.save_for_backward(h, weight, buffer.exp_().scatter_(1, at, (-nats).expm1()))
        return nats[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (h, weight, slope), grad = ctx.saved_tensors, grad[:, None]
        dh = linear(slope, weight.T).mul_(grad) if ctx.needs_input_grad[0] else None
        return dh, outer_sum(slope, h * grad) if ctx.needs_input_grad[1] else None, None


def linear_cross_entropy(h: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The nats [n] of `targets` [n] under the logits h·weightᵀ, for h [n, D] and weight [V, D]."""
    if not _eager_on_cpu(h) or not h.requires_grad:
        return F.cross_entropy(F.linear(h, weight), targets, reduction="none")
    nats: Tensor = _LinearCrossEntropy.apply(h, weight, targets)
    return nats
