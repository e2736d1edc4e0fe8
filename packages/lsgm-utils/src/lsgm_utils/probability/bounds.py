"""The terms of the variational bound. A list has one tensor [B, C, ...] for each latent group."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from lsgm_utils.probability.tensors import normal_log_p, per_channel, sum_rows

Reduction = Literal["mean", "sum"]


class HasLogP(Protocol):
    def log_p(self, x: Tensor, /) -> Tensor: ...


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be mean or sum, got {reduction!r}")


def sum_log_q(all_log_q: Sequence[Tensor]) -> Tensor | float:
    """The sum over all groups, [B]; 0.0 if there are none."""
    return sum((sum_rows(log_q) for log_q in all_log_q), 0.0)


def cross_entropy_normal(all_eps: Sequence[Tensor]) -> tuple[Tensor | float, list[Tensor]]:
    """−log N(0, 1) of the latents: summed to [B], and per element."""
    terms = [-normal_log_p(eps) for eps in all_eps]
    return sum_log_q(terms), terms


def kl_per_group_vada(
    all_log_q: Sequence[Tensor], all_neg_log_p: Sequence[Tensor], *, reduction: Reduction = "mean"
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """log q − log p of each group: per example [B], as batch means [G], and per channel [C].

    Only `reduction="sum"` gives nats; `"mean"` averages over a group's elements.
    """
    check_reduction(reduction)
    if not all_log_q or len(all_log_q) != len(all_neg_log_p):
        raise ValueError(f"expected two lists of the same groups, got {len(all_log_q)} and {len(all_neg_log_p)}")
    terms = [log_q + neg_log_p for log_q, neg_log_p in zip(all_log_q, all_neg_log_p, strict=True)]
    rows, channels = [sum_rows(term) for term in terms], [per_channel(term) for term in terms]
    if reduction == "mean":
        rows = [row / term.shape[1:].numel() for row, term in zip(rows, terms, strict=True)]
        channels = [channel / term.shape[2:].numel() for channel, term in zip(channels, terms, strict=True)]
    return rows, torch.stack(rows).mean(1), channels


def vae_terms(
    all_log_q: Sequence[Tensor], all_eps: Sequence[Tensor]
) -> tuple[Tensor | float, Tensor | float, list[Tensor], list[Tensor]]:
    """Under the prior N(0, 1): log q [B], log p [B], and each group's KL per example [B] and per channel [C]."""
    cross_entropy, terms = cross_entropy_normal(all_eps)
    rows, _, channels = kl_per_group_vada(all_log_q, terms, reduction="sum")
    return sum_log_q(all_log_q), -cross_entropy, rows, channels


def reconstruction_loss(decoder: HasLogP, x: Tensor, crop: bool = False) -> Tensor:
    """−log p(x | z), [B]. `crop` scores rows and columns 2..29: a 28×28 image that was padded to 32."""
    log_p = decoder.log_p(x)
    return -sum_rows(log_p[..., 2:30, 2:30] if crop else log_p)


def log_iw(decoder: HasLogP, x: Tensor, log_q: Tensor, log_p: Tensor, crop: bool = False) -> Tensor:
    """The log importance weight log p(x | z) + log p(z) − log q(z | x), [B]."""
    return -reconstruction_loss(decoder, x, crop) - log_q + log_p
