"""Inverse autoregressive flows (Kingma et al., 2016) that only shift, so log q stays as it was."""

import torch
from torch import Tensor, nn

from lsgm_utils.models.cells import named
from lsgm_utils.models.convolution import NormalisedConv

EXPANSION = 6


def _mask(centre: Tensor, size: int, mirrored: bool) -> Tensor:
    """[O, I, size, size]: all taps before the middle in raster order, and those of `centre`, [O, I], in it."""
    before = centre.new_ones(*centre.shape, size * size // 2)
    mask: Tensor = torch.cat([before, centre[..., None], ~before], 2).unflatten(2, (size, size)).float()
    return mask.flip(2, 3) if mirrored else mask


class Shift(nn.Module):
    """z − μ(z), where each element of μ sees only the elements of z before its own."""

    def __init__(self, channels: int, mirrored: bool) -> None:
        super().__init__()
        wide = EXPANSION * channels
        latent, owner = torch.arange(channels), torch.arange(wide) // EXPANSION
        into = _mask(latent < owner[:, None], 3, mirrored)
        depthwise = _mask(torch.ones(wide, 1, dtype=torch.bool), 5, mirrored)
        out = _mask(owner <= latent[:, None], 1, mirrored)
        layers = nn.Sequential(
            NormalisedConv(channels, wide, 3, bias=False, mask=into),
            nn.ELU(),
            NormalisedConv(wide, wide, 5, groups=wide, bias=False, mask=depthwise),
            nn.ELU(),
        )
        self.conv = named(convz=layers)
        self.mu = named(conv_0=NormalisedConv(wide, channels, 1, mask=out, gain=0.1))

    def forward(self, z: Tensor) -> Tensor:
        shift: Tensor = self.mu(self.conv(z))
        return z - shift


def flow(channels: int) -> nn.Module:
    return named(cell1=Shift(channels, mirrored=False), cell2=Shift(channels, mirrored=True))
