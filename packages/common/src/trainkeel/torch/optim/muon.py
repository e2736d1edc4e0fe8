"""Muon (Jordan et al., 2024): momentum, made orthogonal by Newton-Schulz iterations."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """For weight matrices and kernels. Updates have AdamW's size (Liu et al., 2025), so both can share a rate.

    The rule is `torch.optim.Muon`'s with `match_rms_adamw`. That one goes matrix by matrix and always in bfloat16,
    which most CPUs emulate; this one takes all matrices of a shape at once, in float32 on a CPU.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.95) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. A `closure` first computes the loss and its gradients, and its value is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Any]] = {}
            for p in (p for p in group["params"] if p.grad is not None):
                by_shape.setdefault(p.shape, []).append(p)
                if "momentum" not in self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
            for shape, params in by_shape.items():
                grads, momenta = [p.grad for p in params], [self.state[p]["momentum"] for p in params]
                torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
                update = _orthogonalise(torch.stack(grads).lerp_(torch.stack(momenta), group["momentum"]).flatten(2))
                rate = group["lr"] * 0.2 * max(update.shape[1:]) ** 0.5
                if group["weight_decay"]:
                    torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(params, update.view(-1, *shape).unbind(), alpha=-rate)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [n, rows, columns] near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype).contiguous()
