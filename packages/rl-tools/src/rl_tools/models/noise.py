"""The source of all of an agent's randomness, and categorical sampling."""

from typing import Protocol

import torch
from torch import Tensor


class Noise(Protocol):
    """The interface through which an agent gets all its random numbers. Implement it to fix or to record them."""

    def gumbel(self, shape: tuple[int, ...]) -> Tensor:
        """Sample from the standard Gumbel distribution.

        Args:
            shape: The shape of the result.

        Returns:
            A float tensor on the agent's device.
        """

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        """Sample from the standard normal distribution.

        Args:
            shape: The shape of the result.

        Returns:
            A float tensor on the agent's device.
        """

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor:
        """Sample integers uniformly from 0 to `high` − 1.

        Args:
            high: One more than the largest value.
            shape: The shape of the result.

        Returns:
            An int64 tensor on the agent's device.
        """


class TorchNoise:
    """`Noise` from a torch generator.

    Args:
        seed: The seed of a private generator. With None, torch's global generator is used.
        device: The device of the samples.

    Example:
        >>> torch.equal(TorchNoise(0).normal((3,)), TorchNoise(0).normal((3,)))
        True
    """

    def __init__(self, seed: int | None = None, device: torch.device | str = "cpu") -> None:
        self.device = device
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def gumbel(self, shape: tuple[int, ...]) -> Tensor:
        """Sample from the standard Gumbel distribution.

        Args:
            shape: The shape of the result.

        Returns:
            A float tensor on the agent's device.
        """
        uniform = torch.rand(shape, generator=self.generator, device=self.device)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        """Sample from the standard normal distribution.

        Args:
            shape: The shape of the result.

        Returns:
            A float tensor on the agent's device.
        """
        return torch.randn(shape, generator=self.generator, device=self.device)

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor:
        """Sample integers uniformly from 0 to `high` − 1.

        Args:
            high: One more than the largest value.
            shape: The shape of the result.

        Returns:
            An int64 tensor on the agent's device.
        """
        return torch.randint(high, shape, generator=self.generator, device=self.device)


class NoNoise:
    """`Noise` that is always zero, so that every distribution gives its mode."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = device

    def gumbel(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self.device)


class SharedNoise:
    """`Noise` for rows that are ordered as [samples, copies], in which all copies of a sample get the same numbers.

    The rows are the first axis of a normal draw, and the start of the last axis of a Gumbel draw.
    """

    def __init__(self, source: Noise, samples: int, copies: int) -> None:
        self.source, self.samples, self.copies = source, samples, copies

    def gumbel(self, shape: tuple[int, ...]) -> Tensor:
        drawn = self.source.gumbel((shape[0], self.samples, 1, shape[1] // (self.samples * self.copies)))
        return drawn.expand(-1, -1, self.copies, -1).reshape(shape)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return self.source.normal((self.samples, *shape[1:])).repeat_interleave(self.copies, 0)

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor:
        return self.source.integers(high, shape)


def log_unimix(logits: Tensor, unimix: float, dim: int = -1) -> Tensor:
    """Return the log-probabilities of softmax(logits), mixed with a share `unimix` of the uniform distribution."""
    if unimix == 0:
        return logits.log_softmax(dim)
    return logits.softmax(dim).mul(1 - unimix).add_(unimix / logits.shape[dim]).log_()


def one_hot_max(scores: Tensor) -> Tensor:
    """Turn scores [K, ...] into one-hot vectors [..., K] that mark the first largest score."""
    best = scores.max(0).indices.unsqueeze(-1)
    return scores.new_zeros(*scores.shape[1:], scores.shape[0]).scatter_(-1, best, 1.0)


def sample_one_hot(logits: Tensor, gumbel: Tensor, unimix: float) -> Tensor:
    """Return one-hot samples [N, S·K] that have the gradient of their softmax relaxation.

    Args:
        logits: The logits of S categorical variables with K classes each, [N, S·K].
        gumbel: Gumbel noise, [K, N·S]. Classes come first because a CPU reduces a short last axis many times slower.
        unimix: The share of the uniform distribution.
    """
    scores = log_unimix(logits.reshape(-1, gumbel.shape[0]).T, unimix, 0) + gumbel
    z = one_hot_max(scores.detach())
    if scores.requires_grad:
        soft = scores.softmax(0)
        z = z + (soft - soft.detach()).T
    return z.reshape(logits.shape)
