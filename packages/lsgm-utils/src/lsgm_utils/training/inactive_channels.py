"""`objective.drop_inactive_var`: modelling latent channels that carry no information as N(0, 1)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lsgm_utils.models.prior import ScorePrior
from trainkeel.torch import Runtime

ACTIVE_NATS = 0.1  # A channel with a larger KL is active.
MIN_STEP_WEIGHT = 0.01  # The running mean is a plain mean until a step's weight has fallen to this.


class Activity:
    """Tracks a running mean of each channel's KL to N(0, 1), and sets the prior's mask of active channels from it."""

    def __init__(self, prior: ScorePrior, runtime: Runtime) -> None:
        self.prior, self.runtime = prior, runtime
        self.kl = torch.ones(prior.shape[0], device=runtime.device)
        self._seen: list[Tensor] = []

    def observe(self, kl: Tensor) -> None:
        """Record one chunk's KL for each channel, [channels]."""
        self._seen.append(kl)

    def update(self, step: int, skip: Tensor) -> Tensor:
        """Add the step's chunks from all ranks to the running mean, and return the number of active channels."""
        kl = self.runtime.sum(torch.stack(self._seen).mean(0)) / self.runtime.size
        self._seen.clear()
        self.kl = torch.where(skip, self.kl, self.kl.lerp(kl, max(MIN_STEP_WEIGHT, 1 / step)))
        self.prior.active.copy_((self.kl > ACTIVE_NATS).view_as(self.prior.active))
        return self.prior.active.sum()

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"kl": self.kl}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.kl.copy_(state["kl"])
