"""p(x | z) for images [B, C, H, W] in [−1, 1], from a decoder's output [B, K, H, W]."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from lsgm_utils.probability.tensors import full_precision, normal_log_p, soft_clamp

COMPONENTS = 10
MIN_LOG_SCALE = -7.0
SMALLEST_MASS = 1e-5


class Distribution(ABC):
    @abstractmethod
    def log_p(self, x: Tensor) -> Tensor:
        """Per element, or per pixel [B, H, W] where a pixel's colours depend on each other."""

    @abstractmethod
    def mean(self) -> Tensor:
        """[B, C, H, W] on the scale of x."""


class Bernoulli(Distribution):
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def log_p(self, x: Tensor) -> Tensor:
        return -F.binary_cross_entropy_with_logits(self.logits, (x + 1) / 2, reduction="none")

    def mean(self) -> Tensor:
        return torch.tanh(self.logits / 2)


class Normal(Distribution):
    def __init__(self, parameters: Tensor) -> None:
        self.mu, self.log_sigma = soft_clamp(parameters, 5).chunk(2, 1)

    def log_p(self, x: Tensor) -> Tensor:
        return normal_log_p((x - self.mu) * torch.exp(-self.log_sigma)) - self.log_sigma

    def mean(self) -> Tensor:
        return self.mu


class DiscretisedLogistic(Distribution):
    def __init__(self, parameters: Tensor, num_bits: int) -> None:
        self.mu, self.log_scale = parameters.chunk(2, 1)
        self.num_bits = num_bits

    def log_p(self, x: Tensor) -> Tensor:
        return _log_bin_mass(x, self.mu, self.log_scale, self.num_bits)

    def mean(self) -> Tensor:
        return self.mu


class DiscretisedLogisticMixture(Distribution):
    """Green depends on red, and blue on both (Salimans et al., 2017)."""

    def __init__(self, parameters: Tensor, num_bits: int) -> None:
        self.logits, self.num_bits = parameters[:, :COMPONENTS], num_bits
        # Each is [B, colour, component, H, W].
        self.mu, self.log_scale, coefficients = parameters[:, COMPONENTS:].unflatten(1, (3, 3, COMPONENTS)).unbind(2)
        self.k = coefficients.tanh()

    def log_p(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(2)
        (red, green, _), (k0, k1, k2) = x.unbind(1), self.k.unbind(1)
        mu = self.mu + torch.stack([torch.zeros_like(k0), k0 * red, k1 * red + k2 * green], 1)
        colours = _log_bin_mass(x, mu, self.log_scale, self.num_bits).sum(1)
        return (colours + self.logits.log_softmax(1)).logsumexp(1)

    def mean(self) -> Tensor:
        """Of one component with the mixture's average parameters, clamped colour by colour."""
        weights = self.logits.softmax(1).unsqueeze(1)
        (red, green, blue), (k0, k1, k2) = ((part * weights).sum(2).unbind(1) for part in (self.mu, self.k))
        red = red.clamp(-1, 1)
        green = (green + k0 * red).clamp(-1, 1)
        return torch.stack([red, green, (blue + k1 * red + k2 * green).clamp(-1, 1)], 1)


def _log_bin_mass(x: Tensor, mu: Tensor, log_scale: Tensor, num_bits: int) -> Tensor:
    half_width, log_scale = 1 / ((1 << num_bits) - 1), log_scale.clamp_min(MIN_LOG_SCALE)
    inverse_scale = torch.exp(-log_scale)
    centre, reach = (x - mu) * inverse_scale, half_width * inverse_scale
    below_top, above_bottom = F.logsigmoid(centre + reach), F.logsigmoid(reach - centre)
    # σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)) loses no digits in either tail.
    mass = below_top + above_bottom + torch.log(-torch.expm1(-2 * reach).clamp_max(-1e-30))
    density = centre - 2 * F.softplus(centre) - log_scale
    inner = torch.where(mass > math.log(SMALLEST_MASS), mass, density + math.log(2 * half_width))
    return torch.where(x < half_width - 1, below_top, torch.where(x > 1 - half_width, above_bottom, inner))


def output_channels(decoder_dist: str, channels: int) -> int:
    """K, for images with so many channels."""
    return {"bin": channels, "dml": COMPONENTS * 10}.get(decoder_dist, 2 * channels)


def make_distribution(decoder_dist: str, parameters: Tensor, num_bits: int) -> Distribution:
    parameters = full_precision(parameters)
    if decoder_dist in ("bin", "normal"):
        return Bernoulli(parameters) if decoder_dist == "bin" else Normal(parameters)
    return (DiscretisedLogistic if decoder_dist == "dl" else DiscretisedLogisticMixture)(parameters, num_bits)
