"""The one source of an agent's randomness, and categorical draws from it."""

from typing import Protocol

import torch
from torch import Tensor


class Noise(Protocol):
    def gumbel(self, shape: tuple[int, ...]) -> Tensor: ...

    def normal(self, shape: tuple[int, ...]) -> Tensor: ...

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor: ...


class TorchNoise:
    """Noise from a generator of its own or, without a seed, from torch's global one."""

    def __init__(self, seed: int | None = None, device: torch.device | str = "cpu") -> None:
        self.device = device
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def gumbel(self, shape: tuple[int, ...]) -> Tensor:
        uniform = torch.rand(shape, generator=self.generator, device=self.device)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def integers(self, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)


def log_unimix(logits: Tensor, unimix: float, dim: int = -1) -> Tensor:
    """Log-probabilities of a mixture with the uniform distribution, which has the share `unimix`."""
    if unimix == 0:
        return logits.log_softmax(dim)
    return logits.softmax(dim).mul(1 - unimix).add_(unimix / logits.shape[dim]).log_()


def one_hot_max(scores: Tensor) -> Tensor:
    """[K, ...] → [..., K], with 1 at the first largest score."""
    best = scores.max(0).indices.unsqueeze(-1)
    return scores.new_zeros(*scores.shape[1:], scores.shape[0]).scatter_(-1, best, 1.0)


def draw(logits: Tensor, gumbel: Tensor, unimix: float) -> Tensor:
    """A one-hot draw [N, S·K] with the gradient of its softmax relaxation.

    Args:
        logits: [N, S·K].
        gumbel: [K, N·S]. On a CPU, kernels are many times faster with few classes on the first axis than on the last.
    """
    scores = log_unimix(logits.reshape(-1, gumbel.shape[0]).T, unimix, 0) + gumbel
    z = one_hot_max(scores.detach())
    if scores.requires_grad:
        soft = scores.softmax(0)
        z = z + (soft - soft.detach()).T
    return z.reshape(logits.shape)
