"""The encoder, from named observations to one embedding, and the decoder, from a latent state back to them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.convolutions import ImageDecoder, ImageEncoder
from rl_tools.models.layers import Head, mlp, symexp, symlog
from rl_tools.models.observations import Input
from rl_tools.models.rssm import features


def _joined_shape(images: Sequence[Input]) -> tuple[int, ...]:
    """Return the shape [H, W, C] of the images when they are concatenated along their channels."""
    return *images[0].shape[:2], sum(image.shape[2] for image in images)


def _scaled(x: Tensor, kind: Input) -> Tensor:
    """Scale pixels to [0, 1], and everything else, including depth images, with symlog."""
    return x / 255 if kind.is_pixels else symlog(x.float())


class Encoder(nn.Module):
    """Embeds all images with one CNN and all vectors with one MLP, and concatenates the results."""

    def __init__(self, config: ModelConfig, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.images = [x for x in inputs if x.is_image]
        self.vectors = [x for x in inputs if not x.is_image]
        self.width = 0
        if self.images:
            self.cnn = ImageEncoder(config, _joined_shape(self.images))
            self.width += self.cnn.width
        if self.vectors:
            units = config.units_of(config.encoder)
            self.mlp = mlp([sum(x.shape[0] for x in self.vectors)] + [units] * config.encoder.layers)
            self.width += units

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Map observations [B, T, ...] to embeddings [B, T, width]."""
        parts = []
        if self.images:
            # Pixels are centred on 0.
            images = torch.cat([_scaled(batch[x.name], x).sub_(0.5 if x.is_pixels else 0) for x in self.images], -1)
            parts.append(self.cnn(images.flatten(0, 1)).unflatten(0, images.shape[:2]))
        if self.vectors:
            parts.append(self.mlp(symlog(torch.cat([batch[x.name].float() for x in self.vectors], -1))))
        return torch.cat(parts, -1)


class Decoder(nn.Module):
    """Predicts all images with one CNN and all vectors with one MLP."""

    def __init__(self, config: ModelConfig, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.images = [x for x in inputs if x.is_image]
        self.vectors = [x for x in inputs if not x.is_image]
        if self.images:
            self.cnn = ImageDecoder(config, _joined_shape(self.images))
        if self.vectors:
            width = sum(x.shape[0] for x in self.vectors)
            self.mlp = Head(config.features, config.units_of(config.decoder), config.decoder.layers, width)

    def forward(self, stoch: Tensor, deter: Tensor) -> list[tuple[Input, Tensor]]:
        """Map latents [B, T, ...] to each input and its prediction, on the scale that `_scaled` gives."""
        outputs: list[Tensor] = []
        if self.images:
            joined = self.cnn(stoch.flatten(0, 1).flatten(1), deter.flatten(0, 1)).unflatten(0, deter.shape[:2])
            parts = joined.split([x.shape[2] for x in self.images], -1) if len(self.images) > 1 else [joined]
            outputs += [part.sigmoid() if x.is_pixels else part for x, part in zip(self.images, parts, strict=True)]
        if self.vectors:
            outputs += self.mlp(features((stoch, deter))).split([x.shape[0] for x in self.vectors], -1)
        return list(zip(self.images + self.vectors, outputs, strict=True))

    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Return each observation by name: pixels in [0, 1], and everything else in its own units."""
        return {x.name: output if x.is_pixels else symexp(output) for x, output in self(*latent)}

    def losses(self, latent: tuple[Tensor, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each observation's squared error, summed over its entries and averaged over batch and time."""
        losses = {}
        for x, output in self(*latent):
            errors = nn.functional.mse_loss(output, _scaled(batch[x.name], x), reduction="none")
            errors = errors if x.is_image else errors * (errors >= 1e-8)  # The original's tolerance for vectors.
            losses[x.name] = errors.sum() / output.shape[:2].numel()
        return losses
