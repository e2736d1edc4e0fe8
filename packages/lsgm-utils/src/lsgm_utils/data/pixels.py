"""Turning images into the values that a VAE models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def symmetrize_image_data(images: Tensor) -> Tensor:
    """Map images from [0, 1] to [−1, 1].

    Args:
        images: Values in [0, 1].

    Returns:
        2·images − 1.
    """
    return 2 * images - 1


def unsymmetrize_image_data(images: Tensor) -> Tensor:
    """Map images from [−1, 1] to [0, 1].

    Args:
        images: Values in [−1, 1].

    Returns:
        (images + 1) / 2.
    """
    return (images + 1) / 2


def change_bit_length(x: Tensor, num_bits: int) -> Tensor:
    """Reduce the bit depth of 8-bit images by keeping the leading bits.

    Args:
        x: 8-bit values, scaled to [0, 1].
        num_bits: The new bit depth, from 1 to 8.

    Returns:
        The reduced values, again scaled to [0, 1].

    Raises:
        ValueError: If `num_bits` is out of range.

    Example:
        >>> change_bit_length(torch.tensor([0, 127, 128, 255]) / 255, 1)
        tensor([0., 0., 1., 1.])
    """
    if num_bits not in range(1, 9):
        raise ValueError(f"num_bits must be from 1 to 8, got {num_bits}")
    if num_bits == 8:
        return x
    # Rounding can leave a value just below its level. Adding a thousandth of a level keeps it in the right bin.
    return torch.floor((255 * x + 1e-3) / (1 << (8 - num_bits))) / ((1 << num_bits) - 1)


def fixed_thresholds(indices: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return these rows of `numpy.random.default_rng(0).random((n, *shape))`, which binarise held-out images."""
    size = int(np.prod(shape))
    rows = [np.random.Generator(np.random.PCG64(0).advance(int(index) * size)).random(size) for index in indices]
    return torch.from_numpy(np.array(rows, np.float32)).view(-1, *shape)


@dataclass(frozen=True)
class Pixels:
    """How images [B, C, H, W] in [−1, 1] are prepared for a VAE.

    Attributes:
        binarise: Whether each grey value is taken as the probability that the pixel is on.
        num_bits: The bit depth that values keep, after they are rounded to 8 bits. None leaves them as they are.
        padding: The width of a black border, which is not scored.
    """

    binarise: bool = False
    num_bits: int | None = None
    padding: int = 0

    def prepare(self, images: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """Return the VAE's input. A pixel is on if its value in [0, 1] exceeds its threshold, by default random."""
        if self.binarise:
            thresholds = torch.rand_like(images) if thresholds is None else thresholds
            images = symmetrize_image_data((thresholds < unsymmetrize_image_data(images)).to(images.dtype))
        elif self.num_bits is not None:
            levels = (unsymmetrize_image_data(images) * 255).round() / 255
            images = symmetrize_image_data(change_bit_length(levels, self.num_bits))
        return F.pad(images, [self.padding] * 4, value=-1.0) if self.padding else images

    def crop(self, x: Tensor) -> Tensor:
        """Remove the border from [..., H, W]."""
        return x[..., self.padding : -self.padding, self.padding : -self.padding] if self.padding else x
