"""Images as patches, and between their value ranges."""

from einops import rearrange
from torch import Tensor

from trainkeel.vision.fidelity import to_uint8


def _grid(size: tuple[int, int], patch_size: int) -> tuple[int, int]:
    if patch_size < 1 or size[0] % patch_size or size[1] % patch_size:
        raise ValueError(f"patches of {patch_size} do not divide an image of {size[0]}×{size[1]}")
    return size[0] // patch_size, size[1] // patch_size


def patchify(x: Tensor, patch_size: int) -> Tensor:
    """[B, C, H, W] to [B, N, p·p·C]: patches in raster order, and in each one row, column, channel."""
    rows, columns = _grid((x.shape[-2], x.shape[-1]), patch_size)
    return rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", h=rows, w=columns)


def unpatchify(x: Tensor, image_size: int | tuple[int, int], patch_size: int) -> Tensor:
    """The inverse of `patchify`; `image_size` is a side, or (height, width)."""
    rows, columns = _grid((image_size, image_size) if isinstance(image_size, int) else image_size, patch_size)
    if x.shape[1] != rows * columns:
        raise ValueError(f"{x.shape[1]} patches do not fill a grid of {rows}×{columns}")
    return rearrange(x, "b (h w) (p q c) -> b c (h p) (w q)", h=rows, p=patch_size, q=patch_size)


def img_uint8_to_norm(x: Tensor) -> Tensor:
    """0..255 to [−1, 1]."""
    return x.float() / 127.5 - 1


def img_denormalize(x: Tensor) -> Tensor:
    """[−1, 1] to [0, 1], clamped."""
    return x.clamp(-1, 1) / 2 + 0.5


def img_norm_to_uint8(x: Tensor) -> Tensor:
    """[−1, 1] to the nearest of 0..255."""
    return to_uint8(x)
