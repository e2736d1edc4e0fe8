"""The terms of the variational bound. Each list holds one tensor [B, C, ...] for each of G latent groups."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from lsgm_utils.probability.tensors import normal_log_p, per_channel, sum_rows

Reduction = Literal["mean", "sum"]


class HasLogP(Protocol):
    """A distribution p(x | z) that gives the log-probability of each element of x."""

    def log_p(self, x: Tensor, /) -> Tensor: ...


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be mean or sum, got {reduction!r}")


def sum_log_q(all_log_q: Sequence[Tensor]) -> Tensor | float:
    """Sum log-densities over all elements of all latent groups.

    Args:
        all_log_q: Each group's log-density per element, [B, C, ...].

    Returns:
        The sum for each example, [B], or 0.0 if there are no groups.
    """
    return sum((sum_rows(log_q) for log_q in all_log_q), 0.0)


def cross_entropy_normal(all_eps: Sequence[Tensor]) -> tuple[Tensor | float, list[Tensor]]:
    """Compute the negative log-density of latents under N(0, 1).

    Args:
        all_eps: Each group's latents, [B, C, ...].

    Returns:
        The sum for each example, [B], and each group's values per element.
    """
    terms = [-normal_log_p(eps) for eps in all_eps]
    return sum_log_q(terms), terms


def kl_per_group_vada(
    all_log_q: Sequence[Tensor], all_neg_log_p: Sequence[Tensor], *, reduction: Reduction = "mean"
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """Estimate each latent group's KL as log q − log p.

    Args:
        all_log_q: Each group's log q per element, [B, C, ...].
        all_neg_log_p: Each group's −log p per element, in the same shapes.
        reduction: "mean" averages over a group's elements, and "sum" adds them up. Only "sum" gives nats.

    Returns:
        Each group's KL per example [B], the groups' means over the batch [G], and each group's KL per channel [C].

    Raises:
        ValueError: If the lists are empty or differ in length, or if `reduction` is unknown.
    """
    check_reduction(reduction)
    if not all_log_q or len(all_log_q) != len(all_neg_log_p):
        raise ValueError(f"expected two lists of the same groups, got {len(all_log_q)} and {len(all_neg_log_p)}")
    terms = [log_q + neg_log_p for log_q, neg_log_p in zip(all_log_q, all_neg_log_p, strict=True)]
    rows = [sum_rows(term) for term in terms]
    channels = [per_channel(term) for term in terms]
    if reduction == "mean":
        rows = [row / term.shape[1:].numel() for row, term in zip(rows, terms, strict=True)]
        channels = [channel / term.shape[2:].numel() for channel, term in zip(channels, terms, strict=True)]
    return rows, torch.stack(rows).mean(1), channels


def vae_terms(
    all_log_q: Sequence[Tensor], all_eps: Sequence[Tensor]
) -> tuple[Tensor | float, Tensor | float, list[Tensor], list[Tensor]]:
    """Compute the latent terms of the bound under the prior N(0, 1).

    Args:
        all_log_q: Each group's log q per element, [B, C, ...].
        all_eps: Each group's latents, in the same shapes.

    Returns:
        log q [B], log p [B], each group's KL per example [B], and each group's KL per channel [C].
    """
    cross_entropy, terms = cross_entropy_normal(all_eps)
    rows, _, channels = kl_per_group_vada(all_log_q, terms, reduction="sum")
    return sum_log_q(all_log_q), -cross_entropy, rows, channels


def reconstruction_loss(decoder: HasLogP, x: Tensor, crop: bool = False) -> Tensor:
    """Compute the reconstruction term of the bound.

    Args:
        decoder: The distribution p(x | z), with a method `log_p`.
        x: The images, [B, C, H, W].
        crop: Whether to score only rows and columns 2 to 29, for a 28×28 image that was padded to 32×32.

    Returns:
        −log p(x | z) in nats, [B].
    """
    log_p = decoder.log_p(x)
    return -sum_rows(log_p[..., 2:30, 2:30] if crop else log_p)


def log_iw(decoder: HasLogP, x: Tensor, log_q: Tensor, log_p: Tensor, crop: bool = False) -> Tensor:
    """Compute the log importance weight of a draw from the posterior.

    Args:
        decoder: The distribution p(x | z), with a method `log_p`.
        x: The images, [B, C, H, W].
        log_q: log q(z | x), [B].
        log_p: log p(z), [B].
        crop: Whether to leave out the padding, as in `reconstruction_loss`.

    Returns:
        log p(x | z) + log p(z) − log q(z | x), [B].
    """
    return -reconstruction_loss(decoder, x, crop) - log_q + log_p
