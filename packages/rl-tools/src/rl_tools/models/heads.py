"""The heads that predict a number or an action from the features of a latent state."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_tools.models.config import ActorConfig, ModelConfig, TwoHotConfig
from rl_tools.models.layers import Head, symexp
from rl_tools.models.masking import choice_log_probs
from rl_tools.models.noise import Noise, one_hot_max
from trainkeel.torch.kernels import use_fast_path


class _SparseCrossEntropy(torch.autograd.Function):
    """The fast path of `TwoHotHead.loss`. It reuses the softmax `p`, and saves two passes of exp over all bins.

    This makes a small agent's update only 5% shorter. It stays because the speed target, an update twice as fast as
    sheeprl's, is met by less than that.
    """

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
        for i in range(index.shape[-1]):  # One at a time: a GPU would add repeated indices in an arbitrary order.
            result.scatter_add_(-1, index[..., i : i + 1], -weights[..., i : i + 1])
        return result, None, None, None


class TwoHotHead(Head):
    """Predicts a number as logits over bins that are evenly spaced in symlog space."""

    bins: Tensor

    def __init__(self, model: ModelConfig, config: TwoHotConfig) -> None:
        super().__init__(model.features, model.units_of(config), config.layers, config.bins, config.outscale)
        half = symexp(torch.linspace(-config.limit, 0, (config.bins + 1) // 2))
        self.register_buffer("bins", torch.cat([half, -half[: config.bins // 2].flip(0)]), persistent=False)

    def mean(self, p: Tensor) -> Tensor:
        """Return the expected value [...] under the probabilities p [..., bins]."""
        # Mirrored bins are subtracted first, so that uniform logits give exactly 0 although the bins reach 4.85e8.
        half = len(self.bins) // 2
        return p[..., :half].flip(-1).sub_(p[..., -half:]).mul_(-self.bins[-half:]).sum(-1)

    def predict(self, features: Tensor) -> Tensor:
        return self.mean(self(features).softmax(-1))

    def loss(self, logits: Tensor, *targets: Tensor, p: Tensor | None = None) -> Tensor:
        """Return the cross-entropy [...] against the two-hot encoding of each target, summed over the targets.

        Args:
            logits: The head's output, [..., bins].
            *targets: The numbers to predict, each [...].
            p: The softmax of the logits, if the caller already has it.
        """
        x = torch.stack(targets, -1).detach().clamp(self.bins[0], self.bins[-1])
        above = torch.searchsorted(self.bins, x, right=True).clamp_(1, len(self.bins) - 1)
        low, high = self.bins[above - 1], self.bins[above]
        share = (x - low) / (high - low)
        index = torch.cat([above - 1, above], -1)
        weights = torch.cat([1 - share, share], -1)
        if not use_fast_path():
            return -(logits.log_softmax(-1).gather(-1, index) * weights).sum(-1)
        p = logits.detach().softmax(-1) if p is None else p
        return _SparseCrossEntropy.apply(logits, p, index, weights)  # type: ignore[no-any-return]


class Actor(Head):
    """The policy: a normal distribution for the continuous entries, and a categorical one for each discrete choice.

    An action is a vector of the continuous entries, followed by the one-hot choices.
    """

    def __init__(self, model: ModelConfig, continuous: int, classes: Sequence[int]) -> None:
        self.config: ActorConfig = model.actor
        self.continuous, self.classes = continuous, list(classes)
        outputs = 2 * continuous + sum(classes)
        super().__init__(model.features, model.units_of(self.config), self.config.layers, outputs, self.config.outscale)

    def _normal(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the continuous entries."""
        raw_mean, raw_std = output[..., : 2 * self.continuous].chunk(2, -1)
        std = self.config.min_std + (self.config.max_std - self.config.min_std) * (raw_std + 2).sigmoid()
        return raw_mean.tanh(), std

    def _choices(self, output: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Return the log-probabilities [classes, ...] of each discrete choice."""
        return choice_log_probs(output[..., 2 * self.continuous :], self.classes, self.config.unimix, mask)

    def draw_noise(self, noise: Noise, count: int) -> list[Tensor]:
        """Draw the noise that `action_from` needs to sample `count` actions."""
        normal = [noise.normal((count, self.continuous))] if self.continuous else []
        return normal + [noise.gumbel((classes, count)) for classes in self.classes]

    def action_from(self, output: Tensor, noise: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        """Sample actions [N, A] from the head's `output` with the given noise. An empty `noise` gives the mode."""
        parts: list[Tensor] = []
        if self.continuous:
            mean, std = self._normal(output)
            parts.append(mean + std * noise[0] if noise else mean)
        for log_p in self._choices(output, mask):
            parts.append(one_hot_max(log_p + noise[len(parts)] if noise else log_p))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def log_prob_and_entropy(self, output: Tensor, action: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the log-probability of the actions [..., A] and the policy's entropy, each [...]."""
        log_prob = entropy = output.new_zeros(())
        if self.continuous:
            mean, std = self._normal(output)
            log_scale = std.log() + 0.5 * math.log(2 * math.pi)
            log_prob = -(0.5 * ((action[..., : self.continuous] - mean) / std).square() + log_scale).sum(-1)
            entropy = (log_scale + 0.5).sum(-1)
        if self.classes:
            log_p = torch.cat(self._choices(output, mask))
            log_prob = log_prob + (log_p * action[..., self.continuous :].movedim(-1, 0)).sum(0)
            entropy = entropy - (log_p * log_p.exp()).sum(0)
        return log_prob, entropy
