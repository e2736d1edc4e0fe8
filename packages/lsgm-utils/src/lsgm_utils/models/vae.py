"""The interface of every VAE backbone, and the backbone that consists of an encoder and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lsgm_utils.data.pixels import Pixels
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.probability.distributions import Distribution, make_distribution, output_channels
from lsgm_utils.probability.tensors import Shape, full_precision, normal_log_p, soft_clamp, sum_rows
from trainkeel.errors import UserError

Noise = Sequence[Tensor] | None  # N(0, 1) noise for each latent group. With None, it is drawn at random.


class Posterior(NamedTuple):
    """A draw from q(z | x) and its log-density per element. Each list has one tensor per group, coarsest first."""

    latents: list[Tensor]
    log_q: list[Tensor]


class Pass(NamedTuple):
    """A pass through a VAE: the distribution p(x | z), and the `Posterior` draw that it was decoded from."""

    output: Distribution
    log_q: list[Tensor]
    latents: list[Tensor]


def draw(mu: Tensor, log_sigma: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Draw z from N(μ, σ²) by reparameterisation. Return z, and log q(z) per element."""
    noise = torch.randn_like(mu) if noise is None else noise
    return mu + log_sigma.exp() * noise, normal_log_p(noise) - log_sigma


class VAE(nn.Module, ABC):
    """The base class of the VAE backbones.

    Its input x is [B, C, H, W] in [−1, 1], as `pixels.prepare` makes it from images. Lists of latents, noise and
    features hold one tensor for each latent group, coarsest first.

    Args:
        config: The `model.` keys of stage 1.
        shape: The images' (C, H, W), without padding.

    Attributes:
        latent_shapes: The shape of each group, coarsest first.
        groups_per_scale: The number of groups at each scale, finest first. The score-based prior models the coarsest
            scale.
    """

    latent_shapes: list[Shape]
    groups_per_scale: list[int]

    def __init__(self, config: VAEConfig, shape: Shape) -> None:
        super().__init__()
        self.config, self.shape = config, shape
        discrete = config.decoder_dist in ("dl", "dml") or config.num_x_bits < 8
        self.pixels = Pixels(config.decoder_dist == "bin", config.num_x_bits if discrete else None, config.padding)
        self.input_shape = padded(shape, config.padding)  # The shape of x.
        self.outputs = output_channels(config.decoder_dist, shape[0])

    @abstractmethod
    def bottom_up(self, x: Tensor) -> list[Tensor]:
        """Run the deterministic part of the encoder, which all draws for an image share.

        Args:
            x: The prepared images.

        Returns:
            The features for each group.
        """

    @abstractmethod
    def infer(self, features: list[Tensor], noise: Noise = None) -> Posterior:
        """Draw latents from the posterior.

        Args:
            features: What `bottom_up` has returned.
            noise: N(0, 1) noise for each group. By default it is drawn at random.

        Returns:
            Each group's `latents`, and their `log_q` per element.
        """

    @abstractmethod
    def decode(self, latents: Sequence[Tensor]) -> Distribution:
        """Run the decoder.

        Args:
            latents: The latents of every group.

        Returns:
            The distribution p(x | z), which has the methods `mean()` and `log_p(x)`.
        """

    def top_down(self, features: list[Tensor], noise: Noise = None) -> Pass:
        """Draw latents from the posterior and decode them.

        Args:
            features: What `bottom_up` has returned.
            noise: N(0, 1) noise for each group. By default it is drawn at random.

        Returns:
            The distribution p(x | z) as `output`, and each group's `log_q` and `latents`.
        """
        latents, log_q = self.infer(features, noise)
        return Pass(self.decode(latents), log_q, latents)

    def encode(self, x: Tensor, noise: Noise = None) -> Posterior:
        """Draw latents from the posterior of images.

        Args:
            x: The prepared images.
            noise: N(0, 1) noise for each group. By default it is drawn at random.

        Returns:
            Each group's `latents`, and their `log_q` per element.
        """
        return self.infer(self.bottom_up(x), noise)

    def forward(self, x: Tensor, noise: Noise = None) -> Pass:
        """Encode images and decode the drawn latents.

        Args:
            x: The prepared images.
            noise: N(0, 1) noise for each group. By default it is drawn at random.

        Returns:
            The distribution p(x | z) as `output`, and each group's `log_q` and `latents`.
        """
        return self.top_down(self.bottom_up(x), noise)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the Gaussian posterior of the coarsest group, before any flow.

        Args:
            x: The prepared images.

        Returns:
            μ and ln σ, each [B, Z, ...].
        """
        return self.clamped(self.coarsest(self.bottom_up(x)))

    @abstractmethod
    def coarsest(self, features: list[Tensor]) -> Tensor:
        """Return the unclamped parameters of the coarsest group's posterior, [B, 2·Z, ...]."""

    def clamped(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Split a posterior's parameters into μ and ln σ, and soft-clamp both."""
        mu, log_sigma = full_precision(parameters).chunk(2, 1)
        return soft_clamp(mu, 5), soft_clamp(log_sigma, self.config.log_sig_q_scale)

    def distribution(self, parameters: Tensor) -> Distribution:
        """Interpret a decoder's output as `model.decoder_dist` says.

        Args:
            parameters: The decoder's output, [B, K, H, W].

        Returns:
            The distribution p(x | z).
        """
        return make_distribution(self.config.decoder_dist, parameters, self.config.num_x_bits)

    def reconstruction_nats(self, output: Distribution, x: Tensor) -> Tensor:
        """Compute the reconstruction term of the bound. The padding is not scored.

        Args:
            output: The distribution p(x | z).
            x: The prepared images.

        Returns:
            −log p(x | z) in nats, [B].
        """
        return -sum_rows(self.pixels.crop(output.log_p(x)))

    @property
    def modelled_groups(self) -> int:
        """The number of groups that the score-based prior models, which are those of the coarsest scale."""
        return self.groups_per_scale[-1]

    @property
    def modelled_shape(self) -> Shape:
        """The shape of those groups, concatenated along the channels."""
        channels, *space = self.latent_shapes[0]
        return (self.modelled_groups * channels, *space)

    @property
    def has_plain_posterior(self) -> bool:
        """Whether the posterior of the modelled latents is just the Gaussian that `moments` returns."""
        return self.modelled_groups == 1


def padded(shape: Shape, padding: int) -> Shape:
    return shape[0], shape[1] + 2 * padding, shape[2] + 2 * padding


class PairVAE(VAE):
    """A VAE with one latent group of any shape.

    Args:
        config: The `model.` keys of stage 1.
        shape: The images' (C, H, W), without padding.
        encoder: A module from x to (μ, ln σ), each [B, Z, ...], or to both concatenated along the channels.
        decoder: A module from z to the parameters of `config.decoder_dist`, [B, K, H, W].
    """

    def __init__(self, config: VAEConfig, shape: Shape, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__(config, shape)
        self.encoder, self.decoder, self.groups_per_scale = encoder, decoder, [1]

    def find_latent_shape(self) -> None:
        """Run both networks once to set `latent_shapes`, and refuse outputs of the wrong shape."""
        (parameters,) = self.bottom_up(torch.zeros(2, *self.input_shape))
        if not isinstance(parameters, Tensor) or parameters.ndim < 2 or len(parameters) != 2 or parameters.shape[1] % 2:
            raise UserError(f"the encoder must give (μ, ln σ) or one tensor [B, 2·Z, ...], not {described(parameters)}")
        mu, _ = self.clamped(parameters)
        self.latent_shapes = [tuple(mu.shape[1:])]
        output, expected = self.decoder(mu), (self.outputs, *self.input_shape[1:])
        if not isinstance(output, Tensor) or output.shape != (2, *expected):
            needs = f"[B, {', '.join(map(str, expected))}] for model.decoder_dist={self.config.decoder_dist}"
            raise UserError(f"the decoder must give {needs}, not {described(output)}")

    def bottom_up(self, x: Tensor) -> list[Tensor]:
        output = self.encoder(x)
        return [torch.cat(list(output), 1) if is_pair(output) else output]

    def coarsest(self, features: list[Tensor]) -> Tensor:
        return features[0]

    def infer(self, features: list[Tensor], noise: Noise = None) -> Posterior:
        z, log_q = draw(*self.clamped(features[0]), None if noise is None else noise[0])
        return Posterior([z], [log_q])

    def decode(self, latents: Sequence[Tensor]) -> Distribution:
        (z,) = latents
        return self.distribution(self.decoder(z))


def described(value: object) -> str:
    """Describe a network's output for a message: a tensor by its shape, and anything else by its type."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"[{', '.join(['B', *map(str, value.shape[1:])])}]"


def is_pair(value: Any, of: type = object) -> bool:
    """Say whether `value` is a tuple or a list of two instances of the type `of`."""
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(item, of) for item in value)
