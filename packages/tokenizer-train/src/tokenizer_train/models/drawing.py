"""Drawing ids from logits."""

import torch
from torch import Tensor


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """One id per row of logits [B, K], by inverting the cumulative distribution at `uniform` [B, 1]."""
    if temperature == 0 or top_k == 1:
        return logits.argmax(-1)
    nucleus, ids = 0 < top_p < 1, None
    if 0 < top_k < logits.shape[1]:
        logits, ids = logits.topk(top_k)
    elif nucleus:
        logits, ids = logits.sort(descending=True)
    cumulative = (logits if temperature == 1 else logits / temperature).softmax(-1).cumsum(-1)
    total = cumulative[:, -1:]
    if nucleus:  # The id that crosses top_p stays.
        total = cumulative.gather(1, (cumulative < top_p * total).sum(1, keepdim=True))
    # 1 − u is in (0, 1], so neither an id of probability 0 nor one past the end can be found.
    chosen = torch.searchsorted(cumulative, (1 - uniform) * total)
    return (chosen if ids is None else ids.gather(1, chosen))[:, 0]
