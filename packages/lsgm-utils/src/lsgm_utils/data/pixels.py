"""From images to the values that a VAE models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def symmetrize_image_data(images: Tensor) -> Tensor:
    """[0, 1] to [−1, 1]."""
    return 2 * images - 1


def unsymmetrize_image_data(images: Tensor) -> Tensor:
    """[−1, 1] to [0, 1]."""
    return (images + 1) / 2


def change_bit_length(x: Tensor, num_bits: int) -> Tensor:
    """Keep the leading `num_bits` of 8-bit values in [0, 1]."""
    if num_bits not in range(1, 9):
        raise ValueError(f"num_bits must be from 1 to 8, got {num_bits}")
    if num_bits == 8:
        return x
    # A thousandth of a level keeps one that rounding left just below a boundary on its own side.
    return torch.floor((255 * x + 1e-3) / (1 << 8 - num_bits)) / ((1 << num_bits) - 1)


def fixed_thresholds(indices: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Those rows of `numpy.random.default_rng(0).random((n, *shape))`, which binarise held-out images."""
    size = int(np.prod(shape))
    rows = [np.random.Generator(np.random.PCG64(0).advance(int(index) * size)).random(size) for index in indices]
    return torch.from_numpy(np.array(rows, np.float32)).view(-1, *shape)


@dataclass(frozen=True)
class Pixels:
    """What a VAE sees of images [B, C, H, W] in [−1, 1].

    Attributes:
        binarise: Each value is the chance that the pixel is on.
        num_bits: Values are rounded to 8 bits and keep so many; None leaves them as they are.
        padding: A black border, which is not scored.
    """

    binarise: bool = False
    num_bits: int | None = None
    padding: int = 0

    def prepare(self, images: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """The VAE's input. A pixel is on if its value in [0, 1] is above its threshold, by default a random one."""
        if self.binarise:
            thresholds = torch.rand_like(images) if thresholds is None else thresholds
            images = symmetrize_image_data((thresholds < unsymmetrize_image_data(images)).to(images.dtype))
        elif self.num_bits is not None:
            levels = (unsymmetrize_image_data(images) * 255).round() / 255
            images = symmetrize_image_data(change_bit_length(levels, self.num_bits))
        return F.pad(images, [self.padding] * 4, value=-1.0) if self.padding else images

    def crop(self, x: Tensor) -> Tensor:
        """[..., H, W] without the border."""
        return x[..., self.padding : -self.padding, self.padding : -self.padding] if self.padding else x
