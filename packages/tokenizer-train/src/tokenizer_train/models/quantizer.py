"""Vector quantization on the unit sphere. Shapes: B batch, L tokens, D input width, z code width, K codes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.layers import full_precision
from tokenizer_train.models.unit_length import unit
from trainkeel.torch.kernels import use_fast_path

# The number of similarities that are held at once. On a CPU, they should fit in its cache.
SCORES_ON_CPU = 2**20
SCORES_ELSEWHERE = 2**26
BLOCK = 128
ROW_GROUPS = 4
NARROW = 32  # With codes up to this width, writing the similarities costs more than computing them.


class Quantized(NamedTuple):
    """The result of quantizing a batch."""

    codes: Tensor  # The chosen codes [B, L, z], which pass their gradient on to the input.
    ids: Tensor  # Their indices, [B, L].
    latents: Tensor  # The unit vectors before quantization, [B, L, z].
    loss: Tensor  # The codebook and commitment loss.
    one_hot: Tensor | None  # With a temperature, the ids as vectors [B, L, K] that have the softmax's gradient.
    residuals: Tensor | None = None  # With several codebooks in a row, what each was given, [codebooks, B, L, z].


@torch.no_grad()
def nearest_codes(latents: Tensor, codes: Tensor) -> Tensor:
    """Return, for each of the latents [n, z], the index of the code [K, z] with the largest dot product."""
    rows = max(1, (SCORES_ON_CPU if latents.is_cpu else SCORES_ELSEWHERE) // len(codes))
    buffer = latents.new_empty(min(rows, len(latents)), len(codes))
    return torch.cat([_argmax(_scores(chunk, codes, buffer[: len(chunk)])) for chunk in latents.split(rows)])


def _scores(latents: Tensor, codes: Tensor, out: Tensor) -> Tensor:
    """Write the dot products of latents [n, z] and codes [K, z] to `out` [n, K], and return it."""
    suits = latents.is_cpu and codes.shape[1] <= NARROW and len(codes) >= 4 * BLOCK and len(latents) % ROW_GROUPS == 0
    if not suits or torch.compiler.is_compiling() or not use_fast_path():
        return torch.mm(latents, codes.T, out=out)
    # In a batched matmul, each thread writes the rows that it will search. After a single matmul, much of them lies in
    # another core's cache, which makes the search twice as slow on cores that share none.
    groups = (ROW_GROUPS, len(latents) // ROW_GROUPS)
    torch.bmm(latents.unflatten(0, groups), codes.T.expand(ROW_GROUPS, -1, -1), out=out.unflatten(0, groups))
    return out


def _argmax(scores: Tensor) -> Tensor:
    """Return the index of the largest score in each row of [n, K]."""
    size = scores.shape[1]
    if size % BLOCK or size < 4 * BLOCK or torch.compiler.is_compiling() or not use_fast_path():
        return scores.max(-1).indices
    # torch vectorises a maximum but not its index, so the index is looked for in the best block only. With 16,384
    # codes, this halves the time of the quantizer's forward and backward pass on a Zen 3 core.
    blocks: Tensor = scores.unflatten(1, (-1, BLOCK))
    best = blocks.amax(-1).argmax(-1)
    return best * BLOCK + blocks[torch.arange(len(scores), device=scores.device), best].argmax(-1)


class Quantizer(nn.Module):
    """Projects vectors onto the unit sphere, and replaces each by its nearest code.

    Args:
        dim: The width of the inputs.
        code_dim: The width of a code.
        codebook_size: The number of codes.
        commitment: The weight β of the commitment term in the loss.
        temperature: None gives straight-through VQ (van den Oord et al., 2017). A number gives the prologue's ProbQ,
            whose gradient flows through a softmax over the codes at this temperature, and whose loss is 0.

    Example:
        >>> quantized = Quantizer(dim=16, code_dim=4, codebook_size=32)(torch.randn(2, 5, 16))
        >>> quantized.ids.shape, quantized.codes.shape
        (torch.Size([2, 5]), torch.Size([2, 5, 4]))
    """

    def __init__(
        self, dim: int, code_dim: int, codebook_size: int, commitment: float = 0.25, temperature: float | None = None
    ) -> None:
        super().__init__()
        self.code_dim, self.commitment, self.temperature = code_dim, commitment, temperature
        self.proj_in = nn.Linear(dim, code_dim)
        self.embedding = nn.Embedding(codebook_size, code_dim)
        nn.init.normal_(self.proj_in.weight, std=0.02)
        nn.init.zeros_(self.proj_in.bias)
        nn.init.normal_(self.embedding.weight, std=code_dim**-0.5)

    def lookup(self, ids: Tensor) -> Tensor:
        """Look up codes by their ids.

        Args:
            ids: Indices into the codebook, int64 [...].

        Returns:
            The codes, of unit length, [..., z].
        """
        return F.embedding(ids, unit(self.embedding.weight))

    def logits(self, latents: Tensor) -> Tensor:
        """Score every code for each latent.

        Args:
            latents: Unit vectors before quantization, [B, L, z].

        Returns:
            Cosine similarities divided by the temperature, if there is one, [B, L, K].
        """
        with full_precision(latents):
            return latents @ unit(self.embedding.weight).T / (self.temperature or 1)

    def information(self, latents: Tensor) -> Tensor:
        """Estimate, within a batch, the mutual information between an image and a code drawn from the softmax.

        Args:
            latents: Unit vectors before quantization, [B, L, z].

        Returns:
            The mean over the positions, in nats.
        """
        log_p = self.logits(latents).log_softmax(-1)
        log_mean = log_p.logsumexp(0) - math.log(len(log_p))
        return (log_p.exp() * (log_p - log_mean)).sum(-1).mean()

    def forward(self, x: Tensor) -> Quantized:
        """Quantize a batch, in float32 even under mixed precision.

        Args:
            x: The encoder's outputs, [B, L, D].

        Returns:
            A named tuple of `codes` [B, L, z], `ids` [B, L], the unquantized `latents` [B, L, z], the `loss`, and
            `one_hot` [B, L, K], which is None without a temperature.
        """
        with full_precision(x):
            latents, codebook = unit(self.proj_in(x.float())), unit(self.embedding.weight)
            ids = nearest_codes(latents.flatten(0, 1), codebook).view(latents.shape[:2])
            if self.temperature is not None:
                p = self.logits(latents).softmax(-1)
                one_hot = torch.zeros_like(p).scatter_(-1, ids[..., None], 1.0) + (p - p.detach())
                return Quantized(one_hot @ codebook, ids, latents, latents.new_zeros(()), one_hot)
            codes = F.embedding(ids, codebook)
            loss = self.commitment * F.mse_loss(latents, codes.detach()) + F.mse_loss(codes, latents.detach())
            # With these brackets the value is exactly the code, so decoding the ids repeats this pass bit for bit.
            return Quantized(codes.detach() + (latents - latents.detach()), ids, latents, loss, None)
