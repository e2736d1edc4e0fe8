"""NVAE's convolution, with weight normalisation (Salimans and Kingma, 2016) and an optional mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NormalisedConv(nn.Conv2d):
    """A convolution whose kernel is exp(log_weight_norm) · weight / ‖weight‖ for each output channel.

    Args:
        mask: Which taps of the kernel exist. It multiplies the weight before the norm is taken.
        gain: A factor on the initial kernel.
        **conv: Further arguments of `nn.Conv2d`, such as `stride`, `groups` and `bias`.
    """

    mask: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, size: int, *, mask: Tensor | None = None, gain: float = 1.0, **conv: Any
    ) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2, **conv)
        self.register_buffer("mask", mask, persistent=False)
        self.log_weight_norm = nn.Parameter(torch.log(gain * _norm(self._masked().detach()) + 1e-5))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _masked(self) -> Tensor:
        return self.weight if self.mask is None else self.weight * self.mask

    def kernel(self) -> Tensor:
        """Return the normalised kernel, which is what the convolution applies."""
        weight = self._masked()
        return weight * (self.log_weight_norm.exp() / (_norm(weight) + 1e-5))

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.kernel(), self.bias, self.stride, self.padding, groups=self.groups)


def _norm(weight: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
    return norm


def plain_conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a convolution without a gain or a bias, for use before BatchNorm, which would undo both."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
