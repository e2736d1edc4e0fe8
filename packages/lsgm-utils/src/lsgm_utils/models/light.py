"""A backbone that trains in minutes on a CPU: a few strided convolutions, dense layers and a vector latent."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lsgm_utils.models.config import LightConfig
from lsgm_utils.models.vae import Shape
from trainkeel.errors import UserError
from trainkeel.torch.kernels import Linear

MAX_DENSE_WEIGHTS = 2**28
OUTPUT_FEATURES = 16  # For each pixel, where a distribution has more parameters than this.


class Doubling(nn.Module):
    """A sub-pixel convolution (Shi et al., 2016) to `size`; a CPU runs it faster than a transposed one."""

    def __init__(self, inputs: int, outputs: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.conv, self.size = nn.Conv2d(inputs, 4 * outputs, 3, padding=1), size

    def forward(self, x: Tensor) -> Tensor:
        x = F.pixel_shuffle(self.conv(F.silu(x).contiguous(memory_format=torch.channels_last)), 2)
        return x[..., : self.size[0], : self.size[1]]  # Halving has rounded an odd side up.


def light_networks(config: LightConfig, shape: Shape, outputs: int) -> tuple[nn.Module, nn.Module]:
    """The encoder of inputs of `shape`, and its mirror image, which gives `outputs` channels."""
    sides = [(shape[1], shape[2])]
    for _ in config.channels:
        sides.append((-(-sides[-1][0] // 2), -(-sides[-1][1] // 2)))
    area, last = sides[-1][0] * sides[-1][1], min(outputs, max(OUTPUT_FEATURES, 2 * shape[0]))
    down, up = [shape[0], *config.channels], [last, *config.channels]
    if max(down[-1], up[-1]) * area * (*config.hidden, 2 * config.latents)[0] > MAX_DENSE_WEIGHTS:
        raise UserError(
            f"a dense layer on {sides[-1][0]}×{sides[-1][1]} places would have more than {MAX_DENSE_WEIGHTS:,} weights;"
            " lower data.image_size, lengthen model.light.channels or use model.backbone=nvae"
        )
    encoder = nn.Sequential()
    for inputs, channels in pairwise(down):
        encoder.extend([nn.Conv2d(inputs, channels, 3, 2, 1), nn.SiLU()])
    encoder.extend([nn.Flatten(), *_dense([down[-1] * area, *config.hidden, 2 * config.latents])])

    decoder = nn.Sequential(*_dense([config.latents, *config.hidden[::-1], up[-1] * area]))
    decoder.append(nn.Unflatten(1, (up[-1], *sides[-1])))
    for level in range(len(config.channels), 0, -1):
        decoder.append(Doubling(up[level], up[level - 1], sides[level - 1]))
    if last != outputs:
        decoder.extend([nn.SiLU(), nn.Conv2d(last, outputs, 1)])
    return encoder, decoder


def _dense(widths: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = [layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.SiLU())]
    return layers[:-1]
