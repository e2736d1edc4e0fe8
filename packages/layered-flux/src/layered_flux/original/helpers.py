"""Helper functions with the original project's signatures, as thin wrappers around this package's own code."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layered_flux.designs.boxes import Box, Slots, scale_box_xyxy, snap
from trainkeel.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


def quantize_box_16(box: Sequence[float], target_size: int) -> Box:
    """Snap a box outwards to the grid of 16-pixel cells, which are FLUX's tokens.

    Args:
        box: (x0, y0, x1, y1) in pixels.
        target_size: The side of the square canvas.

    Returns:
        The smallest box of whole cells on the canvas that covers `box`. It has at least one cell.

    Raises:
        UserError: If the box is reversed, or the size is not a positive multiple of 16.

    Example:
        >>> quantize_box_16((5, 20, 33, 32), 64)
        (0, 16, 48, 32)
    """
    return snap(box, (target_size, target_size), 16)


def get_input_box(layer_boxes: Slots, image_size: int = 512) -> list[Box | None]:
    """Apply `quantize_box_16` to a list of boxes.

    Args:
        layer_boxes: Each layer's (x0, y0, x1, y1), or None.
        image_size: The side of the square canvas.

    Returns:
        The snapped boxes. None stays None.

    Raises:
        UserError: If a box is reversed, or the size is not a positive multiple of 16.
    """
    quantize_box_16((0, 0, 0, 0), image_size)  # This refuses a bad size even if there are no boxes.
    return [None if box is None else quantize_box_16(box, image_size) for box in layer_boxes]


def get_prism_layer_boxes_xyxy(layers: Iterable[Mapping[str, Any]], source_size: int, target_size: int) -> list[Box]:
    """Scale the boxes of a sample's layers to another canvas, and snap them to 16-pixel cells.

    Args:
        layers: The `layers` of a metadata.json. One without a `box` covers the whole canvas.
        source_size: The side of the sample's square canvas.
        target_size: The side of the new canvas.

    Returns:
        The (x0, y0, x1, y1) of each layer.

    Raises:
        UserError: If a box is reversed, or a size is invalid.
    """
    boxes = (layer.get("box", (0, 0, source_size, source_size)) for layer in layers)
    return [quantize_box_16(scale_box_xyxy(box, source_size, target_size), target_size) for box in boxes]


def encode_target_latents(
    pipeline: Any, pixel_bchw: "Tensor", n_layers: int, list_layer_box: Slots
) -> tuple["Tensor", "Tensor"]:
    """Encode the slots of a batch of designs with FLUX's VAE.

    Args:
        pipeline: Any object whose `vae` is FLUX's VAE.
        pixel_bchw: [B, L, 3, H, W] in [-1, 1].
        n_layers: The number of slots, L.
        list_layer_box: The box of each slot, or None for an absent one.

    Returns:
        Normalised samples of the posterior, [B, L, 16, h, w], and the slot, row and column of each token, [N, 3].

    Raises:
        UserError: If the pixels or the boxes do not fit `n_layers`.
    """
    from layered_flux.models.codecs import normalised_latents
    from layered_flux.models.layout import Layout

    if pixel_bchw.ndim != 5 or pixel_bchw.shape[1] != n_layers or len(list_layer_box) > n_layers:
        found = f"{list(pixel_bchw.shape)} and {len(list_layer_box)} boxes"
        raise UserError(f"expected pixels [B, {n_layers}, 3, H, W] and at most {n_layers} boxes, got {found}")
    ids = Layout(list_layer_box, (pixel_bchw.shape[4], pixel_bchw.shape[3]), 16).ids
    latents = normalised_latents(pipeline.vae, pixel_bchw.flatten(0, 1), sample=True)
    return latents.unflatten(0, (-1, n_layers)).to(pixel_bchw), ids.to(pixel_bchw)


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch, and make cuDNN deterministic.

    Args:
        seed: A number from 0 to 2**32 - 1.

    Raises:
        UserError: If the seed is out of range.
    """
    import torch

    if not 0 <= seed < 2**32:
        raise UserError(f"the seed must be from 0 to 2**32 - 1, got {seed}")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
