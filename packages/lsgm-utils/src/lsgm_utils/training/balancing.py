"""KL warm-up, and KL balancing between latent groups during the warm-up (Vahdat and Kautz, 2020, appendix A)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lsgm_utils.probability.bounds import Reduction, check_reduction

# A group's coefficient, from the index of its scale (the coarsest is 0) and the number of groups at that scale.
COEFFICIENTS: dict[str, Callable[[int, int], float]] = {
    "equal": lambda scale, groups: 1.0,
    "linear": lambda scale, groups: 2.0**scale,
    "sqrt": lambda scale, groups: 2.0 ** (scale / 2),
    "square": lambda scale, groups: 4.0**scale / groups,
}


def kl_coeff(step: float, total_step: float, constant_step: float, min_kl_coeff: float, max_kl_coeff: float) -> float:
    """Compute the KL term's coefficient during its linear warm-up.

    Args:
        step: The current step.
        total_step: The length of the ramp. With 0, the coefficient jumps to its maximum.
        constant_step: The step at which the ramp starts.
        min_kl_coeff: The coefficient before the ramp.
        max_kl_coeff: The coefficient after the ramp.

    Returns:
        The coefficient at `step`.

    Raises:
        ValueError: If `total_step` is negative.

    Example:
        >>> [kl_coeff(step, 100, 50, 0.0, 1.0) for step in (0, 100, 200)]
        [0.0, 0.5, 1.0]
    """
    if total_step < 0:
        raise ValueError(f"total_step must be at least 0, got {total_step}")
    share = (step - constant_step) / total_step if total_step else float(step >= constant_step)
    return max(min(min_kl_coeff + (max_kl_coeff - min_kl_coeff) * share, max_kl_coeff), min_kl_coeff)


def kl_balancer_coeff(num_scales: int, groups_per_scale: Sequence[int], fun: str) -> Tensor:
    """Compute each latent group's coefficient α for KL balancing.

    Args:
        num_scales: The number of scales to use, counted from the coarsest.
        groups_per_scale: The number of groups at each scale, finest first.
        fun: How α grows from scale to scale: "equal", "linear", "sqrt" or "square".

    Returns:
        α, [groups], coarsest first and scaled to a minimum of 1.

    Raises:
        ValueError: If `fun` is unknown, or if a scale has no groups.

    Example:
        >>> kl_balancer_coeff(2, [2, 1], "linear")
        tensor([1., 2., 2.])
    """
    if fun not in COEFFICIENTS:
        raise ValueError(f"fun must be one of {', '.join(COEFFICIENTS)}, got {fun!r}")
    if not 1 <= num_scales <= len(groups_per_scale) or min(groups_per_scale) < 1:
        raise ValueError(f"{num_scales} scales need as many counts of at least 1, got {list(groups_per_scale)}")
    counts = list(groups_per_scale)[::-1][:num_scales]
    alpha = torch.tensor([COEFFICIENTS[fun](scale, n) for scale, n in enumerate(counts) for _ in range(n)])
    return alpha / alpha.min()


def kl_per_group(kl_all: Tensor) -> tuple[Tensor, Tensor]:
    """Average the KL of each latent group over a batch.

    Args:
        kl_all: The KL in nats, [batch, groups].

    Returns:
        The mean absolute KL plus 0.01, [1, groups], and the mean KL, [groups].

    Raises:
        ValueError: If `kl_all` does not have two dimensions.
    """
    if kl_all.ndim != 2:
        raise ValueError(f"expected the KL as [B, G], got {list(kl_all.shape)}")
    return kl_all.abs().mean(0, keepdim=True) + 0.01, kl_all.mean(0)


def balancing_weights(sizes: Tensor, alpha_i: Tensor) -> Tensor:
    """Return weights [groups] with a mean of 1. Groups with more KL are penalised more, so that none falls idle."""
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
    """Combine the latent groups' KL into the loss's KL term, balancing them during the warm-up.

    Args:
        kl_all: Each group's KL, [batch].
        kl_coeff: The warm-up's current coefficient. Balancing ends when it reaches 1.
        kl_balance: Whether to balance the groups.
        alpha_i: What `kl_balancer_coeff` has returned. It is needed only while balancing.
        reduction: How the groups are combined when they are not balanced. "sum" gives their sum, [batch], and "mean"
            gives the mean over examples and groups, a scalar. While balancing, the term is a weighted sum, [batch].

    Returns:
        The KL term multiplied by `kl_coeff`, the groups' weights [groups], and their mean KL [groups].

    Raises:
        ValueError: If there is no group, if `reduction` is unknown, or if balancing lacks an α for each group.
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
