"""The sizes of the networks. Lengths, channels and class counts follow from the data."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from trainkeel.config import at_least, fixed, require, within


@dataclass(frozen=True)
class TransformerConfig:
    layers: int = fixed(4, minimum=1)
    dim: int = fixed(256, minimum=2)
    heads: int = fixed(4, minimum=1)
    mlp_ratio: str = fixed("8/3")  # Hidden width over dim; a fraction or a decimal.
    rope_axes: tuple[int, int, int] | Literal["auto"] = fixed("auto")  # How a head is split over the position triple.
    patch_theta: float = fixed(2000.0, minimum=1)  # RoPE base of patches.
    token_theta: float = fixed(10000.0, minimum=1)  # RoPE base of latent tokens, and of the prior.
    dropout: float = within(0.0, 0, 1)  # After attention and the feed-forward layer.
    embedding_dropout: float = within(0.0, 0, 1)  # On the inputs and the condition.
    attention_dropout: float = within(0.0, 0, 1)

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


@dataclass(frozen=True)
class TokenizerConfig:
    variant: Literal["2d", "1d", "prologue", "post"] = fixed("2d")
    patch_size: int = fixed(4, minimum=1)
    codebook_size: int = fixed(256, minimum=2)  # Kv
    code_dim: int = fixed(8, minimum=1)  # z
    latent_tokens: int = fixed(16, minimum=1)  # Z: the tokens of 1d, or the prologue's.
    prologue_codebook_size: int = fixed(1024, minimum=2)  # Ks
    prologue_code_dim: int | None = fixed(None, minimum=1)  # null: the same as code_dim.
    prologue_temperature: float = at_least(0.1, 1e-6)  # τ of the softmax that carries the prologue's gradient.
    commitment: float = at_least(0.25, 0)  # β of the quantizer's loss.
    # What the adaptive norms see: the image's class, always the null class, or nothing (plain norms, no gates).
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)
    encoder: TransformerConfig = TransformerConfig()
    decoder: TransformerConfig = TransformerConfig()
    prologue_encoder: TransformerConfig = TransformerConfig()  # Of the variant post only.

    @property
    def has_prologue(self) -> bool:
        return self.variant in ("prologue", "post")


@dataclass(frozen=True)
class PriorConfig(TransformerConfig):
    mlp_ratio: str = fixed("11/4")
    # As the tokenizer's. With `label` the class enters through the norms (DiT), else as the first input (LlamaGen).
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)
    class_token: bool | Literal["auto"] = fixed("auto")  # One first input per class; auto: unless condition is label.
    separator: bool = fixed(True)  # An id of its own between prologue and visual tokens.
    tied_embedding: bool = fixed(False)
