"""Converting images to patches and back, and between ranges of pixel values."""

from einops import rearrange
from torch import Tensor

from trainkeel.vision.fidelity import to_uint8


def _grid(size: tuple[int, int], patch_size: int) -> tuple[int, int]:
    if patch_size < 1 or size[0] % patch_size or size[1] % patch_size:
        raise ValueError(f"patches of {patch_size} do not divide an image of {size[0]}×{size[1]}")
    return size[0] // patch_size, size[1] // patch_size


def patchify(x: Tensor, patch_size: int) -> Tensor:
    """Cut images into square patches.

    Args:
        x: Images, [B, C, H, W].
        patch_size: The side p of a patch.

    Returns:
        The patches in raster order, [B, N, p·p·C]. A patch's values are ordered by row, column and channel.

    Raises:
        ValueError: If the patch size does not divide the image.

    Example:
        >>> import torch
        >>> patchify(torch.zeros(2, 3, 8, 8), 4).shape
        torch.Size([2, 4, 48])
    """
    rows, columns = _grid((x.shape[-2], x.shape[-1]), patch_size)
    return rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", h=rows, w=columns)


def unpatchify(x: Tensor, image_size: int | tuple[int, int], patch_size: int) -> Tensor:
    """Put patches together into images. This is the inverse of `patchify`.

    Args:
        x: Patches, [B, N, p·p·C].
        image_size: The side of an image, or its (height, width).
        patch_size: The side p of a patch.

    Returns:
        Images, [B, C, H, W].

    Raises:
        ValueError: If the patches do not fill an image of that size.
    """
    rows, columns = _grid((image_size, image_size) if isinstance(image_size, int) else image_size, patch_size)
    if x.shape[1] != rows * columns:
        raise ValueError(f"{x.shape[1]} patches do not fill a grid of {rows}×{columns}")
    return rearrange(x, "b (h w) (p q c) -> b c (h p) (w q)", h=rows, p=patch_size, q=patch_size)


def img_uint8_to_norm(x: Tensor) -> Tensor:
    """Convert 8-bit pixels to the range that the models take.

    Args:
        x: Pixels from 0 to 255.

    Returns:
        Float32 pixels in [−1, 1], in the same shape.
    """
    return x.float() / 127.5 - 1


def img_denormalize(x: Tensor) -> Tensor:
    """Convert a model's pixels to the range [0, 1].

    Args:
        x: Pixels in [−1, 1]. Values outside that range are clamped.

    Returns:
        Pixels in [0, 1], in the same shape.
    """
    return x.clamp(-1, 1) / 2 + 0.5


def img_norm_to_uint8(x: Tensor) -> Tensor:
    """Round a model's pixels to 8 bits.

    Args:
        x: Pixels in [−1, 1]. Values outside that range are clamped.

    Returns:
        The nearest values from 0 to 255, as uint8, in the same shape.
    """
    return to_uint8(x)
