"""NVAE's residual cells (Vahdat and Kautz, 2020, figure 3). Attribute names are the original's checkpoint keys."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lsgm_utils.models.convolution import NormalisedConv, plain_conv
from lsgm_utils.models.normalisation import BatchNorm

UP = -1  # The stride of a cell that doubles the image's side.


def named(**layers: nn.Module) -> nn.Sequential:
    """Chain layers under the given names, which become keys of the state dict."""
    return nn.Sequential(OrderedDict(layers))


def _upsampler(stride: int) -> nn.Module:
    return nn.Upsample(scale_factor=2.0) if stride == UP else nn.Identity()


def operation(name: str, inputs: int, outputs: int, stride: int) -> nn.Module:
    """Build the operation that an entry of a cell recipe's `conv_branch` names."""
    step = abs(stride)
    if name == "res_bnswish":
        conv = NormalisedConv(inputs, outputs, 3, stride=step)
        return named(bn_act=BatchNorm(inputs), act=nn.SiLU(), up=_upsampler(stride), conv_0=conv)
    if name == "res_bnswish_x2":
        return named(
            bn_act_0=BatchNorm(inputs),
            act_0=nn.SiLU(),
            up=_upsampler(stride),
            conv_0=plain_conv(inputs, outputs, 3, step),
            bn_act_1=BatchNorm(outputs),
            act_1=nn.SiLU(),
            conv_1=NormalisedConv(outputs, outputs, 3),
        )
    # An inverted bottleneck with a depthwise 5×5 convolution, as in MobileNetV2.
    wide = inputs * {"mconv_e3k5g0": 3, "mconv_e6k5g0": 6}[name]
    layers = [
        named(bn=BatchNorm(inputs)),
        named(conv=nn.Sequential(plain_conv(inputs, wide, 1), BatchNorm(wide), nn.SiLU())),
        named(conv=nn.Sequential(plain_conv(wide, wide, 5, step, groups=wide), BatchNorm(wide), nn.SiLU())),
        plain_conv(wide, outputs, 1),
        named(bn=BatchNorm(outputs)),
    ]
    return named(conv=nn.Sequential(*([_upsampler(stride)] if stride == UP else []), *layers))


class SqueezeExcite(nn.Module):
    """Gates each channel by a function of all channels' spatial means (Hu et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 4)
        self.se = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        gates: Tensor = self.se(x.mean((2, 3)))
        return x * gates[:, :, None, None]


class FactorisedReduce(nn.Module):
    """Halves the image's side. Each position in a 2×2 block supplies a quarter of the output channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_1, self.conv_2, self.conv_3 = (NormalisedConv(inputs, outputs // 4, 1) for _ in range(3))
        self.conv_4 = NormalisedConv(inputs, outputs - 3 * (outputs // 4), 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(x)
        places = (self.conv_1, 0, 0), (self.conv_2, 1, 1), (self.conv_3, 0, 1), (self.conv_4, 1, 0)
        return torch.cat([conv(x[:, :, row::2, column::2]) for conv, row, column in places], 1)


class Cell(nn.Module):
    """A residual cell, which computes skip(x) + 0.1·SE(branch(x))."""

    def __init__(self, inputs: int, outputs: int, stride: int, recipe: Mapping[str, Any]) -> None:
        super().__init__()
        self.skip: nn.Module = nn.Identity()
        if stride == UP:
            bilinear = nn.Upsample(scale_factor=2.0, mode="bilinear", align_corners=True)
            self.skip = nn.Sequential(bilinear, NormalisedConv(inputs, outputs, 1, bias=False))
        elif stride == 2:
            self.skip = FactorisedReduce(inputs, outputs)
        first, *rest = recipe["conv_branch"]
        later = (operation(name, outputs, outputs, 1) for name in rest)
        self._ops = nn.Sequential(operation(first, inputs, outputs, stride), *later)
        self.se = SqueezeExcite(outputs) if recipe["se"] else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.skip(x), self.se(self._ops(x)), alpha=0.1)


class Combiner(nn.Module):
    """Marks where a tower meets a latent group, and holds the 1×1 convolution that is used there."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = NormalisedConv(inputs, outputs, 1)
