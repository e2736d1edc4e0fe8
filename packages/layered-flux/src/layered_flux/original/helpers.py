"""The original's helpers that are thin wrappers here."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layered_flux.designs.boxes import Box, Slots, scale_box_xyxy, snap
from trainkeel.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


def quantize_box_16(box: Sequence[float], target_size: int) -> Box:
    """The smallest box of whole 16-pixel cells, at least one, that covers `box` on a square canvas."""
    return snap(box, (target_size, target_size), 16)


def get_input_box(layer_boxes: Slots, image_size: int = 512) -> list[Box | None]:
    """`quantize_box_16` of each box that is not None."""
    quantize_box_16((0, 0, 0, 0), image_size)  # A bad size is refused without any box, too.
    return [None if box is None else quantize_box_16(box, image_size) for box in layer_boxes]


def get_prism_layer_boxes_xyxy(layers: Iterable[Mapping[str, Any]], source_size: int, target_size: int) -> list[Box]:
    """Each layer's `box`, or else the canvas, scaled and then quantized."""
    boxes = (layer.get("box", (0, 0, source_size, source_size)) for layer in layers)
    return [quantize_box_16(scale_box_xyxy(box, source_size, target_size), target_size) for box in boxes]


def encode_target_latents(
    pipeline: Any, pixel_bchw: "Tensor", n_layers: int, list_layer_box: Slots
) -> tuple["Tensor", "Tensor"]:
    """Pixels [B, L, 3, H, W] in [-1, 1] → samples of `pipeline.vae`'s posterior [B, L, 16, h, w], and ids [N, 3]."""
    from layered_flux.models.codecs import normalised_latents
    from layered_flux.models.layout import Layout

    if pixel_bchw.ndim != 5 or pixel_bchw.shape[1] != n_layers or len(list_layer_box) > n_layers:
        found = f"{list(pixel_bchw.shape)} and {len(list_layer_box)} boxes"
        raise UserError(f"expected pixels [B, {n_layers}, 3, H, W] and at most {n_layers} boxes, got {found}")
    ids = Layout(list_layer_box, (pixel_bchw.shape[4], pixel_bchw.shape[3]), 16).ids
    latents = normalised_latents(pipeline.vae, pixel_bchw.flatten(0, 1), sample=True)
    return latents.unflatten(0, (-1, n_layers)).to(pixel_bchw), ids.to(pixel_bchw)


def seed_everything(seed: int) -> None:
    """Seed Python, numpy and torch, and make cuDNN deterministic."""
    import torch

    if not 0 <= seed < 2**32:
        raise UserError(f"the seed must be from 0 to 2**32 - 1, got {seed}")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
