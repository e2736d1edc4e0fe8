"""Which ids a prior may give at each position."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def build_ar_logit_mask(
    vis_pos_mask: Tensor | None, sem_pos_mask: Tensor | None, vis_cb_size: int, sem_cb_size: int
) -> Tensor | None:
    """Join the additive masks [N, Kv] and [Z, Ks] into float32 [Z + N, Kv + Ks], on their device.

    Prologue rows come first, and prologue ids last. Each row has −inf for the other codebook; None adds no rows.
    """
    segments = (sem_pos_mask, sem_cb_size, (vis_cb_size, 0)), (vis_pos_mask, vis_cb_size, (0, sem_cb_size))
    rows = []
    for mask, codes, others in segments:
        if mask is not None:
            if mask.ndim != 2 or mask.shape[1] not in (1, codes):
                raise ValueError(f"expected a mask [positions, {codes}], got the shape {list(mask.shape)}")
            rows.append(pad(mask.float().expand(-1, codes), others, value=-math.inf))
    return torch.cat(rows) if rows else None
