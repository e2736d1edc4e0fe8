"""Vector quantization on the unit sphere. Shapes: B batch, L tokens, z code size, K codes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.layers import full_precision, unit

SCORES_ON_CPU = 2**20  # Similarities held at once: on a CPU they should stay in its cache.
SCORES_ELSEWHERE = 2**26
BLOCK = 128


class Quantized(NamedTuple):
    codes: Tensor  # [B, L, z], with the gradient of the input
    ids: Tensor  # [B, L]
    latents: Tensor  # [B, L, z], of unit length, before quantization
    loss: Tensor
    one_hot: Tensor | None  # [B, L, K], with the softmax's gradient; only with a temperature


@torch.no_grad()
def nearest_codes(u: Tensor, codes: Tensor) -> Tensor:
    """argmax of u·e for u [n, z] and codes [K, z], a few rows at a time."""
    size = len(codes)
    rows = max(1, (SCORES_ON_CPU if u.is_cpu else SCORES_ELSEWHERE) // size)
    buffer, found = u.new_empty(min(rows, len(u)), size), []
    for chunk in u.split(rows):
        scores = torch.mm(chunk, codes.T, out=buffer[: len(chunk)])
        if size % BLOCK or size < 4 * BLOCK:
            found.append(scores.max(-1).indices)
            continue
        # A maximum is vectorised and its index is not, so look for the index in the best block alone.
        blocks = scores.unflatten(1, (-1, BLOCK))
        best = blocks.amax(-1).argmax(-1)
        found.append(best * BLOCK + blocks[torch.arange(len(chunk), device=u.device), best].argmax(-1))
    return torch.cat(found)


class Quantizer(nn.Module):
    """Straight-through VQ (van den Oord et al., 2017) or, given a temperature, the prologue's ProbQ."""

    def __init__(
        self, dim: int, code_dim: int, codebook_size: int, commitment: float = 0.25, temperature: float | None = None
    ) -> None:
        super().__init__()
        self.commitment, self.temperature = commitment, temperature
        self.proj_in = nn.Linear(dim, code_dim)
        self.embedding = nn.Embedding(codebook_size, code_dim)
        nn.init.normal_(self.proj_in.weight, std=0.02)
        nn.init.zeros_(self.proj_in.bias)
        nn.init.normal_(self.embedding.weight, std=code_dim**-0.5)

    def lookup(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, unit(self.embedding.weight))

    def logits(self, latents: Tensor) -> Tensor:
        """Similarities over the temperature, [B, L, K]."""
        with full_precision(latents):
            return latents @ unit(self.embedding.weight).T / (self.temperature or 1)

    def information(self, latents: Tensor) -> Tensor:
        """What a softly chosen code tells about which of the batch's images it came from, in nats per position."""
        log_p = self.logits(latents).log_softmax(-1)
        log_mean = log_p.logsumexp(0) - math.log(len(log_p))
        return (log_p.exp() * (log_p - log_mean)).sum(-1).mean()

    def forward(self, x: Tensor) -> Quantized:
        with full_precision(x):
            u, codes = unit(self.proj_in(x.float())), unit(self.embedding.weight)
            ids = nearest_codes(u.flatten(0, 1), codes).view(u.shape[:2])
            if self.temperature is not None:
                p = self.logits(u).softmax(-1)
                one_hot = torch.zeros_like(p).scatter_(-1, ids[..., None], 1.0) + (p - p.detach())
                return Quantized(one_hot @ codes, ids, u, u.new_zeros(()), one_hot)
            e = F.embedding(ids, codes)
            loss = self.commitment * F.mse_loss(u, e.detach()) + F.mse_loss(e, u.detach())
            # In this order the value is exactly e, so decoding the ids repeats the forward pass bit for bit.
            return Quantized(e.detach() + (u - u.detach()), ids, u, loss, None)
