"""The control agent's world model: an ensemble that predicts the next observation (Chua et al., 2018).

Sizes: M members, N states, O the width of the observation vector, A the width of an action, C discrete values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.control.scales import Scales
from rl_tools.models.ensemble import Ensemble
from rl_tools.models.masking import mask_loss
from rl_tools.models.noise import Noise

LOG_STD_RANGE = (-7.0, 1.0)


class Outputs(NamedTuple):
    """The members' predictions, each [M, N, ...]. Changes and rewards are in the units of `Scales`."""

    mean: Tensor  # [M, N, O + 1]: the change of each entry, and the reward.
    log_std: Tensor  # [M, N, O + 1]: the error that remains in those.
    goes_on: Tensor  # [M, N, 1]: the logit that the next state is not terminal.
    allowed: Tensor  # [M, N, C]: the logits of the next state's action mask. C is 0 without masks.


class Step(NamedTuple):
    """One step of the task, real or imagined, in the task's own units."""

    observation: Tensor  # [..., O]: the next observation.
    reward: Tensor
    goes_on: Tensor  # The probability that the next state is not terminal.
    allowed: Tensor  # [..., C]: the next state's action mask, or its logits if the step is imagined.


class Dynamics(nn.Module):
    """Each member predicts a normal distribution over the change of the observation and over the reward."""

    def __init__(self, config: ModelConfig, width: int, action_width: int, mask_width: int) -> None:
        super().__init__()
        self.sizes = [width + 1, width + 1, 1, mask_width]
        units = config.units_of(config.ensemble)
        self.ensemble = Ensemble(config.ensemble, width + action_width, units, sum(self.sizes))

    def forward(self, scales: Scales, x: Tensor, action: Tensor) -> Outputs:
        """Predict from observations and actions [M, N, ...], or from [N, ...] that all members share."""
        mean, raw_std, goes_on, allowed = self.ensemble(torch.cat([scales.standardise(x), action], -1)).split(
            self.sizes, -1
        )
        low, high = LOG_STD_RANGE
        return Outputs(mean, low + (high - low) * raw_std.sigmoid(), goes_on, allowed)

    def losses(self, scales: Scales, x: Tensor, action: Tensor, real: Step, weight: Tensor) -> dict[str, Tensor]:
        """Return the losses on each member's own real steps, [M, N, ...]. `weight` [M, N] is 0 for padding."""
        outputs = self(scales, x, action)
        target = torch.cat([(real.observation - x) / scales.change, real.reward[..., None] / scales.reward], -1)
        errors = (outputs.mean - target).square()
        # The mean is fitted by least squares and only the spread by likelihood. Otherwise the model would explain
        # the steps that are hard to predict, such as contacts, as noise.
        spread = 0.5 * errors.detach() * (-2 * outputs.log_std).exp() + outputs.log_std
        losses = {
            "dyn": errors[..., :-1].mean(-1),
            "rew": errors[..., -1],
            "con": F.binary_cross_entropy_with_logits(outputs.goes_on[..., 0], real.goes_on, reduction="none"),
            "spread": spread.mean(-1),
        }
        if self.sizes[-1]:
            losses["mask_prediction"] = mask_loss(outputs.allowed, real.allowed)
        return {name: (weight * loss).mean() for name, loss in losses.items()}

    def step(self, scales: Scales, x: Tensor, action: Tensor, noise: Noise | None) -> Step:
        """Imagine one step from each of N states. Without noise, take the member's mean.

        Each member takes one block of the rows, so in a rollout every future stays with its member.
        """
        count, members = len(x), self.ensemble.members

        def by_member(rows: Tensor) -> Tensor:
            return F.pad(rows, (0, 0, 0, -count % members)).view(members, -1, rows.shape[-1])

        outputs = self(scales, by_member(x), by_member(action))
        mean, log_std, goes_on, allowed = (y.flatten(0, 1)[:count] for y in outputs)
        drawn = mean if noise is None else mean + log_std.exp() * noise.normal(tuple(mean.shape))
        low, high = scales.reward_range
        reward = (drawn[:, -1] * scales.reward).clamp(low, high)
        return Step(x + drawn[:, :-1] * scales.change, reward, goes_on[:, 0].sigmoid(), allowed)
