"""The control agent's actor and critic. They take standardised observation vectors [N, O].

An action [N, A] is its continuous entries in ±1, followed by its one-hot choices.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_tools.models.config import HeadConfig, ModelConfig
from rl_tools.models.masking import choice_log_probs
from rl_tools.models.noise import Noise, one_hot_max
from rl_tools.spaces.actions import Actions

LOG_STD_RANGE = (-5.0, 0.6)
VALUE_SCALE = 10.0  # Values reach `loss.horizon` times the largest reward, far more than a new layer puts out.


def _mlp(model: ModelConfig, config: HeadConfig, inputs: int, outputs: int) -> nn.Sequential:
    """Return an MLP with LayerNorm, which bounds the values of actions that the data lack (Ball et al., 2023)."""
    widths = [inputs, *[model.units_of(config)] * config.layers]
    hidden = [(nn.Linear(i, o), nn.LayerNorm(o), nn.ReLU(inplace=True)) for i, o in pairwise(widths)]
    last = nn.Linear(widths[-1], outputs)
    last.weight.detach().mul_(config.outscale)
    last.bias.detach().zero_()
    return nn.Sequential(*(module for layer in hidden for module in layer), last)


class Policy(NamedTuple):
    """The actor's distribution in N states: tanh of a normal distribution, and one categorical for each choice."""

    mean: Tensor  # [N, continuous], before the tanh.
    log_std: Tensor
    choices: Sequence[Tensor]  # The log-probabilities of each choice, [classes, N].

    def sample(self, noise: Noise | None) -> Tensor:
        """Sample actions [N, A]. Without noise, return the mode of each part."""
        if noise is None:
            return torch.cat([self.mean.tanh(), *map(one_hot_max, self.choices)], -1)
        chosen = [one_hot_max(log_p + noise.gumbel(tuple(log_p.shape))) for log_p in self.choices]
        return torch.cat([self._draw(noise).tanh(), *chosen], -1)

    def relaxed(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """Return differentiable actions [N, A] with probabilities in place of choices, and the entropy [N].

        The critic is linear in the choices, so its value of these actions is its exact mean over the choices. The
        entropy of the continuous entries is estimated from the one sample.
        """
        drawn = self._draw(noise)
        squashed = drawn.tanh()
        entropy = (self.log_std + 0.5 * math.log(2 * math.pi * math.e) + (1 - squashed.square() + 1e-5).log()).sum(-1)
        parts = [squashed]
        for log_p in self.choices:
            parts.append(log_p.exp().T)
            entropy = entropy - (parts[-1] * log_p.T).sum(-1)
        return torch.cat(parts, -1), entropy

    def cloning_loss(self, action: Tensor) -> Tensor:
        """Return the squared error of the continuous mode plus the cross-entropy of the choices, [N]."""
        continuous = self.mean.shape[-1]
        loss = (self.mean.tanh() - action[:, :continuous]).square().sum(-1)
        if self.choices:
            # The floor ignores a logged action that its own mask forbids.
            loss = loss - (torch.cat(list(self.choices)).T.clamp(min=-70) * action[:, continuous:]).sum(-1)
        return loss

    def _draw(self, noise: Noise) -> Tensor:
        return self.mean + self.log_std.exp() * noise.normal(tuple(self.mean.shape))


class Actor(nn.Module):
    """Maps states to a `Policy`."""

    def __init__(self, model: ModelConfig, width: int, actions: Actions) -> None:
        super().__init__()
        self.sizes = [actions.continuous, actions.continuous, sum(actions.classes)]
        self.classes, self.unimix = actions.classes, model.actor.unimix
        self.mlp = _mlp(model, model.actor, width, sum(self.sizes))

    def forward(self, x: Tensor, mask: Tensor | None) -> Policy:
        mean, raw_std, logits = self.mlp(x).float().split(self.sizes, -1)
        low, high = LOG_STD_RANGE
        log_std = low + (high - low) * (2 * raw_std + 2).sigmoid()  # A new actor tries the whole range of actions.
        return Policy(mean, log_std, choice_log_probs(logits, self.classes, self.unimix, mask))


class Critic(nn.Module):
    """The value Q of an action in a state, in units of the largest reward.

    The continuous entries are inputs. Each class of each choice has an output, which adds to the value when the class
    is chosen (Seyde et al., 2023), so one pass rates all of them.
    """

    def __init__(self, model: ModelConfig, width: int, actions: Actions) -> None:
        super().__init__()
        self.continuous = actions.continuous
        self.mlp = _mlp(model, model.critic, width + actions.continuous, 1 + sum(actions.classes))

    def forward(self, x: Tensor, action: Tensor) -> Tensor:
        output = self.mlp(torch.cat([x, action[:, : self.continuous]], -1)).float()
        return VALUE_SCALE * output[:, 0] + (output[:, 1:] * action[:, self.continuous :]).sum(-1)  # type: ignore[no-any-return]
