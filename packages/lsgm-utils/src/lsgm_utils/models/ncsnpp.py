"""NCSN++ (Song et al., 2021) in plain torch. Attribute names are the original's checkpoint keys."""

import math
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lsgm_utils.models.config import PriorConfig
from lsgm_utils.models.embeddings import init_temb_fun

ATTENTION_SIDE = 16
NEAR_ZERO = 1e-10  # This factor on Glorot's variance makes a residual branch start switched off.
Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)
Resample = Literal["down", "up"] | None


def _glorot(layer: Layer, variance: float = 1.0) -> Layer:
    """Initialise a layer with Glorot's uniform weights, their variance multiplied by `variance`, and no bias."""
    nn.init.xavier_uniform_(layer.weight, math.sqrt(variance))
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _conv(inputs: int, outputs: int, size: int = 3, variance: float = 1.0) -> nn.Conv2d:
    return _glorot(nn.Conv2d(inputs, outputs, size, padding=size // 2), variance)


def _group_norm(channels: int) -> nn.GroupNorm:
    """Return a GroupNorm with as many groups as divide the channels, up to 32 and up to a quarter of the channels."""
    groups = next(n for n in range(min(max(channels // 4, 1), 32), 0, -1) if channels % n == 0)
    return nn.GroupNorm(groups, channels, eps=1e-6)


class Resampler(nn.Module):
    """Halves the side by 2×2 means or doubles it by repetition. With `fir`, both use the filter [1, 3, 3, 1]."""

    fir: Tensor | None

    def __init__(self, channels: int, up: bool, fir: bool) -> None:
        super().__init__()
        taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / (4 if up else 8)
        self.up = up
        self.register_buffer("fir", (taps[:, None] * taps).repeat(channels, 1, 1, 1) if fir else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.fir is None:
            return F.interpolate(x, scale_factor=2.0) if self.up else F.avg_pool2d(x, 2)
        convolve = F.conv_transpose2d if self.up else F.conv2d
        return convolve(x, self.fir, stride=2, padding=1, groups=len(self.fir))


class Block(nn.Module):
    """A BigGAN residual block that is conditioned on the time, and may halve or double the side."""

    def __init__(self, inputs: int, outputs: int, config: PriorConfig, resample: Resample = None) -> None:
        super().__init__()
        self.GroupNorm_0 = _group_norm(inputs)
        self.resample = Resampler(inputs, resample == "up", config.fir) if resample else nn.Identity()
        self.Conv_0 = _conv(inputs, outputs)
        self.Dense_0 = _glorot(nn.Linear(4 * config.embedding_dim, outputs))
        self.GroupNorm_1 = _group_norm(outputs)
        self.dropout = nn.Dropout(config.dropout)
        self.Conv_1 = _conv(outputs, outputs, variance=NEAR_ZERO)
        self.Conv_2 = _conv(inputs, outputs, 1) if resample or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.Conv_0(self.resample(F.silu(self.GroupNorm_0(x)))) + self.Dense_0(time)[:, :, None, None]
        h = self.Conv_1(self.dropout(F.silu(self.GroupNorm_1(h))))
        return torch.add(self.Conv_2(self.resample(x)), h) / math.sqrt(2)


class NIN(nn.Module):
    """A dense layer on the last axis, with its weight stored as [inputs, outputs]."""

    def __init__(self, channels: int, variance: float) -> None:
        super().__init__()
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(channels, channels), math.sqrt(variance)))
        self.b = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.W.T, self.b)


class Attention(nn.Module):
    """Residual self-attention over all positions. It ignores `time`, which it takes to be called like a `Block`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.GroupNorm_0 = _group_norm(channels)
        self.NIN_0, self.NIN_1, self.NIN_2 = (NIN(channels, 0.1) for _ in range(3))
        self.NIN_3 = NIN(channels, NEAR_ZERO)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.GroupNorm_0(x).flatten(2).mT.unsqueeze(1)  # [B, 1 head, H·W, C]
        h = self.NIN_3(F.scaled_dot_product_attention(self.NIN_0(h), self.NIN_1(h), self.NIN_2(h)))
        return torch.add(x, h.squeeze(1).mT.reshape(x.shape)) / math.sqrt(2)


class NCSNpp(nn.Module):
    """A U-Net that predicts the noise from z [B, C, H, W] and t [B]. It has attention where `side` has become 16."""

    def __init__(self, config: PriorConfig, channels: int, side: int) -> None:
        super().__init__()
        self.temb_fun = init_temb_fun(config.embedding_type, config.embedding_scale, config.embedding_dim)
        time, widths = 4 * config.embedding_dim, [config.num_channels * mult for mult in config.channel_mult]
        self.all_modules = nn.ModuleList(_glorot(nn.Linear(inputs, time)) for inputs in (config.embedding_dim, time))
        self.all_modules.append(_conv(channels, config.num_channels))
        # For each module of the body: whether it takes a skip connection (pop), and whether it starts one (push).
        self._skips: list[tuple[bool, bool]] = []
        width, kept = config.num_channels, [config.num_channels]  # `kept` has the widths of the open skip connections.

        def add(module: nn.Module, pop: bool = False, push: bool = False) -> None:
            self.all_modules.append(module)
            self._skips.append((pop, push))

        for level, outputs in enumerate(widths):
            attends = side >> level == ATTENTION_SIDE
            for _ in range(config.num_blocks):
                add(Block(width, outputs, config), push=not attends)
                if attends:
                    add(Attention(outputs), push=True)
                width = outputs
                kept.append(width)
            if level < len(widths) - 1:
                add(Block(width, width, config, "down"), push=True)
                kept.append(width)
        for module in (Block(width, width, config), Attention(width), Block(width, width, config)):
            add(module)
        for level, outputs in reversed(list(enumerate(widths))):
            for _ in range(config.num_blocks + 1):
                add(Block(width + kept.pop(), outputs, config), pop=True)
                width = outputs
            if side >> level == ATTENTION_SIDE:
                add(Attention(width))
            if level:
                add(Block(width, width, config, "up"))
        self.all_modules.extend([_group_norm(width), _conv(width, channels, variance=NEAR_ZERO)])

    def forward(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Predict the noise. An embedded `condition`, [B, 4·embedding_dim], is added to the time's embedding."""
        dense_0, dense_1, stem, *body, norm, head = self.all_modules
        time = dense_1(F.silu(dense_0(self.temb_fun(t.expand(len(x))))))
        time = F.silu(time if condition is None else time + condition)
        h = stem(x)
        kept = [h]
        for module, (pop, push) in zip(body, self._skips, strict=True):
            h = module(torch.cat([h, kept.pop()], 1) if pop else h, time)
            if push:
                kept.append(h)
        output: Tensor = head(F.silu(norm(h)))
        return output
