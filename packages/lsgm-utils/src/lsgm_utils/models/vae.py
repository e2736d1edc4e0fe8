"""What every VAE backbone provides, and the one that is a pair of networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lsgm_utils.data.pixels import Pixels
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.probability.distributions import Distribution, make_distribution, output_channels
from lsgm_utils.probability.tensors import full_precision, normal_log_p, soft_clamp, sum_rows
from trainkeel.errors import UserError

Shape = tuple[int, ...]
Noise = Sequence[Tensor] | None  # Standard normal, for each group; None draws it.


class Posterior(NamedTuple):
    """A draw from q(z | x) and its log-density per element: a tensor for each group, coarsest first."""

    latents: list[Tensor]
    log_q: list[Tensor]


class Pass(NamedTuple):
    output: Distribution
    log_q: list[Tensor]
    latents: list[Tensor]


def draw(mu: Tensor, log_sigma: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """z from N(μ, σ²), and log q(z) per element."""
    noise = torch.randn_like(mu) if noise is None else noise
    return mu + log_sigma.exp() * noise, normal_log_p(noise) - log_sigma


class VAE(nn.Module, ABC):
    """Its input x is [B, C, H, W] in [−1, 1], as `pixels.prepare` makes it from images of `shape`.

    Attributes:
        latent_shapes: Of each group, coarsest first.
        groups_per_scale: Finest first. The score-based prior models the coarsest scale.
    """

    latent_shapes: list[Shape]
    groups_per_scale: list[int]

    def __init__(self, config: VAEConfig, shape: Shape) -> None:
        super().__init__()
        self.config, self.shape = config, shape
        discrete = config.decoder_dist in ("dl", "dml") or config.num_x_bits < 8
        self.pixels = Pixels(config.decoder_dist == "bin", config.num_x_bits if discrete else None, config.padding)
        self.input_shape = padded(shape, config.padding)
        self.outputs = output_channels(config.decoder_dist, shape[0])

    @abstractmethod
    def bottom_up(self, x: Tensor) -> list[Tensor]:
        """The part of encoding that all draws for an image share."""

    @abstractmethod
    def infer(self, features: list[Tensor], noise: Noise = None) -> Posterior:
        """The rest of it."""

    @abstractmethod
    def decode(self, latents: Sequence[Tensor]) -> Distribution: ...

    def top_down(self, features: list[Tensor], noise: Noise = None) -> Pass:
        """`infer` and `decode`."""
        latents, log_q = self.infer(features, noise)
        return Pass(self.decode(latents), log_q, latents)

    def encode(self, x: Tensor, noise: Noise = None) -> Posterior:
        return self.infer(self.bottom_up(x), noise)

    def forward(self, x: Tensor, noise: Noise = None) -> Pass:
        return self.top_down(self.bottom_up(x), noise)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """μ and ln σ of the coarsest group, before any flow."""
        return self.clamped(self.coarsest(self.bottom_up(x)))

    @abstractmethod
    def coarsest(self, features: list[Tensor]) -> Tensor:
        """[B, 2Z, ...] for `clamped`."""

    def clamped(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mu, log_sigma = full_precision(parameters).chunk(2, 1)
        return soft_clamp(mu, 5), soft_clamp(log_sigma, self.config.log_sig_q_scale)

    def distribution(self, parameters: Tensor) -> Distribution:
        return make_distribution(self.config.decoder_dist, parameters, self.config.num_x_bits)

    def reconstruction_nats(self, output: Distribution, x: Tensor) -> Tensor:
        """−log p(x | z) without the padding, [B]."""
        return -sum_rows(self.pixels.crop(output.log_p(x)))

    @property
    def modelled_groups(self) -> int:
        return self.groups_per_scale[-1]

    @property
    def modelled_shape(self) -> Shape:
        """Of the coarsest scale's groups, joined on channels."""
        channels, *space = self.latent_shapes[0]
        return (self.modelled_groups * channels, *space)

    @property
    def has_plain_posterior(self) -> bool:
        """Whether `moments` says all about the latents that the prior models."""
        return self.modelled_groups == 1


def padded(shape: Shape, padding: int) -> Shape:
    return shape[0], shape[1] + 2 * padding, shape[2] + 2 * padding


class PairVAE(VAE):
    """One latent group of any shape.

    Args:
        encoder: From x to (μ, ln σ), each [B, Z, ...], or to both joined on channels.
        decoder: From z to the parameters of `config.decoder_dist`, [B, K, H, W].
    """

    def __init__(self, config: VAEConfig, shape: Shape, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__(config, shape)
        self.encoder, self.decoder, self.groups_per_scale = encoder, decoder, [1]

    def find_latent_shape(self) -> None:
        """Try both networks, and refuse outputs of the wrong shape."""
        (parameters,) = self.bottom_up(torch.zeros(2, *self.input_shape))
        if not isinstance(parameters, Tensor) or parameters.ndim < 2 or len(parameters) != 2 or parameters.shape[1] % 2:
            raise UserError(f"the encoder must give (μ, ln σ) or one tensor [B, 2·Z, ...], not {described(parameters)}")
        mu, _ = self.clamped(parameters)
        self.latent_shapes, expected = [tuple(mu.shape[1:])], (self.outputs, *self.input_shape[1:])
        if not isinstance(output := self.decoder(mu), Tensor) or output.shape != (2, *expected):
            needs = f"[B, {', '.join(map(str, expected))}] for model.decoder_dist={self.config.decoder_dist}"
            raise UserError(f"the decoder must give {needs}, not {described(output)}")

    def bottom_up(self, x: Tensor) -> list[Tensor]:
        output = self.encoder(x)
        return [torch.cat(list(output), 1) if isinstance(output, tuple | list) and len(output) == 2 else output]

    def coarsest(self, features: list[Tensor]) -> Tensor:
        return features[0]

    def infer(self, features: list[Tensor], noise: Noise = None) -> Posterior:
        z, log_q = draw(*self.clamped(features[0]), None if noise is None else noise[0])
        return Posterior([z], [log_q])

    def decode(self, latents: Sequence[Tensor]) -> Distribution:
        (z,) = latents
        return self.distribution(self.decoder(z))


def described(value: object) -> str:
    """For a message about a network's output."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"[{', '.join(['B', *map(str, value.shape[1:])])}]"
