"""Running statistics of the replayed data, which free the control agent from the units of a task.

Sizes: B windows, T rows, O the width of the observation vector.
"""

import torch
from torch import Tensor, nn

from rl_tools.models.base import Average

MIN_RATE = 1e-3  # The statistics average over all batches so far, and later over about the last thousand.
LIMIT = 8.0  # Standardised values are clipped to this many standard deviations.


class Scales(nn.Module):
    """The mean and spread of each observation entry, the typical size of its change, and the range of the rewards.

    Args:
        is_measurement: Which entries to standardise, [O]. The others, such as one-hot entries, keep their values.
    """

    is_measurement: Tensor
    batches: Tensor
    mean: Tensor
    variance: Tensor
    squared_change: Tensor
    reward_range: Tensor
    # These follow from the others. They are stored because every step of a rollout reads them.
    std: Tensor
    change: Tensor  # The root mean square of each entry's change in one step.
    reward: Tensor  # The size of the largest reward so far, or 1 while all were 0.

    def __init__(self, is_measurement: Tensor) -> None:
        super().__init__()
        width = len(is_measurement)
        self.register_buffer("is_measurement", is_measurement, persistent=False)
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        for name in ("variance", "squared_change", "std", "change"):
            self.register_buffer(name, torch.ones(width))
        self.register_buffer("reward_range", torch.zeros(2))
        self.register_buffer("reward", torch.ones(()))

    def standardise(self, x: Tensor) -> Tensor:
        """Return observation vectors [..., O] as the networks take them."""
        return ((x - self.mean) / self.std).clamp(-LIMIT, LIMIT)

    def update(self, x: Tensor, reward: Tensor, is_step: Tensor, average: Average) -> None:
        """Take in a batch: observations [B, T, O], rewards [B, T], and 1 where row t + 1 follows row t, [B, T − 1]."""
        rate = self.batches.add_(1).reciprocal().clamp(min=MIN_RATE)
        self.mean.lerp_(average(x.mean((0, 1))) * self.is_measurement, rate)
        variance = average((x - self.mean).square().mean((0, 1)))
        self.variance.lerp_(torch.where(self.is_measurement, variance, 1), rate)
        squares = (x.diff(dim=1).square() * is_step[..., None]).sum((0, 1)) / is_step.sum().clamp(min=1)
        self.squared_change.lerp_(torch.where(self.is_measurement, average(squares), 1), rate)
        low, high = self.reward_range
        self.reward_range.copy_(average(torch.stack([low.minimum(reward.amin()), high.maximum(reward.amax())])))
        # The floors keep the rounding noise of a constant entry small.
        self.std.copy_(self.variance.sqrt() + 1e-5 * self.mean.abs() + 1e-12)
        self.change.copy_(self.squared_change.sqrt() + 1e-3 * self.std)
        largest = self.reward_range.abs().amax()
        self.reward.copy_(torch.where(largest > 0, largest, 1))
