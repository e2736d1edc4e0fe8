"""The building blocks of all networks here: linear layers, RMSNorm and SiLU."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.initialisation import weight_init_
from trainkeel.torch.kernels import Linear, rms_norm
from trainkeel.torch.kernels import linear as fast_linear

EPS = 1e-4


def symlog(x: Tensor) -> Tensor:
    """Return sign(x)·log(1 + |x|), which compresses large values and leaves small ones almost unchanged."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """Return the inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


class NormAct(nn.Module):
    """RMSNorm over the last axis, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(rms_norm(x, self.gain, EPS)).to(x.dtype)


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
