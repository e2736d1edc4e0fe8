"""A tokenizer as an autoencoder with continuous latents, for priors that do not model ids."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.quantizer import nearest_codes
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.errors import UserError


class Autoencoder(nn.Module):
    """Images [B, C, H, W] in [−1, 1] to the visual tokens' latents before quantization, and back.

    Latents have their z channels first: [B, z, H / patch, W / patch], or [B, z, tokens] for the `1d` variant. A
    prologue is left out, since the decoder never sees it. A tokenizer that reads labels is given the null class.
    """

    def __init__(self, tokenizer: Tokenizer | ImageGenerator) -> None:
        super().__init__()
        tokenizer = tokenizer.tokenizer if isinstance(tokenizer, ImageGenerator) else tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise UserError(f"expected a model from `load_model`, got a {type(tokenizer).__name__}")
        self.tokenizer, config = tokenizer, tokenizer.config
        self.latent_shape = (config.code_dim, *((config.latent_tokens,) if config.variant == "1d" else tokenizer.grid))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Latents of unit length along axis 1."""
        return self.tokenizer.quantize(images).visual.latents.mT.reshape(len(images), *self.latent_shape)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Images, not clamped. Each latent becomes its nearest code first: the decoder was trained on nothing else."""
        if tuple(latents.shape[1:]) != self.latent_shape:
            raise UserError(f"expected latents [B, {', '.join(map(str, self.latent_shape))}], got {[*latents.shape]}")
        quantizer, rows = self.tokenizer.quantizer, latents.float().flatten(2).mT  # [B, tokens, z]
        with torch.autocast(rows.device.type, enabled=False):
            ids = nearest_codes(rows.flatten(0, 1), F.normalize(quantizer.embedding.weight, dim=-1))
        return self.tokenizer.render(quantizer.lookup(ids.view(rows.shape[:2])))
