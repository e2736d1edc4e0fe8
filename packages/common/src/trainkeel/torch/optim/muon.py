"""The Muon optimizer (Jordan et al., 2024), which orthogonalises the momentum by Newton-Schulz iterations."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Muon, for weight matrices and convolution kernels.

    Updates are scaled to the size of AdamW's (Liu et al., 2025), so the two can share a learning rate. The rule is that
    of `torch.optim.Muon` with `match_rms_adamw`. That class handles one matrix at a time and always in bfloat16, which
    most CPUs emulate. This one batches all matrices of a shape, and uses float32 on a CPU.

    Args:
        params: Parameters with at least two dimensions, or groups of them.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        momentum: The decay rate of the Nesterov momentum.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.95) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights from their gradients.

        Args:
            closure: A function that first computes the loss and its gradients.

        Returns:
            What `closure` has returned, or None.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Any]] = {}
            for p in group["params"]:
                if p.grad is None:
                    continue
                by_shape.setdefault(p.shape, []).append(p)
                if "momentum" not in self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
            for shape, params in by_shape.items():
                grads = [p.grad for p in params]
                momenta = [self.state[p]["momentum"] for p in params]
                torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
                nesterov = torch.stack(grads).lerp_(torch.stack(momenta), group["momentum"])
                update = _orthogonalise(nesterov.flatten(2))
                step_size = group["lr"] * 0.2 * max(update.shape[1:]) ** 0.5
                if group["weight_decay"]:
                    torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(params, update.view(-1, *shape).unbind(), alpha=-step_size)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [count, rows, columns] close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):  # Each iteration maps a singular value s to 3.4445 s - 4.7750 s³ + 2.0315 s⁵.
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype).contiguous()
