"""The quantizers that `model.quantizer` names besides `vq`. They have the `forward` and `lookup` of `Quantizer`.

Shapes: B batch, N positions, G codes for each position, D input width, z code width, K codes in a codebook. A
position's G ids follow each other, so ids are [B, N·G], while codes are [B, N, z].
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import TokenizerConfig
from tokenizer_train.models.layers import full_precision
from tokenizer_train.models.quantizer import Quantized, Quantizer, nearest_codes
from trainkeel.commands import call_factory
from trainkeel.errors import UserError

BITS_IN_A_GROUP = 8  # The binary quantizer's entropy is exact within groups of this many bits.
SHARPNESS = 10.0  # The logit of a bit, for an entry of the size that a code's entries have.


class _Projecting(nn.Module):
    """Projects the encoder's outputs to `code_dim`, and quantizes them in float32."""

    def __init__(self, dim: int, code_dim: int) -> None:
        super().__init__()
        self.code_dim = code_dim
        self.proj_in = nn.Linear(dim, code_dim)

    def forward(self, x: Tensor) -> Quantized:
        with full_precision(x):
            # The norm spreads the latents over the codes from the first step, whatever the encoder's scale.
            return self.quantize(self.proj_in(F.layer_norm(x.float(), x.shape[-1:])))

    def quantize(self, latents: Tensor) -> Quantized:
        """Quantize projected vectors [B, N, z]."""
        raise NotImplementedError


def _straight_through(codes: Tensor, latents: Tensor) -> Tensor:
    """Return exactly the codes, with the gradient of the latents."""
    return codes.detach() + (latents - latents.detach())


class FiniteScalarQuantizer(_Projecting):
    """FSQ (Mentzer et al., 2024): each entry is bounded and rounded to one of a few levels. It has no loss."""

    levels: Tensor
    place_values: Tensor

    def __init__(self, dim: int, levels: Sequence[int], groups: int = 1) -> None:
        super().__init__(dim, groups * len(levels))
        self.groups = groups
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer("place_values", torch.tensor([1, *levels[:-1]]).cumprod(0), persistent=False)

    def quantize(self, latents: Tensor) -> Quantized:
        half_range, middle = (self.levels - 1) * 1.001 / 2, self.levels // 2
        offset = 0.5 * (1 - self.levels % 2)  # An even number of levels has one more below 0 than above.
        grouped = latents.unflatten(-1, (self.groups, -1))
        # The shift puts a latent of 0 on the level 0. With two levels, that would be where tanh is saturated.
        shift = (offset / half_range).atanh() * (self.levels > 2)
        bounded = (grouped + shift).tanh() * half_range - offset
        rounded = bounded.detach().round()
        ids = ((rounded.long() + middle) * self.place_values).sum(-1).flatten(1)
        unrounded = (bounded / middle).flatten(2)
        return Quantized(
            _straight_through((rounded / middle).flatten(2), unrounded), ids, unrounded, latents.new_zeros(()), None
        )

    def lookup(self, ids: Tensor) -> Tensor:
        middle = self.levels // 2
        digits = ids[..., None] // self.place_values % self.levels
        return ((digits - middle) / middle).view(len(ids), -1, self.code_dim)


class BinaryQuantizer(_Projecting):
    """BSQ (Zhao et al., 2025): a code is the signs of a unit vector. Its loss rewards using all codes equally."""

    place_values: Tensor

    def __init__(self, dim: int, bits: int, groups: int = 1, entropy_weight: float = 0.0) -> None:
        super().__init__(dim, groups * bits)
        self.bits, self.entropy_weight = bits, entropy_weight
        self.register_buffer("place_values", 2 ** torch.arange(bits).flip(0), persistent=False)

    def quantize(self, latents: Tensor) -> Quantized:
        unit = F.normalize(latents.unflatten(-1, (-1, self.bits)), dim=-1)  # [B, N, G, bits]
        ids = ((unit > 0) * self.place_values).sum(-1).flatten(1)
        loss = self.entropy_weight * self._entropy_gap(unit) if self.training else unit.new_zeros(())
        return Quantized(_straight_through(self.lookup(ids), unit.flatten(2)), ids, unit.flatten(2), loss, None)

    def lookup(self, ids: Tensor) -> Tensor:
        is_set = (ids[..., None] & self.place_values) != 0
        return ((2.0 * is_set - 1) / math.sqrt(self.bits)).view(len(ids), -1, self.code_dim)

    def _entropy_gap(self, unit: Tensor) -> Tensor:
        """Return the entropy of one position's soft code minus that of the batch's, in nats for each bit."""
        logits = SHARPNESS * math.sqrt(self.bits) * unit.flatten(0, 1)  # [B·N, G, bits]
        p = logits.sigmoid()
        of_one = (F.softplus(logits) - p * logits).mean()
        of_batch = logits.new_zeros(())
        for part in p.split(BITS_IN_A_GROUP, -1):
            # The bits of a position are independent, so the joint of two halves is a product, and its mean a matmul.
            first, second = map(_joint, part.tensor_split(2, -1))
            mean = torch.einsum("ngi,ngj->gij", first, second) / len(p)
            of_batch = of_batch - (mean * mean.clamp(min=1e-12).log()).sum((1, 2)).mean()
        return of_one - of_batch / self.bits


def _joint(p: Tensor) -> Tensor:
    """Return the probabilities [..., 2^bits] of all patterns of independent bits, which are set with p [..., bits]."""
    joint = torch.ones_like(p.sum(-1, keepdim=True))
    for bit in p.unbind(-1):
        joint = torch.cat([joint * (1 - bit[..., None]), joint * bit[..., None]], -1)
    return joint


class ResidualQuantizer(_Projecting):
    """RVQ (Zeghidour et al., 2021): each of G codebooks quantizes what the ones before it have left."""

    def __init__(self, dim: int, code_dim: int, codebook_size: int, depth: int, commitment: float = 0.25) -> None:
        super().__init__(dim, code_dim)
        self.codebook_size, self.depth, self.commitment = codebook_size, depth, commitment
        self.embedding = nn.Embedding(depth * codebook_size, code_dim)  # The codebooks follow each other.
        scales = 0.5 ** torch.arange(1, depth + 1).repeat_interleave(codebook_size)
        self.embedding.weight.detach().mul_(scales[:, None])

    def quantize(self, latents: Tensor) -> Quantized:
        residual, loss = latents, latents.new_zeros(())
        ids, residuals = [], []
        for codebook in self.embedding.weight.split(self.codebook_size):
            # With one more entry, the largest dot product x·c − |c|²/2 is the smallest distance.
            extended = torch.cat([codebook, -0.5 * codebook.square().sum(1, keepdim=True)], 1)
            ids.append(nearest_codes(F.pad(residual.flatten(0, 1), (0, 1), value=1), extended).view(latents.shape[:2]))
            code = F.embedding(ids[-1], codebook)
            loss = loss + self.commitment * F.mse_loss(residual, code.detach()) + F.mse_loss(code, residual.detach())
            residuals.append(residual.detach())
            residual = residual - code.detach()
        row = torch.stack(ids, -1).flatten(1)
        codes = _straight_through(self.lookup(row), latents)
        return Quantized(codes, row, latents, loss / self.depth, None, torch.stack(residuals))

    def lookup(self, ids: Tensor) -> Tensor:
        starts = self.codebook_size * torch.arange(self.depth, device=ids.device)
        return F.embedding(ids.reshape(len(ids), -1, self.depth) + starts, self.embedding.weight).sum(2)


class OwnQuantizer(nn.Module):
    """A user's quantizer, from `module:factory`. The manual describes what it must offer."""

    def __init__(self, config: TokenizerConfig, dim: int) -> None:
        super().__init__()
        self.name, self.groups = f"model.quantizer={config.quantizer}", config.codes_per_patch
        self.own = call_factory(
            config.quantizer, {"dim": dim, "codebook_size": config.codebook_size}, "model.quantizer"
        )
        if not (isinstance(self.own, nn.Module) and hasattr(self.own, "lookup")):
            raise UserError(f"{self.name} must return a torch module with the methods forward and lookup")
        self.code_dim = getattr(self.own, "code_dim", dim)
        self.size, self.is_checked = config.codebook_size, False

    def forward(self, x: Tensor) -> Quantized:
        with full_precision(x):
            result = self.own(x.float())
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise UserError(f"{self.name}: forward must return (codes, ids) or (codes, ids, loss)")
        codes, ids, *losses = result
        batch, positions = x.shape[:2]
        if codes.shape != (batch, positions, self.code_dim):
            raise UserError(f"{self.name}: the codes are {list(codes.shape)}, but its code_dim is {self.code_dim}")
        if ids.numel() != batch * positions * self.groups or ids.is_floating_point():
            expected = f"integers [{batch}, {positions}], or with model.codes_per_patch as a third axis"
            raise UserError(f"{self.name}: the ids are {ids.dtype} {list(ids.shape)}; expected {expected}")
        if not self.is_checked and not ids.is_meta:  # The check waits for the device, so it is made only once.
            if ids.min() < 0 or ids.max() >= self.size:
                raise UserError(
                    f"{self.name}: its ids reach {ids.min()} to {ids.max()}, but model.codebook_size={self.size}"
                )
            self.is_checked = True
        loss = losses[0].sum() if losses else codes.new_zeros(())
        return Quantized(codes, ids.reshape(batch, -1).long(), codes, loss, None)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.own.lookup(ids if self.groups == 1 else ids.unflatten(1, (-1, self.groups)))  # type: ignore[no-any-return]


AnyQuantizer = Quantizer | FiniteScalarQuantizer | BinaryQuantizer | ResidualQuantizer | OwnQuantizer


def make_quantizer(config: TokenizerConfig, dim: int) -> AnyQuantizer:
    """Return the quantizer of the visual tokens, for encoder outputs of the width `dim`."""
    size, groups = config.codebook_size, config.codes_per_patch
    match config.quantizer:
        case "vq":
            return Quantizer(dim, config.code_dim, size, config.commitment)
        case "fsq":
            return FiniteScalarQuantizer(dim, config.levels or _levels_for(size), groups)
        case "bsq":
            return BinaryQuantizer(dim, int(math.log2(size)), groups, config.entropy_weight)
        case "residual":
            return ResidualQuantizer(dim, config.code_dim, size, groups, config.commitment)
    return OwnQuantizer(config, dim)


def _levels_for(size: int) -> list[int]:
    """Split a power of two into entries of 4 levels, and one of 8 if the number of bits is odd."""
    bits = int(math.log2(size))
    if bits % 2 == 0:
        return [4] * (bits // 2)
    return [8, *[4] * (bits // 2 - 1)] if bits > 1 else [2]
