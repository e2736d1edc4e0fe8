"""Discrete choices under an action mask. Masks are boolean, [..., classes of all choices]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_tools.models.noise import log_unimix

# The log-probability of a masked class. No Gumbel noise in float32 can outweigh it, and unlike −inf it can be
# multiplied by 0.
MASKED = -1e4


def choice_log_probs(logits: Tensor, classes: Sequence[int], unimix: float, mask: Tensor | None) -> list[Tensor]:
    """Return the log-probabilities [classes, ...] of each choice, from the logits of all, [..., sum of classes].

    The uniform share `unimix` is spread over the allowed classes only.
    """
    if not classes:
        return []
    groups = logits.movedim(-1, 0).split(list(classes))
    if mask is None:
        return [log_unimix(group, unimix, 0) for group in groups]
    log_probs = []
    for group, allowed in zip(groups, mask.movedim(-1, 0).split(list(classes)), strict=True):
        p = group.masked_fill(~allowed, -torch.inf).softmax(0) * (1 - unimix) + unimix / allowed.sum(0)
        log_probs.append(p.clamp(min=1e-30).log().masked_fill(~allowed, MASKED))
    return log_probs


def likely_mask(logits: Tensor, classes: Sequence[int]) -> Tensor:
    """Turn a model's logits for "this class is allowed" into a mask. Each choice keeps its likeliest class."""
    groups = logits.split(list(classes), -1)
    return torch.cat([group >= group.amax(-1, keepdim=True).clamp(max=0) for group in groups], -1)


def mask_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the cross-entropy [...] of a model's logits against the true mask, summed over the classes."""
    return F.binary_cross_entropy_with_logits(logits, mask.to(logits.dtype), reduction="none").sum(-1)
