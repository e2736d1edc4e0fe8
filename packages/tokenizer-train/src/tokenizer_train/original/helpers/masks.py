"""The mask of the ids that a prior may predict at each position."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def build_ar_logit_mask(
    vis_pos_mask: Tensor | None, sem_pos_mask: Tensor | None, vis_cb_size: int, sem_cb_size: int
) -> Tensor | None:
    """Join the additive logit masks of the prologue and the visual tokens into one.

    Args:
        vis_pos_mask: The visual tokens' mask [N, Kv], or None to add no rows for them.
        sem_pos_mask: The prologue's mask [Z, Ks], or None to add no rows for it.
        vis_cb_size: The number of visual codes, Kv.
        sem_cb_size: The number of prologue codes, Ks.

    Returns:
        A float32 mask [Z + N, Kv + Ks] on the inputs' device, or None if both are None. The prologue's rows come
        first, and its ids last. Each row has −inf for the other codebook's ids.

    Raises:
        ValueError: If a mask does not fit its codebook.
    """
    # Each segment has a mask, a codebook size, and the numbers of other ids on its left and right.
    segments = (sem_pos_mask, sem_cb_size, (vis_cb_size, 0)), (vis_pos_mask, vis_cb_size, (0, sem_cb_size))
    rows = []
    for mask, codes, others in segments:
        if mask is not None:
            if mask.ndim != 2 or mask.shape[1] not in (1, codes):
                raise ValueError(f"expected a mask [positions, {codes}], got the shape {list(mask.shape)}")
            rows.append(pad(mask.float().expand(-1, codes), others, value=-math.inf))
    return torch.cat(rows) if rows else None
