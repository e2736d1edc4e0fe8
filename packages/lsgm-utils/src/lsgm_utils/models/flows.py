"""Inverse autoregressive flows (Kingma et al., 2016). They only shift the latents, so log q does not change."""

import torch
from torch import Tensor, nn

from lsgm_utils.models.cells import named
from lsgm_utils.models.convolution import NormalisedConv

EXPANSION = 6  # The number of hidden channels for each latent channel.


def _mask(centre: Tensor, size: int, mirrored: bool) -> Tensor:
    """Return an autoregressive mask for a kernel, [outputs, inputs, size, size].

    It keeps all taps before the middle one in raster order, or after it if `mirrored`. For the middle tap, `centre`
    [outputs, inputs] says which channels are connected.
    """
    before = centre.new_ones(*centre.shape, size * size // 2)
    mask: Tensor = torch.cat([before, centre[..., None], ~before], 2).unflatten(2, (size, size)).float()
    return mask.flip(2, 3) if mirrored else mask


class Shift(nn.Module):
    """Computes z − μ(z), where each element of μ depends only on the elements of z that come before it."""

    def __init__(self, channels: int, mirrored: bool) -> None:
        super().__init__()
        wide = EXPANSION * channels
        latent = torch.arange(channels)
        owner = torch.arange(wide) // EXPANSION  # The latent channel that each hidden channel belongs to.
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
    """Build one flow: two shifts, in opposite spatial orders."""
    return named(cell1=Shift(channels, mirrored=False), cell2=Shift(channels, mirrored=True))
