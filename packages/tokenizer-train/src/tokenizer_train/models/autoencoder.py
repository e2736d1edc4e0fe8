"""A tokenizer used as an autoencoder with continuous latents, for priors that do not model token ids."""

import torch
from torch import Tensor, nn

from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.layers import full_precision
from tokenizer_train.models.quantizer import Quantizer, nearest_codes
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.models.unit_length import unit
from trainkeel.errors import UserError


class Autoencoder(nn.Module):
    """Maps images to the latents that a tokenizer has before quantization, and back.

    Latents have their z channels first. They are [B, z, H / patch, W / patch], or [B, z, tokens] for the `1d` variant.
    A prologue is left out, because the decoder never sees it. A tokenizer that reads labels is given the null class.

    Args:
        tokenizer: A tokenizer, or a generator that holds one, as `load_model` returns them.

    Raises:
        UserError: If `tokenizer` is any other object, or has another quantizer than `vq`.
    """

    def __init__(self, tokenizer: Tokenizer | ImageGenerator) -> None:
        super().__init__()
        if isinstance(tokenizer, ImageGenerator):
            tokenizer = tokenizer.tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise UserError(f"expected a model from `load_model`, got a {type(tokenizer).__name__}")
        self.tokenizer, config = tokenizer, tokenizer.config
        if config.quantizer != "vq":
            raise UserError(f"an Autoencoder needs a tokenizer with model.quantizer=vq, not {config.quantizer}")
        positions = (config.latent_tokens,) if config.variant == "1d" else tokenizer.grid
        self.latent_shape = (config.code_dim, *positions)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Encode images without quantizing them.

        Args:
            images: Floats in [−1, 1], [B, C, H, W].

        Returns:
            Latents [B, *latent_shape], which have unit length along axis 1.
        """
        return self.tokenizer.quantize(images).visual.latents.mT.reshape(len(images), *self.latent_shape)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents. Each is first replaced by its nearest code, because the decoder has seen only codes.

        Args:
            latents: Any latents, [B, *latent_shape].

        Returns:
            Images [B, C, H, W], not clamped.

        Raises:
            UserError: If the latents have another shape.
        """
        if tuple(latents.shape[1:]) != self.latent_shape:
            raise UserError(f"expected latents [B, {', '.join(map(str, self.latent_shape))}], got {[*latents.shape]}")
        quantizer = self.tokenizer.quantizer
        assert isinstance(quantizer, Quantizer)
        vectors = latents.float().flatten(2).mT  # [B, tokens, z]
        with full_precision(vectors):
            ids = nearest_codes(vectors.flatten(0, 1), unit(quantizer.embedding.weight))
        return self.tokenizer.render(quantizer.lookup(ids.view(vectors.shape[:2])))
