"""The codecs between RGBA slots and the backbone's latents: FLUX's VAE, or the pixels themselves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layered_flux.designs.background_plane import distance, plane_outside
from layered_flux.designs.boxes import FIRST_LAYER, Box, Slots, snap, window
from layered_flux.designs.design import Design
from layered_flux.designs.pictures import GREY, on_grey, size_of
from layered_flux.models.layout import Layout, build_layer_mask, patches
from layered_flux.models.transparent_decoder import TransparentDecoder

NEUTRAL = GREY / 127.5 - 1  # Grey on the scale of -1 to 1.


class Codec(nn.Module, ABC):
    """Encodes the L slots of a design, and decodes them to RGBA."""

    grid: int  # The side of a token in pixels.
    channels: int  # The number of channels of a latent.
    has_whole: bool  # Whether slot 0, the whole picture, is generated too.
    exact_boxes: bool  # Whether alpha ends exactly at a layer's box, rather than at the tokens that the box touches.
    cache_dtype: torch.dtype

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode the result of `slot_pixels` as latents [L, channels, h, w]. A codec may ignore alpha."""

    @abstractmethod
    def decode(self, latents: Tensor, boxes: Slots) -> Tensor:
        """Decode latents to RGBA [L, 4, H, W] in [0, 1], transparent outside the boxes."""

    @abstractmethod
    def observe(self, image: np.ndarray, boxes: Sequence[Box], latent: Tensor | None = None) -> Tensor:
        """Return the flat picture as the network sees it, [cells, features]. A given `latent` saves encoding it."""


def slot_pixels(design: Design) -> Tensor:
    """Return each slot's colour composited on grey, and its alpha, as [L, 4, H, W] in [-1, 1]."""
    width, height = design.size
    slots = np.full((FIRST_LAYER + len(design.layers), height, width, 4), GREY, np.uint8)
    slots[:FIRST_LAYER, ..., 3] = 255
    slots[FIRST_LAYER:, ..., 3] = 0
    slots[0, ..., :3], slots[1, ..., :3] = design.image, on_grey(design.background)
    for slot, layer in zip(slots[FIRST_LAYER:], design.layers, strict=True):
        part = slot[window(layer.box)]
        part[..., :3], part[..., 3] = on_grey(layer.pixels), layer.pixels[..., 3]
    return _signed(slots)


def _signed(pixels: np.ndarray) -> Tensor:
    """Convert uint8 [n, H, W, C] to float32 [n, C, H, W] in [-1, 1]."""
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")).div_(127.5).sub_(1)


class VaeCodec(Codec):
    """Encodes with FLUX's VAE, and decodes with the transparent decoder."""

    grid = 16
    has_whole = True
    exact_boxes = False
    cache_dtype = torch.float32

    def __init__(self, vae: Any, decoder: TransparentDecoder) -> None:
        super().__init__()
        vae.decoder = None  # The VAE's own decoder is never used, so its memory is freed.
        self.vae, self.decoder, self.channels = vae, decoder, vae.config.latent_channels

    def encode(self, pixels: Tensor) -> Tensor:
        return normalised_latents(self.vae, pixels[:, :3]).float()

    def decode(self, latents: Tensor, boxes: Slots) -> Tensor:
        size, config = (8 * latents.shape[3], 8 * latents.shape[2]), self.vae.config
        snapped = [None if box is None else snap(box, size, self.grid) for box in boxes]
        cells = Layout(snapped, size, 8)
        tokens = cells.pack(latents) / config.scaling_factor + (config.shift_factor or 0)
        rgba = self.decoder(tokens, cells.ids.to(tokens.device)).float().clamp(-1, 1)
        return cells.unpack((rgba + 1) / 2, 4)

    def observe(self, image: np.ndarray, boxes: Sequence[Box], latent: Tensor | None = None) -> Tensor:
        latent = self.encode(_signed(image[None]))[0] if latent is None else latent
        return patches(torch.cat([latent, torch.ones_like(latent[:1])]), 2)


@torch.no_grad()
def normalised_latents(vae: Any, pixels: Tensor, sample: bool = False) -> Tensor:
    """Encode pixels [n, 3, H, W] in [-1, 1] to the posterior's mean or a sample, one at a time to save memory."""
    posteriors = (vae.encode(one.to(vae.device, vae.dtype)).latent_dist for one in pixels.split(1))
    latents = torch.cat([posterior.sample() if sample else posterior.mode() for posterior in posteriors])
    scaled: Tensor = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
    return scaled


class PixelCodec(Codec):
    """The latents are the slots' pixels, so there is nothing to train or to download."""

    channels = 4
    image_channels = 6  # The planes that `observe` returns.
    has_whole = False
    exact_boxes = True
    cache_dtype = torch.float16

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid

    def encode(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1] != 4:
            raise ValueError(f"the pixel codec needs colour and alpha, [L, 4, H, W]; got {list(pixels.shape)}")
        return pixels

    def decode(self, latents: Tensor, boxes: Slots) -> Tensor:
        count, _, height, width = latents.shape
        # `build_layer_mask` divides the boxes by the VAE's factor of 8.
        eighths = [None if box is None else [8 * edge for edge in snap(box, (width, height), 1)] for box in boxes]
        alpha = (latents[:, 3:].clamp(-1, 1) + 1) / 2
        alpha[1] = 1  # The background is opaque.
        colour = NEUTRAL + (latents[:, :3] - NEUTRAL) / alpha.clamp(min=1e-3)
        inside = build_layer_mask(count, height, width, eighths).to(latents.device)
        return torch.cat([(colour.clamp(-1, 1) + 1) / 2, alpha * inside], 1)

    def observe(self, image: np.ndarray, boxes: Sequence[Box], latent: Tensor | None = None) -> Tensor:
        """Return RGB and three contrasts that ignore hue: to the left pixel, the upper pixel and the background."""
        width, height = size_of(image)
        unit, planes = image / np.float32(255), np.zeros((self.image_channels, height, width), np.float32)
        planes[:3] = 2 * unit.transpose(2, 0, 1) - 1
        planes[3, :, 1:] = distance(image[:, 1:], unit[:, :-1])
        planes[4, 1:] = distance(image[1:], unit[:-1])
        planes[5] = 2 * distance(image, plane_outside(image, boxes))
        planes[3:] = np.tanh(4 * planes[3:])
        return patches(torch.from_numpy(planes), self.grid)
