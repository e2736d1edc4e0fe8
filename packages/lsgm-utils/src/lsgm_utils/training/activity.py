"""`objective.drop_inactive_var`: leaving the latent channels that carry nothing to N(0, 1)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lsgm_utils.models.prior import ScorePrior
from trainkeel.torch import Runtime

ACTIVE_NATS = 0.1
RATE = 0.01


class Activity:
    """A running mean of each channel's KL to N(0, 1), which sets the prior's mask."""

    def __init__(self, prior: ScorePrior, runtime: Runtime) -> None:
        self.prior, self.runtime = prior, runtime
        self.kl = torch.ones(prior.shape[0], device=runtime.device)
        self._seen: list[Tensor] = []

    def observe(self, kl: Tensor) -> None:
        self._seen.append(kl)

    def update(self, step: int, skip: Tensor) -> Tensor:
        """Take in the step's chunks, of all ranks. Returns the number of active channels."""
        kl, self._seen = self.runtime.sum(torch.stack(self._seen).mean(0)) / self.runtime.size, []
        self.kl = torch.where(skip, self.kl, self.kl.lerp(kl, max(RATE, 1 / step)))
        self.prior.active.copy_((self.kl > ACTIVE_NATS).view_as(self.prior.active))
        return self.prior.active.sum()

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"kl": self.kl}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.kl.copy_(state["kl"])
