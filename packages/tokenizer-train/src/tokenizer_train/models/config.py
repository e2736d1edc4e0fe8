"""The sizes of the networks. Lengths, channels and class counts follow from the data."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from trainkeel.config import at_least, fixed, require, within


@dataclass(frozen=True, kw_only=True)
class BlocksConfig:
    layers: int = fixed(4, minimum=1)  # Transformer blocks.
    dim: int = fixed(256, minimum=2)  # Their width, a multiple of twice the heads.
    heads: int = fixed(4, minimum=1)  # Of attention.
    mlp_ratio: str = fixed("8/3")  # Hidden width over dim; a fraction or a decimal.
    # How a head is split over row, column and index: three even numbers that add up to its size.
    rope_axes: tuple[int, int, int] | Literal["auto"] = fixed("auto")
    token_theta: float = fixed(10000.0, minimum=1)  # RoPE base of latent tokens, and of the prior.
    dropout: float = within(0.0, 0, 1)  # After attention and the feed-forward layer.
    embedding_dropout: float = within(0.0, 0, 1)  # On the inputs and the condition.
    attention_dropout: float = within(0.0, 0, 1)  # On the attention weights.

    def __post_init__(self) -> None:
        require(self.dim % (2 * self.heads) == 0, "dim", f"{self.dim} is not a multiple of twice {self.heads} heads")
        try:
            hidden = self.hidden_dim
        except (ValueError, ZeroDivisionError):
            hidden = 0
        require(hidden > 0, "mlp_ratio", f"expected a positive number such as 8/3, got {self.mlp_ratio!r}")
        if self.rope_axes != "auto":
            fits = sum(self.rope_axes) == self.head_dim and all(n >= 0 and n % 2 == 0 for n in self.rope_axes)
            require(fits, "rope_axes", f"expected three even numbers that add up to the head size, {self.head_dim}")

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def hidden_dim(self) -> int:
        return round(self.dim * Fraction(self.mlp_ratio))


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BlocksConfig):
    patch_theta: float = fixed(2000.0, minimum=1)  # RoPE base of patches.


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    # A token per patch; a sequence of latent tokens; a prologue before the patches' tokens; or a prologue added to a
    # trained 2d tokenizer.
    variant: Literal["2d", "1d", "prologue", "post"] = fixed("2d")
    patch_size: int = fixed(4, minimum=1)  # A patch's side in pixels.
    codebook_size: int = fixed(256, minimum=2)  # Kv: the codes of the visual tokens.
    code_dim: int = fixed(8, minimum=1)  # z: the width of such a code.
    latent_tokens: int = fixed(16, minimum=1)  # Z: the tokens of 1d, or the prologue's.
    prologue_codebook_size: int = fixed(1024, minimum=2)  # Ks: the codes of the prologue.
    prologue_code_dim: int | None = fixed(None, minimum=1)  # Their width; null: the same as code_dim.
    prologue_temperature: float = at_least(0.1, 1e-6)  # τ of the softmax that carries the prologue's gradient.
    commitment: float = at_least(0.25, 0)  # β of the quantizer's loss.
    # What the adaptive norms see: the image's class, always the null class, or nothing (plain norms, no gates).
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)  # The width of the condition's embedding.
    encoder: TransformerConfig = TransformerConfig()
    decoder: TransformerConfig = TransformerConfig()
    prologue_encoder: TransformerConfig = TransformerConfig()  # Of the variant post only.

    @property
    def has_prologue(self) -> bool:
        return self.variant in ("prologue", "post")


@dataclass(frozen=True, kw_only=True)
class PriorConfig(BlocksConfig):
    mlp_ratio: str = fixed("11/4")
    # What the adaptive norms see. With `label` the class enters through them (DiT), else as the first input (LlamaGen).
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)  # The width of the condition's embedding.
    class_token: bool | Literal["auto"] = fixed("auto")  # One first input per class; auto: unless condition is label.
    separator: bool = fixed(True)  # An id of its own between prologue and visual tokens.
    tied_embedding: bool = fixed(False)  # One table for input and output.
