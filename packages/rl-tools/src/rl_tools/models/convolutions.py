"""The image encoder and decoder. Images are [N, H, W, C] throughout, which suits RMSNorm and oneDNN."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.initialisation import weight_init_
from rl_tools.models.layers import BlockLinear, Layer, NormAct, linear
from trainkeel.errors import UserError
from trainkeel.torch.kernels import use_fast_path

SLICE_ENTRIES = 2**21  # On a CPU, the encoder keeps its largest activation near this size.


class _Convolution(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)
        weight_init_(self)


class Down(_Convolution):
    """A convolution followed by 2×2 max-pooling."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(super().forward(x.permute(0, 3, 1, 2)), 2).permute(0, 2, 3, 1)


class Up(_Convolution):
    """Nearest-neighbour upsampling by 2, followed by a convolution.

    The fast path never builds the upsampled image. It adds up the kernel's taps that fall on copies of one pixel, which
    leaves a smaller kernel for each of the four output phases: 9 multiplications instead of 25. That makes an update
    from 64×64 pixels 15% shorter on a CPU.
    """

    fold: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.reach = (kernel // 2 + 1) // 2
        source = (torch.arange(2)[:, None] + torch.arange(kernel) - kernel // 2) // 2  # [phase, tap]
        fold = source[..., None] == torch.arange(-self.reach, self.reach + 1)
        self.register_buffer("fold", fold.float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not use_fast_path():
            return super().forward(F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2)).permute(0, 2, 3, 1)
        assert self.bias is not None
        weight = torch.einsum("oiyx,pyu,qxv->pqoiuv", self.weight, self.fold, self.fold).flatten(0, 2)
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, self.bias.repeat(4), padding=self.reach).permute(0, 2, 3, 1)
        N, H, W, _ = y.shape
        return y.reshape(N, H, W, 2, -1).transpose(2, 3).reshape(N, 2 * H, 2 * W, -1)


class ImageEncoder(nn.Module):
    def __init__(self, config: ModelConfig, shape: Sequence[int]) -> None:
        super().__init__()
        channels = config.channels_of(config.encoder)
        self.convs = nn.ModuleList(Down(*pair, config.encoder.kernel) for pair in pairwise([shape[2], *channels]))
        self.norms = nn.ModuleList(map(NormAct, channels))
        self.entries_per_image = shape[0] * shape[1] * channels[0]  # In the largest activation.
        self.width = channels[-1] * math.prod(side >> len(channels) for side in shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        """Map images [N, H, W, C] to embeddings [N, width]."""
        # On a CPU, a large activation falls out of the cache, and the allocator maps and zeroes it again each time.
        # Encoding slices of the batch makes R2-Dreamer's update from 64×64 pixels up to 16% shorter.
        rows = max(16, SLICE_ENTRIES // self.entries_per_image)
        sliced = x.is_cpu and len(x) > rows and use_fast_path()
        x = torch.cat([self._stages(part) for part in x.split(rows)]) if sliced else self._stages(x)
        return x.permute(0, 3, 1, 2).flatten(1)

    def _stages(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x))
        return x


class ImageDecoder(nn.Module):
    def __init__(self, config: ModelConfig, shape: Sequence[int]) -> None:
        super().__init__()
        channels = config.channels_of(config.decoder)[::-1]
        self.blocks = config.decoder.bspace
        if channels[0] % self.blocks or config.D % self.blocks:
            divides = f"both model.deter={config.D} and the {channels[0]} channels of the decoder's first grid"
            raise UserError(f"model.decoder.bspace={self.blocks} must divide {divides}")
        self.grid = (shape[0] >> len(channels), shape[1] >> len(channels), channels[0])
        width, units = math.prod(self.grid), 2 * config.units_of(config.decoder)
        self.from_deter = BlockLinear(config.D, width, self.blocks)
        self.from_stoch = Layer(config.stoch * config.K, units)
        self.to_grid = linear(units, width)
        self.norms = nn.ModuleList(map(NormAct, channels))
        self.convs = nn.ModuleList(Up(*pair, config.decoder.kernel) for pair in pairwise([*channels, shape[2]]))

    def forward(self, z: Tensor, h: Tensor) -> Tensor:
        """Map z [N, S·K] and h [N, D] to images [N, H, W, C], before any sigmoid."""
        x = self.from_deter(h).view(len(h), self.blocks, *self.grid[:2], -1).movedim(1, 3).flatten(3)
        x = self.to_grid(self.from_stoch(z)).view(-1, *self.grid) + x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = conv(norm(x))
        return x.float()  # type: ignore[no-any-return]
