"""How tokens are ordered and numbered.

A *token row* is what files, `encode` and `sample` hold: Z prologue ids and then N visual ids, both counted from 0.
A *sequence* is what the prior reads. There the visual ids are 0..Kv−1, the prologue ids are Kv..Kv+Ks−1, and the
separator between the two parts is Kv+Ks.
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
    """The lengths and codebook sizes of a tokenizer's tokens.

    Args:
        visual_length: The number of visual tokens of an image (N).
        visual_codes: The size of their codebook (Kv).
        prologue_length: The number of prologue tokens, which come first (Z).
        prologue_codes: The size of their codebook (Ks).

    Example:
        >>> TokenLayout.of(TokenizerConfig(patch_size=4), (1, 28, 28)).length
        49
    """

    visual_length: int
    visual_codes: int
    prologue_length: int = 0
    prologue_codes: int = 0

    @classmethod
    def of(cls, config: TokenizerConfig, shape: tuple[int, int, int]) -> Self:
        """Work out the layout of a tokenizer's tokens.

        Args:
            config: The tokenizer's config.
            shape: The shape of an image, (C, H, W).

        Returns:
            The layout.

        Raises:
            UserError: If the patch size does not divide the image, or the image has more than 16,384 patches.
        """
        _, height, width = shape
        p = config.patch_size
        size = f"data.image_size {height}×{width}"
        if height % p or width % p:
            raise UserError(f"model.patch_size={p} does not divide {size}")
        patches = height * width // p**2
        if patches > MAX_PATCHES:
            raise UserError(f"{size} makes {patches:,} patches of model.patch_size={p}; the limit is {MAX_PATCHES:,}")
        length = (config.latent_tokens if config.variant == "1d" else patches) * config.codes_per_patch
        if config.has_prologue:
            return cls(length, config.codebook_size, config.latent_tokens, config.prologue_codebook_size)
        return cls(length, config.codebook_size)

    @property
    def length(self) -> int:
        """The number of tokens in a row (L)."""
        return self.prologue_length + self.visual_length

    def check(self, tokens: Tensor, what: str = "tokens", whole: bool = True) -> None:
        """Check that some tokens fit this layout.

        Args:
            tokens: Token rows, [B, L].
            what: What an error message calls them.
            whole: Whether the rows must be complete. If False, their first columns are enough.

        Raises:
            UserError: If the shape is wrong, or an id lies outside its codebook.
        """
        if tokens.ndim != 2 or tokens.shape[1] > self.length or (whole and tokens.shape[1] < self.length):
            raise UserError(f"{what}: expected rows of {self.length} tokens, got the shape {list(tokens.shape)}")
        if tokens.is_meta:
            return
        in_prologue = torch.arange(tokens.shape[1], device=tokens.device) < self.prologue_length
        codes = torch.where(in_prologue, self.prologue_codes, self.visual_codes)
        outside = ((tokens < 0) | (tokens >= codes)).nonzero()
        if len(outside):
            row, column = outside[0].tolist()
            found, last = int(tokens[row, column]), int(codes[column]) - 1
            raise UserError(f"{what}: id {found} at position {column} is outside the codebook, 0..{last}")
