"""From named observations to an embedding e, and from a latent state back to observations."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.convolutions import ImageDecoder, ImageEncoder
from rl_tools.models.layers import Head, mlp, symexp, symlog
from rl_tools.models.observations import Input
from rl_tools.models.rssm import features


def _joined_shape(images: Sequence[Input]) -> tuple[int, ...]:
    return *images[0].shape[:2], sum(image.shape[2] for image in images)


def _scaled(x: Tensor, kind: Input) -> Tensor:
    """Pixels in [0, 1]; everything else, depth images too, in symlog space."""
    return x / 255 if kind.is_pixels else symlog(x.float())


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.images, self.vectors = [x for x in inputs if x.is_image], [x for x in inputs if not x.is_image]
        self.width = 0
        if self.images:
            self.cnn = ImageEncoder(config, _joined_shape(self.images))
            self.width += self.cnn.width
        if self.vectors:
            units = config.units_of(config.encoder)
            self.mlp = mlp([sum(x.shape[0] for x in self.vectors)] + [units] * config.encoder.layers)
            self.width += units

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Observations [B, T, ...] → [B, T, width]."""
        parts = []
        if self.images:
            x = _cat([_scaled(batch[x.name], x).sub_(0.5 * x.is_pixels) for x in self.images])
            parts.append(self.cnn(x.flatten(0, 1)).unflatten(0, x.shape[:2]))
        if self.vectors:
            parts.append(self.mlp(symlog(_cat([batch[x.name].float() for x in self.vectors]))))
        return _cat(parts)


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.images, self.vectors = [x for x in inputs if x.is_image], [x for x in inputs if not x.is_image]
        if self.images:
            self.cnn = ImageDecoder(config, _joined_shape(self.images))
        if self.vectors:
            width = sum(x.shape[0] for x in self.vectors)
            self.mlp = Head(config.features, config.units_of(config.decoder), config.decoder.layers, width)

    def forward(self, stoch: Tensor, deter: Tensor) -> list[Tensor]:
        """Latents [B, T, ...] → each image and then each vector, on the scale of `_scaled`."""
        outputs: list[Tensor] = []
        if self.images:
            joined = self.cnn(stoch.flatten(0, 1).flatten(1), deter.flatten(0, 1)).unflatten(0, deter.shape[:2])
            parts = joined.split([x.shape[2] for x in self.images], -1) if len(self.images) > 1 else [joined]
            outputs += [part.sigmoid() if x.is_pixels else part for x, part in zip(self.images, parts, strict=True)]
        if self.vectors:
            outputs += self.mlp(features((stoch, deter))).split([x.shape[0] for x in self.vectors], -1)
        return outputs

    def _outputs(self, latent: tuple[Tensor, Tensor]) -> Iterable[tuple[Input, Tensor]]:
        return zip(self.images + self.vectors, self(*latent), strict=True)

    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {x.name: output if x.is_pixels else symexp(output) for x, output in self._outputs(latent)}

    def losses(self, latent: tuple[Tensor, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Squared errors, summed over an observation and averaged over rows."""
        losses = {}
        for x, output in self._outputs(latent):
            errors = nn.functional.mse_loss(output, _scaled(batch[x.name], x), reduction="none")
            errors = errors if x.is_image else errors * (errors >= 1e-8)
            losses[x.name] = errors.sum() / output.shape[:2].numel()
        return losses
