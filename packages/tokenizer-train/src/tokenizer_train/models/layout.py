"""How tokens are numbered.

In a *token row* (files, `encode`, `sample`) Z prologue ids and then N visual ids both count from 0.
In the prior's *sequence* visual ids are 0..Kv−1, prologue ids Kv..Kv+Ks−1, and the separator between them is Kv+Ks.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tokenizer_train.models.config import TokenizerConfig
from trainkeel.errors import UserError

MAX_PATCHES = 2**14


@dataclass(frozen=True)
class TokenLayout:
    visual_length: int  # N
    visual_codes: int  # Kv
    prologue_length: int = 0  # Z
    prologue_codes: int = 0  # Ks

    @classmethod
    def of(cls, config: TokenizerConfig, shape: tuple[int, int, int]) -> Self:
        """The layout that a tokenizer gives images of `shape` (C, H, W)."""
        (_, height, width), p = shape, config.patch_size
        size = f"data.image_size {height}×{width}"
        if height % p or width % p:
            raise UserError(f"model.patch_size={p} does not divide {size}")
        if (patches := height * width // p**2) > MAX_PATCHES:
            raise UserError(f"{size} makes {patches:,} patches of model.patch_size={p}; the limit is {MAX_PATCHES:,}")
        prologue = (config.latent_tokens, config.prologue_codebook_size) if config.has_prologue else ()
        return cls(config.latent_tokens if config.variant == "1d" else patches, config.codebook_size, *prologue)

    @property
    def length(self) -> int:
        return self.prologue_length + self.visual_length

    def check(self, tokens: Tensor, what: str = "tokens", whole: bool = True) -> None:
        """Refuse rows [B, L] that are not tokens of this layout, or with `whole` off, not the start of such."""
        if tokens.ndim != 2 or tokens.shape[1] > self.length or (whole and tokens.shape[1] < self.length):
            raise UserError(f"{what}: expected rows of {self.length} tokens, got the shape {list(tokens.shape)}")
        if tokens.is_meta:
            return
        in_prologue = torch.arange(tokens.shape[1], device=tokens.device) < self.prologue_length
        codes = torch.where(in_prologue, self.prologue_codes, self.visual_codes)
        for row, column in ((tokens < 0) | (tokens >= codes)).nonzero()[:1].tolist():
            found, last = int(tokens[row, column]), int(codes[column]) - 1
            raise UserError(f"{what}: id {found} at position {column} is outside the codebook, 0..{last}")
