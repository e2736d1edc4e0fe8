"""The config of the networks. Sequence lengths, channels and the number of classes come from the data."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from trainkeel.config import at_least, fixed, require, within

QUANTIZERS = ("vq", "fsq", "bsq", "residual")


@dataclass(frozen=True, kw_only=True)
class BlocksConfig:
    """The keys that every transformer has."""

    layers: int = fixed(4, minimum=1)  # The number of transformer blocks.
    dim: int = fixed(256, minimum=2)  # The width, which must be a multiple of twice the number of heads.
    heads: int = fixed(4, minimum=1)  # The number of attention heads.
    mlp_ratio: str = fixed("8/3")  # The feed-forward width divided by dim, as a fraction or a decimal.
    # How RoPE splits a head among row, column and index: three even numbers that add up to the head size.
    rope_axes: tuple[int, int, int] | Literal["auto"] = fixed("auto")
    token_theta: float = fixed(10000.0, minimum=1)  # The RoPE base for latent tokens, and for the prior's tokens.
    dropout: float = within(0.0, 0, 1)  # The dropout after attention and after the feed-forward layer.
    embedding_dropout: float = within(0.0, 0, 1)  # The dropout on the inputs and on the condition.
    attention_dropout: float = within(0.0, 0, 1)  # The dropout on the attention weights.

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
    """The size of one of a tokenizer's transformers. The config page describes each key."""

    patch_theta: float = fixed(2000.0, minimum=1)  # The RoPE base for patches.


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The variant and size of a tokenizer: the `model.` keys of `train`."""

    # 2d has one token for each patch, and 1d has a sequence of latent tokens. prologue puts prologue tokens before
    # those of the patches, and post adds such a prologue to a trained 2d tokenizer.
    variant: Literal["2d", "1d", "prologue", "post"] = fixed("2d")
    # The kind of encoder and decoder. convolution needs the 2d variant, and reads only their layers and dim.
    network: Literal["transformer", "convolution"] = fixed("transformer")
    patch_size: int = fixed(4, minimum=1)  # The side of a patch, in pixels.
    quantizer: str = fixed("vq")  # The quantizer of the visual tokens: vq, fsq, bsq, residual or module:factory.
    # The number of tokens for each patch or latent: the depth of residual, or the groups of fsq and bsq.
    codes_per_patch: int = fixed(1, minimum=1)
    # The levels of each entry of an fsq code. Their product is codebook_size. null splits a power of two into 4s.
    levels: tuple[int, ...] | None = fixed(None, minimum=2)
    entropy_weight: float = at_least(0.01, 0)  # The weight of bsq's reward for using all codes equally.
    codebook_size: int = fixed(256, minimum=2)  # The number of codes for visual tokens (Kv).
    code_dim: int = fixed(8, minimum=1)  # The width of a visual code (z), for vq and residual.
    latent_tokens: int = fixed(16, minimum=1)  # The number of tokens of the 1d variant, or of the prologue (Z).
    prologue_codebook_size: int = fixed(1024, minimum=2)  # The number of codes for prologue tokens (Ks).
    prologue_code_dim: int | None = fixed(None, minimum=1)  # The width of a prologue code. null means code_dim.
    # The temperature of the softmax through which the prologue gets its gradient.
    prologue_temperature: float = at_least(0.1, 1e-6)
    commitment: float = at_least(0.25, 0)  # The weight β of the commitment term in the quantizer's loss.
    # What the adaptive norms are given. label is the image's class, and constant is always the null class. none uses
    # plain norms and no gates.
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)  # The width of the condition's embedding.
    encoder: TransformerConfig = TransformerConfig()
    decoder: TransformerConfig = TransformerConfig()
    prologue_encoder: TransformerConfig = TransformerConfig()  # Only the post variant has this network.

    def __post_init__(self) -> None:
        kind, size = self.quantizer, self.codebook_size
        require(kind in QUANTIZERS or ":" in kind, "quantizer", f"expected {', '.join(QUANTIZERS)} or module:factory")
        require(kind != "vq" or self.codes_per_patch == 1, "codes_per_patch", "vq has one; try quantizer=residual")
        if self.levels is not None:
            require(kind == "fsq", "levels", f"only fsq has levels, and the quantizer is {kind}")
            product = math.prod(self.levels)
            require(product == size, "levels", f"they make {product} codes, so set model.codebook_size={product}")
        elif kind in ("fsq", "bsq"):
            require(size.bit_count() == 1, "codebook_size", f"{kind} needs a power of two, got {size}")
        if self.network == "convolution":
            require(self.variant == "2d", "network", f"convolution needs the variant 2d, not {self.variant}")
            require(self.condition == "none", "network", "convolution takes no model.condition")

    @property
    def has_prologue(self) -> bool:
        return self.variant in ("prologue", "post")


@dataclass(frozen=True, kw_only=True)
class PriorConfig(BlocksConfig):
    """The size of a prior: the `model.` keys of `train-prior`, and the `prior.` keys of `train`."""

    mlp_ratio: str = fixed("11/4")
    # What the adaptive norms are given. With label, the class enters through them, as in DiT. Otherwise it is the first
    # input, as in LlamaGen.
    condition: Literal["label", "constant", "none"] = fixed("none")
    condition_dim: int = fixed(32, minimum=1)  # The width of the condition's embedding.
    # Whether each class has a first input of its own. auto means yes, unless condition is label.
    class_token: bool | Literal["auto"] = fixed("auto")
    separator: bool = fixed(True)  # Whether a separator token stands between the prologue and the visual tokens.
    tied_embedding: bool = fixed(False)  # Whether the input embedding also serves as the output layer.
