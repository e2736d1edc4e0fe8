"""Sampling token ids from logits, with a temperature, top-k and top-p."""

import torch
from torch import Tensor


def sample_ids(logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Sample one id for each row of logits [B, K], by inverting the cumulative distribution at `uniform` [B, 1]."""
    if temperature == 0 or top_k == 1:
        return logits.argmax(-1)
    use_top_p = 0 < top_p < 1
    ids = None  # The id of each column, once the columns are sorted.
    if 0 < top_k < logits.shape[1]:
        logits, ids = logits.topk(top_k)
    elif use_top_p:
        logits, ids = logits.sort(descending=True)
    if temperature != 1:
        logits = logits / temperature
    cumulative = logits.softmax(-1).cumsum(-1)
    total = cumulative[:, -1:]
    if use_top_p:  # The id whose probability crosses top_p is kept.
        total = cumulative.gather(1, (cumulative < top_p * total).sum(1, keepdim=True))
    # 1 − uniform is in (0, 1], so the search can find neither an id of probability 0 nor one past the end.
    chosen = torch.searchsorted(cumulative, (1 - uniform) * total)
    return (chosen if ids is None else ids.gather(1, chosen))[:, 0]
