"""The heads that predict a number or an action from the features f."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_tools.models.config import ActorConfig, ModelConfig, TwoHotConfig
from rl_tools.models.layers import Head, symexp
from rl_tools.models.noise import Noise, log_unimix, one_hot_max


class _SparseCrossEntropy(torch.autograd.Function):
    """−Σ weights·log p[index], with no other pass of exp over all bins than the one that gave p."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, p: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(p, index, weights)
        log_sum = logits.amax(-1, keepdim=True) - p.amax(-1, keepdim=True).log()
        return ((log_sum - logits.gather(-1, index)) * weights).sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        p, index, weights = ctx.saved_tensors
        weights = weights * grad.unsqueeze(-1)
        result = p * weights.sum(-1, keepdim=True)
        for i in range(index.shape[-1]):  # One at a time, since a GPU adds equal indices in any order.
            result.scatter_add_(-1, index[..., i : i + 1], -weights[..., i : i + 1])
        return result, None, None, None


class TwoHotHead(Head):
    """Logits over bins that are evenly spaced in symlog space."""

    bins: Tensor

    def __init__(self, model: ModelConfig, config: TwoHotConfig) -> None:
        super().__init__(model.features, model.units_of(config), config.layers, config.bins, config.outscale)
        half = symexp(torch.linspace(-config.limit, 0, (config.bins + 1) // 2))
        self.register_buffer("bins", torch.cat([half, -half[: config.bins // 2].flip(0)]), persistent=False)

    def mean(self, p: Tensor) -> Tensor:
        """The prediction, from probabilities."""
        # Mirrored bins cancel first, so that uniform logits give exactly 0 although bins reach 4.85e8.
        half = len(self.bins) // 2
        lead = p[..., :half].flip(-1).sub_(p[..., -half:])
        if p.is_cpu and not torch.is_autocast_enabled("cpu"):  # Elsewhere a product may round its inputs.
            return lead @ -self.bins[-half:]
        return lead.mul_(-self.bins[-half:]).sum(-1)

    def predict(self, f: Tensor) -> Tensor:
        return self.mean(self(f).softmax(-1))

    def loss(self, logits: Tensor, *targets: Tensor, p: Tensor | None = None) -> Tensor:
        """The cross-entropies against each target's two neighbouring bins, summed. `p` is the softmax, if known."""
        x = torch.stack(targets, -1).detach().clamp(self.bins[0], self.bins[-1])
        above = torch.searchsorted(self.bins, x, right=True).clamp_(1, len(self.bins) - 1)
        low, high = self.bins[above - 1], self.bins[above]
        share = (x - low) / (high - low)
        p = logits.detach().softmax(-1) if p is None else p
        index, weights = torch.cat([above - 1, above], -1), torch.cat([1 - share, share], -1)
        return _SparseCrossEntropy.apply(logits, p, index, weights)  # type: ignore[no-any-return]


class Actor(Head):
    """A normal distribution for the continuous entries of an action, then a categorical one for each choice.

    An action is [continuous entries, one-hot choices].
    """

    def __init__(self, model: ModelConfig, continuous: int, classes: Sequence[int]) -> None:
        self.config: ActorConfig = model.actor
        self.continuous, self.classes = continuous, list(classes)
        outputs = 2 * continuous + sum(classes)
        super().__init__(model.features, model.units_of(self.config), self.config.layers, outputs, self.config.outscale)

    def _normal(self, output: Tensor) -> tuple[Tensor, Tensor]:
        m, s = output[..., : 2 * self.continuous].chunk(2, -1)
        return m.tanh(), self.config.min_std + (self.config.max_std - self.config.min_std) * (s + 2).sigmoid()

    def _choices(self, output: Tensor) -> list[Tensor]:
        """Log-probabilities [classes, ...] of each choice."""
        groups = output[..., 2 * self.continuous :].movedim(-1, 0).split(self.classes) if self.classes else []
        return [log_unimix(logits, self.config.unimix, 0) for logits in groups]

    def draw(self, noise: Noise, rows: tuple[int, ...]) -> list[Tensor]:
        """All the noise that actions [*rows, A] take."""
        normal = [noise.normal((*rows, self.continuous))] if self.continuous else []
        return normal + [noise.gumbel((count, *rows)) for count in self.classes]

    def pick(self, output: Tensor, drawn: Sequence[Tensor]) -> Tensor:
        """The action that `drawn` picks from the distribution that `output` describes; without any, its mode."""
        parts: list[Tensor] = []
        if self.continuous:
            mean, std = self._normal(output)
            parts.append(mean + std * drawn[0] if drawn else mean)
        for log_p in self._choices(output):
            parts.append(one_hot_max(log_p + drawn[len(parts)] if drawn else log_p))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def choose(self, output: Tensor, noise: Noise | None) -> Tensor:
        """A draw from the distribution that `output` describes; without noise, its mode."""
        return self.pick(output, [] if noise is None else self.draw(noise, tuple(output.shape[:-1])))

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_prob = entropy = output.new_zeros(())
        if self.continuous:
            mean, std = self._normal(output)
            log_scale = std.log() + 0.5 * math.log(2 * math.pi)
            log_prob = -(0.5 * ((action[..., : self.continuous] - mean) / std).square() + log_scale).sum(-1)
            entropy = (log_scale + 0.5).sum(-1)
        if self.classes:
            log_p = torch.cat(self._choices(output))
            log_prob = log_prob + (log_p * action[..., self.continuous :].movedim(-1, 0)).sum(0)
            entropy = entropy - (log_p * log_p.exp()).sum(0)
        return log_prob, entropy
