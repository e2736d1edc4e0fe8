"""Linear, RMSNorm, SiLU: what every network here is made of."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.original.helpers.initialisation import weight_init_
from trainkeel.torch.kernels import Linear
from trainkeel.torch.kernels import linear as fast_linear

EPS = 1e-4


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def inverse_rms(x: Tensor, eps: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class NormAct(nn.Module):
    """RMSNorm over the last axis, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def norm_act(self, x: Tensor) -> Tensor:
        return F.silu(F.rms_norm(x.to(self.gain.dtype), self.gain.shape, self.gain, EPS)).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm_act(x)


def linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = True) -> nn.Linear:
    layer = Linear(inputs, outputs, bias)
    weight_init_(layer)
    layer.weight.detach().mul_(scale)
    return layer


class Layer(NormAct):
    """Linear, RMSNorm and SiLU in one module: at small sizes, calling three costs as much as their arithmetic."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs)
        self.weight, self.bias = linear(inputs, outputs).parameters()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm_act(fast_linear(x, self.weight, self.bias))


def mlp(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(Layer(*pair) for pair in pairwise(widths)))


class Head(nn.Module):
    """Layers of one width, and a linear output."""

    def __init__(self, inputs: int, units: int, layers: int, outputs: int, outscale: float = 1.0) -> None:
        super().__init__()
        self.mlp, self.last = mlp([inputs] + [units] * layers), linear(units, outputs, outscale)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.mlp(x)).float()  # type: ignore[no-any-return]


class BlockLinear(nn.Module):
    """Chunk g of the input gives chunk g of the output. Every block also sees all of the `shared` inputs.

    The weight is [own + shared inputs, G, outputs / G], so that the rows of the shared inputs are a dense matrix
    and the blocks are a batch of matrices, both without a copy.
    """

    def __init__(self, inputs: int, outputs: int, blocks: int, shared: int = 0) -> None:
        super().__init__()
        self.own = inputs // blocks
        # The fan of the initialisation is the inputs of all blocks together.
        dense = linear((self.own + shared) * blocks, outputs // blocks)
        self.weight = nn.Parameter(dense.weight.detach().reshape(self.own + shared, blocks, -1))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """[N, inputs] → [N, outputs], for a layer without shared inputs."""
        blocks = self.weight.transpose(0, 1)
        return torch.bmm(by_block(x, len(blocks)), blocks).transpose(0, 1).flatten(1) + self.bias


def by_block(x: Tensor, blocks: int) -> Tensor:
    """[N, G·I] → [G, N, I]."""
    return x.view(x.shape[0], blocks, -1).transpose(0, 1)
