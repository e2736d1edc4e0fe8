"""The distributions p(x | z) of images [B, C, H, W] in [−1, 1]. Their parameters are a decoder's [B, K, H, W]."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from lsgm_utils.probability.tensors import full_precision, normal_log_p, soft_clamp

COMPONENTS = 10  # The number of components in the mixture of logistics.
MIN_LOG_SCALE = -7.0
SMALLEST_MASS = 1e-5  # A smaller probability of a bin is approximated from the density at its centre.


class Distribution(ABC):
    """A decoder's distribution over images."""

    @abstractmethod
    def log_p(self, x: Tensor) -> Tensor:
        """Return the log-probability of each element, or of each pixel [B, H, W] if its colours are dependent."""

    @abstractmethod
    def mean(self) -> Tensor:
        """Return the mean image, [B, C, H, W], on the scale of x."""


class Bernoulli(Distribution):
    """Independent binary pixels, with the values −1 and 1."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def log_p(self, x: Tensor) -> Tensor:
        return -F.binary_cross_entropy_with_logits(self.logits, (x + 1) / 2, reduction="none")

    def mean(self) -> Tensor:
        return torch.tanh(self.logits / 2)


class Normal(Distribution):
    """Independent Gaussian values."""

    def __init__(self, parameters: Tensor) -> None:
        self.mu, self.log_sigma = soft_clamp(parameters, 5).chunk(2, 1)

    def log_p(self, x: Tensor) -> Tensor:
        return normal_log_p((x - self.mu) * torch.exp(-self.log_sigma)) - self.log_sigma

    def mean(self) -> Tensor:
        return self.mu


class DiscretisedLogistic(Distribution):
    """Independent logistic values, rounded to `num_bits` bits."""

    def __init__(self, parameters: Tensor, num_bits: int) -> None:
        self.mu, self.log_scale = parameters.chunk(2, 1)
        self.num_bits = num_bits

    def log_p(self, x: Tensor) -> Tensor:
        return _log_bin_mass(x, self.mu, self.log_scale, self.num_bits)

    def mean(self) -> Tensor:
        return self.mu


class DiscretisedLogisticMixture(Distribution):
    """A mixture of logistics in which green depends on red, and blue on both (Salimans et al., 2017)."""

    def __init__(self, parameters: Tensor, num_bits: int) -> None:
        self.logits, self.num_bits = parameters[:, :COMPONENTS], num_bits
        # Each is [B, colour, component, H, W].
        self.mu, self.log_scale, coefficients = parameters[:, COMPONENTS:].unflatten(1, (3, 3, COMPONENTS)).unbind(2)
        self.coupling = coefficients.tanh()

    def log_p(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(2)
        red, green, _ = x.unbind(1)
        k0, k1, k2 = self.coupling.unbind(1)
        mu = self.mu + torch.stack([torch.zeros_like(k0), k0 * red, k1 * red + k2 * green], 1)
        colours = _log_bin_mass(x, mu, self.log_scale, self.num_bits).sum(1)
        return (colours + self.logits.log_softmax(1)).logsumexp(1)

    def mean(self) -> Tensor:
        """Return the mean of one component that has the mixture's average parameters, clamped colour by colour."""
        weights = self.logits.softmax(1).unsqueeze(1)
        red, green, blue = (self.mu * weights).sum(2).unbind(1)
        k0, k1, k2 = (self.coupling * weights).sum(2).unbind(1)
        red = red.clamp(-1, 1)
        green = (green + k0 * red).clamp(-1, 1)
        return torch.stack([red, green, (blue + k1 * red + k2 * green).clamp(-1, 1)], 1)


def _log_bin_mass(x: Tensor, mu: Tensor, log_scale: Tensor, num_bits: int) -> Tensor:
    """Return the log-probability that a logistic value falls in the bin around x."""
    half_width = 1 / (2**num_bits - 1)
    log_scale = log_scale.clamp_min(MIN_LOG_SCALE)
    inverse_scale = torch.exp(-log_scale)
    centre, reach = (x - mu) * inverse_scale, half_width * inverse_scale
    below_top, above_bottom = F.logsigmoid(centre + reach), F.logsigmoid(reach - centre)
    # The form σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)) loses no digits in either tail.
    mass = below_top + above_bottom + torch.log(-torch.expm1(-2 * reach).clamp_max(-1e-30))
    density = centre - 2 * F.softplus(centre) - log_scale
    inner = torch.where(mass > math.log(SMALLEST_MASS), mass, density + math.log(2 * half_width))
    # The lowest and the highest bin extend to infinity.
    return torch.where(x < half_width - 1, below_top, torch.where(x > 1 - half_width, above_bottom, inner))


def output_channels(decoder_dist: str, channels: int) -> int:
    """Return K, the number of channels that a decoder must output for images with `channels` channels."""
    return {"bin": channels, "dml": COMPONENTS * 10}.get(decoder_dist, 2 * channels)


def make_distribution(decoder_dist: str, parameters: Tensor, num_bits: int) -> Distribution:
    """Return the distribution that `model.decoder_dist` names, with a decoder's output as its parameters."""
    parameters = full_precision(parameters)
    if decoder_dist in ("bin", "normal"):
        return Bernoulli(parameters) if decoder_dist == "bin" else Normal(parameters)
    return (DiscretisedLogistic if decoder_dist == "dl" else DiscretisedLogisticMixture)(parameters, num_bits)
