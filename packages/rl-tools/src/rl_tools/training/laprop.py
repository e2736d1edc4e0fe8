"""LaProp (Ziyin et al., 2020) with adaptive gradient clipping (Brock et al., 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_tools.models.config import OptimizerConfig


def clip_adaptively(weights: Sequence[Tensor], grads: Sequence[Tensor], share: float, floor: float) -> Tensor:
    """Scale each gradient in place to a norm of at most share·max(floor, ‖weight‖). Return the global norm before."""
    norms = torch.stack(torch._foreach_norm(list(grads)))
    limits = share * torch.stack(torch._foreach_norm(list(weights))).clamp(min=floor)
    torch._foreach_mul_(list(grads), (limits / torch.maximum(norms, limits)).unbind())
    return torch.linalg.vector_norm(norms)  # type: ignore[no-any-return]


class LaProp:
    """A variant of Adam that normalises each gradient before it enters the momentum.

    The moments of all weights are two flat vectors, so a step takes a few kernels however many tensors there are.
    """

    def __init__(self, weights: Sequence[Tensor], config: OptimizerConfig) -> None:
        self.weights, self.config = list(weights), config
        sizes = [weight.numel() for weight in self.weights]
        self.m, self.v = (self.weights[0].new_zeros(sum(sizes)) for _ in range(2))
        self._steps = [m.view_as(weight) for m, weight in zip(self.m.split(sizes), self.weights, strict=True)]
        self.count = 0
        self.mean_lr, self.v_share = 0.0, 0.0  # The bias corrections of m and of v.

    @property
    def lr(self) -> float:
        """The learning rate of the last step."""
        return self.config.lr * min(1, self.count / max(self.config.warmup, 1))

    @torch.no_grad()
    def step(self, grads: Sequence[Tensor]) -> None:
        self.count += 1
        beta1, beta2 = self.config.betas
        lr = self.lr
        self.mean_lr = beta1 * self.mean_lr + (1 - beta1) * lr
        self.v_share = beta2 * self.v_share + (1 - beta2)
        g = torch.cat([grad.reshape(-1) for grad in grads])
        self.v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        self.m.mul_(beta1).addcdiv_(g, (self.v / self.v_share).sqrt_().add_(self.config.eps), value=(1 - beta1) * lr)
        torch._foreach_add_(self.weights, self._steps, alpha=-lr / self.mean_lr)

    def state_dict(self) -> dict[str, Any]:
        return {"m": self.m, "v": self.v, "count": self.count, "mean_lr": self.mean_lr, "v_share": self.v_share}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.m.copy_(state["m"])
        self.v.copy_(state["v"])
        self.count, self.mean_lr, self.v_share = state["count"], state["mean_lr"], state["v_share"]
