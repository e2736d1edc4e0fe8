"""Images to tokens and back: the 2D, 1D, Prologue and Post tokenizers (arXiv 2605.06137)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenizer_train.models.config import TokenizerConfig, TransformerConfig
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.pixels import patchify, unpatchify
from tokenizer_train.models.quantizer import Quantized, Quantizer
from tokenizer_train.models.rope import grid_positions, line_positions, rotations, split_head
from tokenizer_train.models.transformer import Transformer
from trainkeel.errors import UserError


class Encoding(NamedTuple):
    visual: Quantized
    prologue: Quantized | None

    @property
    def tokens(self) -> Tensor:
        return self.visual.ids if self.prologue is None else torch.cat([self.prologue.ids, self.visual.ids], 1)


class TokenizerOutput(NamedTuple):
    reconstruction: Tensor  # [B, C, H, W], not clamped
    tokens: Tensor  # [B, L]
    quantizer_loss: Tensor
    prologue_one_hot: Tensor | None  # [B, Z, Ks]: the prior's only gradient path into the encoder


class Tokenizer(nn.Module):
    """Images are float [B, C, H, W] in [−1, 1], labels int64 [B] (None: the null class), tokens int64 [B, L].

    Args:
        shape: (C, H, W).
        num_classes: The classes of the data, without the null class, whose label is this number.
    """

    def __init__(self, config: TokenizerConfig, shape: tuple[int, int, int], num_classes: int = 0) -> None:
        super().__init__()
        self.config, self.shape, self.num_classes = config, shape, num_classes
        (channels, height, width), p, variant = shape, config.patch_size, config.variant
        self.layout, self.grid = TokenLayout.of(config, shape), (height // p, width // p)
        latents, patch_dim = config.latent_tokens, p * p * channels

        dim = config.encoder.dim
        self.enc = self._transformer(config.encoder, patch_dim, latents if variant in ("1d", "prologue") else 0)
        self.quantizer = Quantizer(dim, config.code_dim, config.codebook_size, config.commitment)
        if variant == "post":
            self.semantic_enc = self._transformer(config.prologue_encoder, dim, latents)
            dim = config.prologue_encoder.dim
        if config.has_prologue:
            z = config.prologue_code_dim or config.code_dim
            self.semantic_quantizer = Quantizer(dim, z, config.prologue_codebook_size, 0, config.prologue_temperature)
        self.dec = self._transformer(config.decoder, config.code_dim, latents if variant == "1d" else 0, patch_dim)

    def _transformer(
        self, config: TransformerConfig, input_dim: int, latents: int, output_dim: int | None = None
    ) -> Transformer:
        """An encoder sees patches and then `latents` queries; a decoder sees `latents` codes and then patches."""
        shares = (5, 5, 6) if latents else (1, 1, 0)
        axes = split_head(config.head_dim, shares) if config.rope_axes == "auto" else config.rope_axes
        patches = rotations(grid_positions(*self.grid), axes, config.patch_theta)
        tokens = rotations(line_positions(latents, axis=2), axes, config.token_theta)
        inputs, queries = (tokens, patches) if output_dim and latents else (patches, tokens)
        return Transformer(
            config,
            torch.cat([inputs, queries]),
            input_dim=input_dim,
            output_dim=output_dim,
            queries=len(queries),
            classes=None if self.config.condition == "none" else self.num_classes + 1,
            condition_dim=self.config.condition_dim,
        )

    def _condition(self, labels: Tensor | None) -> Tensor | None:
        if labels is None or self.config.condition != "label":
            return None
        return labels.masked_fill(labels < 0, self.num_classes)  # A loader marks a missing label with −1.

    def quantize(self, images: Tensor, labels: Tensor | None = None) -> Encoding:
        """The encoder's half of the forward pass, with gradients."""
        if tuple(images.shape[1:]) != self.shape or not images.is_floating_point():
            got = f"{images.dtype} {list(images.shape)}"
            raise UserError(f"expected float images [B, {', '.join(map(str, self.shape))}] in [-1, 1], got {got}")
        patches, labels = patchify(images, self.config.patch_size), self._condition(labels)
        h, n = self.enc(patches, labels), patches.shape[1]
        if not self.config.has_prologue:
            return Encoding(self.quantizer(h[:, n:] if self.config.variant == "1d" else h), None)
        queries = (self.semantic_enc(h, labels) if self.config.variant == "post" else h)[:, n:]
        return Encoding(self.quantizer(h[:, :n]), self.semantic_quantizer(queries))

    def render(self, codes: Tensor, labels: Tensor | None = None) -> Tensor:
        """The decoder's half: visual codes [B, N, z] to images."""
        patches = self.dec(codes, self._condition(labels))[:, -self.grid[0] * self.grid[1] :]
        return unpatchify(patches, self.shape[1:], self.config.patch_size)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> TokenizerOutput:
        visual, prologue = encoding = self.quantize(images, labels)
        one_hot = None if prologue is None else prologue.one_hot
        return TokenizerOutput(self.render(visual.codes, labels), encoding.tokens, visual.loss, one_hot)

    @torch.no_grad()
    def encode(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.quantize(images, labels).tokens

    def decode(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        self.layout.check(tokens)
        with torch.no_grad():
            return self.render(self.quantizer.lookup(tokens[:, self.layout.prologue_length :]), labels)
