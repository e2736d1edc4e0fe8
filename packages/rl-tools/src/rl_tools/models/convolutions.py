"""The image encoder and decoder. Images are [N, H, W, C] throughout, which is what RMSNorm and oneDNN like."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.layers import BlockLinear, Layer, NormAct, linear
from rl_tools.original.helpers.initialisation import weight_init_
from trainkeel.errors import UserError

SLICE_ENTRIES = 2**21
LANES = 16


class _Convolution(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)
        weight_init_(self)


class Down(_Convolution):
    """A convolution, then 2×2 max-pooling."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and self.out_channels < LANES and self.kernel_size[1] % 4 == 1:
            y = self._in_pairs(x)
        else:
            y = F.conv2d(x.permute(0, 3, 1, 2), self.weight, padding=self.padding)
        y = F.max_pool2d(y, 2).permute(0, 2, 3, 1)
        return y + self.bias.to(y.dtype)  # type: ignore[union-attr]  # After pooling, it is a quarter of the work.

    def _in_pairs(self, x: Tensor) -> Tensor:
        """The same convolution, with two neighbouring pixels as one of twice the channels, to fill vector registers."""
        (N, H, W, C), k = x.shape, self.kernel_size[0]
        shifted = torch.cat([F.pad(self.weight, (0, 1)), F.pad(self.weight, (1, 0))])  # For the left and the right one.
        weight = shifted.unflatten(-1, (-1, 2)).movedim(-1, 1).flatten(1, 2)
        y = F.conv2d(x.reshape(N, H, W // 2, 2 * C).permute(0, 3, 1, 2), weight, padding=(k // 2, k // 4))
        return y.permute(0, 2, 3, 1).reshape(N, H, W, -1).permute(0, 3, 1, 2)


class Up(_Convolution):
    """Nearest-neighbour doubling, then a convolution.

    Taps that fall on copies of one pixel are added up first, which leaves a smaller kernel on the undoubled image for
    each of the four output phases: 9 products for 25.
    """

    fold: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.reach = (kernel // 2 + 1) // 2
        source = (torch.arange(2)[:, None] + torch.arange(kernel) - kernel // 2) // 2  # [phase, tap]
        fold = source[..., None] == torch.arange(-self.reach, self.reach + 1)
        self.register_buffer("fold", fold.float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        weight = torch.einsum("oiyx,pyu,qxv->pqoiuv", self.weight, self.fold, self.fold).flatten(0, 2)
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, self.bias.repeat(4), padding=self.reach).permute(0, 2, 3, 1)
        N, H, W, _ = y.shape
        return y.reshape(N, H, W, 2, -1).transpose(2, 3).reshape(N, 2 * H, 2 * W, -1)


def _in_slices(function: Callable[[Tensor], Tensor], x: Tensor, entries_per_row: int) -> Tensor:
    """On a CPU, a large activation falls out of the cache, and the allocator maps and zeroes it anew each time."""
    rows = max(16, SLICE_ENTRIES // entries_per_row)
    return torch.cat([function(part) for part in x.split(rows)]) if x.is_cpu and len(x) > rows else function(x)


class ImageEncoder(nn.Module):
    def __init__(self, config: ModelConfig, shape: Sequence[int]) -> None:
        super().__init__()
        channels = config.channels_of(config.encoder)
        self.convs = nn.ModuleList(Down(*pair, config.encoder.kernel) for pair in pairwise([shape[2], *channels]))
        self.norms = nn.ModuleList(map(NormAct, channels))
        self.largest = shape[0] * shape[1] * channels[0]
        self.width = channels[-1] * math.prod(side >> len(channels) for side in shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        """[N, H, W, C] → [N, width]."""
        return _in_slices(self._stages, x, self.largest).permute(0, 3, 1, 2).flatten(1)

    def _stages(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x))
        return x


class ImageDecoder(nn.Module):
    def __init__(self, config: ModelConfig, shape: Sequence[int]) -> None:
        super().__init__()
        channels, self.blocks = config.channels_of(config.decoder)[::-1], config.decoder.bspace
        if channels[0] % self.blocks or config.D % self.blocks:
            divides = f"both model.deter={config.D} and the {channels[0]} channels of the decoder's first grid"
            raise UserError(f"model.decoder.bspace={self.blocks} must divide {divides}")
        self.grid = (shape[0] >> len(channels), shape[1] >> len(channels), channels[0])
        width, units = math.prod(self.grid), 2 * config.units_of(config.decoder)
        self.from_deter = BlockLinear(config.D, width, self.blocks)
        self.from_stoch, self.to_grid = Layer(config.stoch * config.K, units), linear(units, width)
        self.norms = nn.ModuleList(map(NormAct, channels))
        self.convs = nn.ModuleList(Up(*pair, config.decoder.kernel) for pair in pairwise([*channels, shape[2]]))

    def forward(self, z: Tensor, h: Tensor) -> Tensor:
        """Flat z and h, of N rows → [N, H, W, C], before any squashing."""
        x = self.from_deter(h).view(len(h), self.blocks, *self.grid[:2], -1).movedim(1, 3).flatten(3)
        x = self.to_grid(self.from_stoch(z)).view(-1, *self.grid) + x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = conv(norm(x))
        return x.float()  # type: ignore[no-any-return]
