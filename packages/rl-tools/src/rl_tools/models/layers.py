"""The building blocks of all networks here: linear layers, RMSNorm and SiLU."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.initialisation import weight_init_
from trainkeel.torch.kernels import Linear, use_fast_path
from trainkeel.torch.kernels import linear as fast_linear

EPS = 1e-4


def symlog(x: Tensor) -> Tensor:
    """Return sign(x)·log(1 + |x|), which compresses large values and leaves small ones almost unchanged."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """Return the inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


def inverse_rms(x: Tensor, eps: Tensor) -> Tensor:
    """Return 1 / sqrt(mean(x²) + eps) over the last axis, for use without gradients."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RmsNormOnCpu(torch.autograd.Function):
    """The fast path of `F.rms_norm`. torch has no CPU kernel for it, but LayerNorm's backward kernel nearly is one.

    This makes a small agent's update only about 3% shorter. It stays because the speed target, an update twice as fast
    as sheeprl's, has no more margin than that.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        r = inverse_rms(x, x.new_full((), EPS))
        ctx.save_for_backward(x, gain, r)
        return (x * r).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gain, r = ctx.saved_tensors
        kernel = torch.ops.aten.native_layer_norm_backward.default
        dx, dgain, _ = kernel(grad, x, gain.shape, torch.zeros_like(r), r, gain, None, (True, True, False))
        # That kernel includes the gradient of subtracting the mean, which RMSNorm does not do, so it is added back.
        return dx.add_((grad @ gain).unsqueeze(-1).mul_(r), alpha=1 / x.shape[-1]), dgain


class NormAct(nn.Module):
    """RMSNorm over the last axis, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain
        suits = x.is_cpu and x.dtype == gain.dtype and not torch.compiler.is_compiling()
        is_fast = suits and use_fast_path("aten.native_layer_norm_backward")
        y = _RmsNormOnCpu.apply(x, gain) if is_fast else F.rms_norm(x.to(gain.dtype), gain.shape, gain, EPS)
        return F.silu(y).to(x.dtype)


def linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = True) -> nn.Linear:
    """Return a linear layer with Dreamer's initial weights, multiplied by `scale`."""
    layer = Linear(inputs, outputs, bias)
    weight_init_(layer)
    layer.weight.detach().mul_(scale)
    return layer


class Layer(NormAct):
    """Linear, RMSNorm and SiLU. They are one module because, at small sizes, three calls cost as much as the work."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs)
        self.weight, self.bias = linear(inputs, outputs).parameters()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(fast_linear(x, self.weight, self.bias))


def mlp(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(Layer(*pair) for pair in pairwise(widths)))


class Head(nn.Module):
    """An MLP of constant width, followed by a linear layer whose output is float32."""

    def __init__(self, inputs: int, units: int, layers: int, outputs: int, outscale: float = 1.0) -> None:
        super().__init__()
        self.mlp = mlp([inputs] + [units] * layers)
        self.last = linear(units, outputs, outscale)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.mlp(x)).float()  # type: ignore[no-any-return]


class BlockLinear(nn.Module):
    """A block-diagonal linear layer: block g of the input gives block g of the output.

    Every block also sees all of the `shared` inputs. The weight is [own + shared inputs, G, outputs / G], so that the
    shared rows can be viewed as one dense matrix, and the blocks as a batch of matrices, without a copy.
    """

    def __init__(self, inputs: int, outputs: int, blocks: int, shared: int = 0) -> None:
        super().__init__()
        self.own = inputs // blocks
        # The initialisation counts the inputs of all blocks together as the fan-in.
        dense = linear((self.own + shared) * blocks, outputs // blocks)
        self.weight = nn.Parameter(dense.weight.detach().reshape(self.own + shared, blocks, -1))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, inputs] to [N, outputs]. This works only for a layer without shared inputs."""
        blocks = self.weight.transpose(0, 1)
        return torch.bmm(by_block(x, len(blocks)), blocks).transpose(0, 1).flatten(1) + self.bias


def by_block(x: Tensor, blocks: int) -> Tensor:
    """View x [N, G·I] as [G, N, I]."""
    return x.view(x.shape[0], blocks, -1).transpose(0, 1)
