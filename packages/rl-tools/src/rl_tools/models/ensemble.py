"""Several small networks that are evaluated together, and the exploration bonus from their disagreement."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.config import EnsembleConfig


class _Linears(nn.Module):
    """One linear layer for each member."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Ensemble(nn.Module):
    """M independent MLPs with SiLU. They agree where they have seen data, and differ elsewhere."""

    def __init__(self, config: EnsembleConfig, inputs: int, units: int, outputs: int) -> None:
        super().__init__()
        self.members = config.members
        sizes = list(pairwise([inputs, *[units] * config.layers, outputs]))
        self.layers = nn.ModuleList(_Linears(self.members, *size) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        """Map each member's inputs [M, N, inputs], or inputs [N, inputs] that all share, to [M, N, outputs]."""
        x = x.expand(self.members, -1, -1)
        for number, layer in enumerate(self.layers):
            x = layer(F.silu(x) if number else x)
        return x.float()


def exploration_bonus(predictions: Tensor) -> Tensor:
    """Return how much more than usual the members' predictions [M, N, width] differ, [N] (Sekar et al., 2020).

    The disagreement is measured against its mean over the batch, so the bonus has no units. Its mean is 0, so it gives
    the agent no reason to prolong or to end an episode.
    """
    disagreement = (predictions - predictions.mean(0)).square().mean((0, 2)).sqrt()
    return disagreement / disagreement.mean().clamp(min=1e-12) - 1
