"""KL warm-up, and the balancing of groups while it lasts (Vahdat and Kautz, 2020, appendix A)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lsgm_utils.probability.bounds import Reduction, check_reduction

# The coefficient of a group, from its scale's number (the coarsest is 0) and how many groups that has.
COEFFICIENTS: dict[str, Callable[[int, int], float]] = {
    "equal": lambda scale, groups: 1.0,
    "linear": lambda scale, groups: 2.0**scale,
    "sqrt": lambda scale, groups: 2.0 ** (scale / 2),
    "square": lambda scale, groups: 4.0**scale / groups,
}


def kl_coeff(step: float, total_step: float, constant_step: float, min_kl_coeff: float, max_kl_coeff: float) -> float:
    """The minimum until `constant_step`, then a ramp that reaches the maximum `total_step` later."""
    if total_step < 0:
        raise ValueError(f"total_step must be at least 0, got {total_step}")
    share = (step - constant_step) / total_step if total_step else float(step >= constant_step)
    return max(min(min_kl_coeff + (max_kl_coeff - min_kl_coeff) * share, max_kl_coeff), min_kl_coeff)


def kl_balancer_coeff(num_scales: int, groups_per_scale: Sequence[int], fun: str) -> Tensor:
    """Each group's α, [G], coarsest first and with a minimum of 1. `groups_per_scale` has the finest first."""
    if fun not in COEFFICIENTS:
        raise ValueError(f"fun must be one of {', '.join(COEFFICIENTS)}, got {fun!r}")
    if not 1 <= num_scales <= len(groups_per_scale) or min(groups_per_scale) < 1:
        raise ValueError(f"{num_scales} scales need as many counts of at least 1, got {list(groups_per_scale)}")
    counts = list(groups_per_scale)[::-1][:num_scales]
    alpha = torch.tensor([COEFFICIENTS[fun](scale, n) for scale, n in enumerate(counts) for _ in range(n)])
    return alpha / alpha.min()


def kl_per_group(kl_all: Tensor) -> tuple[Tensor, Tensor]:
    """Of the KL [B, G]: each group's mean size plus 0.01, [1, G], and its mean, [G]."""
    if kl_all.ndim != 2:
        raise ValueError(f"expected the KL as [B, G], got {list(kl_all.shape)}")
    return kl_all.abs().mean(0, keepdim=True) + 0.01, kl_all.mean(0)


def balancing_weights(sizes: Tensor, alpha_i: Tensor) -> Tensor:
    """Weights [G] with a mean of 1 that press hardest on the groups that carry most, so that none falls idle."""
    weights = sizes.detach().flatten() / alpha_i.flatten().to(sizes)
    return weights / weights.mean()


def kl_balancer(
    kl_all: Sequence[Tensor],
    kl_coeff: float = 1.0,
    kl_balance: bool = False,
    alpha_i: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor, Tensor]:
    """The KL term of the loss from each group's [B], the groups' weights [G], and their mean KL [G].

    While balancing, which ends when `kl_coeff` reaches 1, the term is a weighted sum over groups, [B]. Otherwise it
    is the plain sum with `reduction="sum"`, and the mean over examples and groups with `"mean"`.
    """
    check_reduction(reduction)
    if not kl_all:
        raise ValueError("expected the KL of at least one group")
    kl = torch.stack(list(kl_all), 1)
    sizes, means = kl_per_group(kl)
    if not (kl_balance and kl_coeff < 1):
        return kl_coeff * (kl.sum(1) if reduction == "sum" else kl.mean()), torch.ones_like(means), means
    if alpha_i is None or alpha_i.numel() != len(kl_all):
        raise ValueError(f"balancing needs alpha_i with {len(kl_all)} entries; see kl_balancer_coeff")
    weights = balancing_weights(sizes, alpha_i)
    return kl_coeff * (kl * weights).sum(1), weights, means
