"""The 2D, 1D, Prologue and Post tokenizers (arXiv 2605.06137), which turn images into tokens and back.

Shapes: B batch, L tokens in a row, N visual tokens, Z prologue tokens, Ks prologue codes, z code width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenizer_train.models.config import TokenizerConfig, TransformerConfig
from tokenizer_train.models.convolutions import ConvolutionalNetwork
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.other_quantizers import make_quantizer
from tokenizer_train.models.pixels import patchify, unpatchify
from tokenizer_train.models.quantizer import Quantized, Quantizer
from tokenizer_train.models.rope import grid_positions, line_positions, rotations, split_head
from tokenizer_train.models.transformer import Transformer
from trainkeel.errors import UserError


class Encoding(NamedTuple):
    """The quantizers' results for a batch of images."""

    visual: Quantized
    prologue: Quantized | None

    @property
    def tokens(self) -> Tensor:
        """The token rows [B, L], with any prologue first."""
        return self.visual.ids if self.prologue is None else torch.cat([self.prologue.ids, self.visual.ids], 1)


class TokenizerOutput(NamedTuple):
    """The result of a tokenizer's forward pass.

    Args:
        reconstruction: The decoded images [B, C, H, W], not clamped.
        tokens: The token rows, int64 [B, L].
        quantizer_loss: The codebook and commitment loss of the visual tokens.
        prologue_one_hot: The prologue as one-hot vectors [B, Z, Ks], or None without a prologue. A prior's gradient
            reaches the encoder only through these.
    """

    reconstruction: Tensor
    tokens: Tensor
    quantizer_loss: Tensor
    prologue_one_hot: Tensor | None


class Tokenizer(nn.Module):
    """An encoder, a quantizer and a decoder.

    Args:
        config: The variant and the sizes of the networks.
        shape: The shape of an image, (C, H, W).
        num_classes: The number of classes. The label `num_classes` itself is the null class, which means no label.

    Raises:
        UserError: If the patch size does not fit the shape.

    Example:
        >>> small = TransformerConfig(layers=1, dim=16, heads=2)
        >>> tokenizer = Tokenizer(TokenizerConfig(encoder=small, decoder=small), shape=(3, 8, 8))
        >>> tokens = tokenizer.encode(torch.zeros(2, 3, 8, 8))
        >>> tokens.shape, tokenizer.decode(tokens).shape
        (torch.Size([2, 4]), torch.Size([2, 3, 8, 8]))
    """

    def __init__(self, config: TokenizerConfig, shape: tuple[int, int, int], num_classes: int = 0) -> None:
        super().__init__()
        self.config, self.shape, self.num_classes = config, shape, num_classes
        self.layout = TokenLayout.of(config, shape)
        channels, height, width = shape
        self.grid = (height // config.patch_size, width // config.patch_size)
        patch_dim = config.patch_size**2 * channels
        variant, latents = config.variant, config.latent_tokens

        dim = config.encoder.dim
        self.enc = self._network(config.encoder, patch_dim, latents if variant in ("1d", "prologue") else 0)
        self.quantizer = make_quantizer(config, dim)
        if variant == "post":
            self.semantic_enc = self._network(config.prologue_encoder, dim, latents)
            dim = config.prologue_encoder.dim
        if config.has_prologue:
            z = config.prologue_code_dim or config.code_dim
            self.semantic_quantizer = Quantizer(dim, z, config.prologue_codebook_size, 0, config.prologue_temperature)
        self.dec = self._network(config.decoder, self.quantizer.code_dim, latents if variant == "1d" else 0, patch_dim)

    def _network(
        self, config: TransformerConfig, input_dim: int, latents: int, output_dim: int | None = None
    ) -> Transformer | ConvolutionalNetwork:
        """Build an encoder or, given an `output_dim`, a decoder.

        An encoder reads the patches, followed by `latents` learnt queries. A decoder with `latents` reads that many
        codes, followed by one learnt query for each patch. A decoder without them reads one code for each patch.
        """
        if self.config.network == "convolution":
            return ConvolutionalNetwork(self.grid, config.layers, config.dim, input_dim, output_dim)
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
        return labels.masked_fill(labels < 0, self.num_classes)  # The data loader marks a missing label with −1.

    def quantize(self, images: Tensor, labels: Tensor | None = None) -> Encoding:
        """Run the encoder and the quantizers, with gradients.

        Args:
            images: Floats in [−1, 1], [B, C, H, W].
            labels: Classes, int64 [B], for a tokenizer that reads them. None gives every image the null class.

        Returns:
            A named tuple with the results of the `visual` quantizer and of the `prologue`'s, if there is one.

        Raises:
            UserError: If the images have another shape, or are not floats.
        """
        if tuple(images.shape[1:]) != self.shape or not images.is_floating_point():
            got = f"{images.dtype} {list(images.shape)}"
            raise UserError(f"expected float images [B, {', '.join(map(str, self.shape))}] in [-1, 1], got {got}")
        patches, labels = patchify(images, self.config.patch_size), self._condition(labels)
        n = patches.shape[1]
        h = self.enc(patches, labels)  # The outputs for the n patches come first, and then those for any queries.
        if not self.config.has_prologue:
            return Encoding(self.quantizer(h[:, n:] if self.config.variant == "1d" else h), None)
        prologue_source = self.semantic_enc(h, labels) if self.config.variant == "post" else h
        return Encoding(self.quantizer(h[:, :n]), self.semantic_quantizer(prologue_source[:, n:]))

    def render(self, codes: Tensor, labels: Tensor | None = None) -> Tensor:
        """Run the decoder, with gradients.

        Args:
            codes: The visual tokens' codes, [B, N, z].
            labels: Classes, int64 [B], for a tokenizer that reads them. None gives every image the null class.

        Returns:
            Images [B, C, H, W], not clamped.
        """
        patches = self.dec(codes, self._condition(labels))[:, -self.grid[0] * self.grid[1] :]
        return unpatchify(patches, self.shape[1:], self.config.patch_size)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> TokenizerOutput:
        """Encode and decode images, with gradients.

        Args:
            images: Floats in [−1, 1], [B, C, H, W].
            labels: Classes, int64 [B], for a tokenizer that reads them. None gives every image the null class.

        Returns:
            The reconstructions, the tokens and the quantizer's loss.

        Raises:
            UserError: If the images have another shape, or are not floats.
        """
        encoding = self.quantize(images, labels)
        reconstruction = self.render(encoding.visual.codes, labels)
        one_hot = None if encoding.prologue is None else encoding.prologue.one_hot
        return TokenizerOutput(reconstruction, encoding.tokens, encoding.visual.loss, one_hot)

    @torch.no_grad()
    def encode(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Turn images into tokens.

        Args:
            images: Floats in [−1, 1], [B, C, H, W].
            labels: Classes, int64 [B], for a tokenizer that reads them. None gives every image the null class.

        Returns:
            Token rows, int64 [B, L].

        Raises:
            UserError: If the images have another shape, or are not floats.
        """
        return self.quantize(images, labels).tokens

    def decode(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        """Turn tokens into images. A prologue has no effect on them.

        Args:
            tokens: Token rows, int64 [B, L].
            labels: Classes, int64 [B], for a tokenizer that reads them. None gives every image the null class.

        Returns:
            Images [B, C, H, W], not clamped.

        Raises:
            UserError: If the rows have the wrong length, or an id lies outside its codebook.
        """
        self.layout.check(tokens)
        with torch.no_grad():
            return self.render(self.quantizer.lookup(tokens[:, self.layout.prologue_length :]), labels)
