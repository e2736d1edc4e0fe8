"""The optimizers that a config can name."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.optim import Adam, Adamax, AdamW, Optimizer

from trainkeel.torch.optim.muon import Muon


def make_optimizer(
    name: str,
    parameters: Sequence[Any],
    *,
    betas: tuple[float, float],
    lr: float = 0.0,
    weight_decay: float = 0.0,
    eps: float = 1e-8,
) -> Optimizer:
    """Build an optimizer by name, in the fastest implementation that the parameters' device has.

    Args:
        name: "adam", "adamw", "adamax" or "muon".
        parameters: Parameters, or parameter groups as torch's optimizers take them.
        betas: The decay rates of the two moments. Muon does not use them.
        lr: The initial learning rate. Trainers set the learning rate anew before every update.
        weight_decay: An L2 penalty for Adam and Adamax, and decoupled weight decay for AdamW and Muon.
        eps: The term that is added to the denominator. Muon does not use it.
    """
    first = parameters[0]["params"][0] if isinstance(parameters[0], dict) else parameters[0]
    fused = first.device.type in ("cpu", "cuda")
    match name:
        case "adam":
            return Adam(parameters, lr, betas, eps, weight_decay, fused=fused)
        case "adamw":
            return AdamW(parameters, lr, betas, eps, weight_decay, fused=fused)
        case "adamax":
            return Adamax(parameters, lr, betas, eps, weight_decay, foreach=not first.is_mps)
        case "muon":
            return Muon(parameters, lr, weight_decay)
    raise ValueError(f"there is no optimizer named {name!r}")


def set_learning_rate(optimizers: Iterable[Optimizer], lr: float) -> None:
    """Set the learning rate of every parameter group."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr
