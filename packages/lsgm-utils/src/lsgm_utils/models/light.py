"""A backbone that trains in minutes on a CPU: a few strided convolutions, then dense layers or more convolutions."""

import math
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from lsgm_utils.models.config import LightConfig
from lsgm_utils.probability.tensors import Shape
from trainkeel.errors import UserError
from trainkeel.torch.kernels import Linear

MAX_DENSE_WEIGHTS = 2**28
# If a distribution has more parameters per pixel than this, a 1×1 convolution computes them from this many features.
OUTPUT_FEATURES = 16


class Doubling(nn.Module):
    """Doubles the image's side with a sub-pixel convolution (Shi et al., 2016), and crops the result to `size`."""

    def __init__(self, inputs: int, outputs: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.conv, self.size = nn.Conv2d(inputs, 4 * outputs, 3, padding=1), size

    def forward(self, x: Tensor) -> Tensor:
        x = F.pixel_shuffle(self.conv(F.silu(x)), 2)  # A CPU runs this faster than a transposed convolution.
        return x[..., : self.size[0], : self.size[1]]  # The encoder rounds an odd side up when it halves it.


def light_networks(config: LightConfig, shape: Shape, outputs: int) -> tuple[nn.Module, nn.Module]:
    """Build an encoder for inputs of `shape`, and a decoder that mirrors it and gives `outputs` channels."""
    last = min(outputs, max(OUTPUT_FEATURES, 2 * shape[0]))
    # These lists hold the encoder's width, the decoder's width and the image's size after 0, 1, ... halvings.
    down, up = [shape[0], *config.channels], [last, *config.channels]
    sides = [(math.ceil(shape[1] / 2**level), math.ceil(shape[2] / 2**level)) for level in range(len(down))]
    area = 1 if config.convolutional else math.prod(sides[-1])
    first_dense = config.hidden[0] if config.hidden else 2 * config.latents
    if max(down[-1], up[-1]) * area * first_dense > MAX_DENSE_WEIGHTS:
        raise UserError(
            f"a dense layer on {sides[-1][0]}×{sides[-1][1]} pixels would have more than {MAX_DENSE_WEIGHTS:,} weights;"
            " lower data.image_size, lengthen model.light.channels or use model.backbone=nvae"
        )
    encoder = nn.Sequential()
    for inputs, channels in pairwise(down):
        encoder.extend([nn.Conv2d(inputs, channels, 3, 2, 1), nn.SiLU()])
    if not config.convolutional:
        encoder.append(nn.Flatten())
    encoder.extend(_layers(config, [down[-1] * area, *config.hidden, 2 * config.latents]))

    decoder = nn.Sequential(*_layers(config, [config.latents, *config.hidden[::-1], up[-1] * area]))
    if not config.convolutional:
        decoder.append(nn.Unflatten(1, (up[-1], *sides[-1])))
    for level in range(len(config.channels), 0, -1):
        decoder.append(Doubling(up[level], up[level - 1], sides[level - 1]))
    if last != outputs:
        decoder.extend([nn.SiLU(), nn.Conv2d(last, outputs, 1)])
    return encoder, decoder


def light_latent_shape(config: LightConfig, shape: Shape) -> Shape:
    """Return the shape of the latents of inputs of `shape`."""
    grid = (math.ceil(side / 2 ** len(config.channels)) for side in shape[1:])
    return (config.latents, *grid) if config.convolutional else (config.latents,)


def _layers(config: LightConfig, widths: list[int]) -> list[nn.Module]:
    """Return dense layers or convolutions of these widths, with an activation between each two."""
    layers: list[nn.Module] = []
    for pair in pairwise(widths):
        layers += [nn.Conv2d(*pair, 3, padding=1) if config.convolutional else Linear(*pair), nn.SiLU()]
    return layers[:-1]
