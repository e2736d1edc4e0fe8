"""The config keys of the networks. Those of NVAE and NCSN++ have the original's names."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainkeel.commands import PYTHON_OBJECT, is_factory
from trainkeel.config import require, within
from trainkeel.errors import suggestion

Decoder = Literal["bin", "normal", "dl", "dml"]
Arch = Literal["res_mbconv", "res_bnswish", "res_bnswish2", "res_mbconv_attn", "res_mbconv_attn_half"]
MAX_WIDTH = 2**14
MAX_DEPTH = 64


def _require_known(name: str, known: tuple[str, ...], kwargs: dict[str, Any]) -> None:
    """Require a built-in backbone or a user's own, and allow `kwargs` only for the latter."""
    own = name == PYTHON_OBJECT or is_factory(name)
    expected = f"expected {', '.join(known)} or module:factory"
    require(own or name in known, "backbone", f"{expected}; {suggestion(name, known)}")
    require(own or not kwargs, "kwargs", f"only a module:factory takes them, and backbone is {name}")


@dataclass(frozen=True, kw_only=True)
class LightConfig:
    # The widths of the convolutions, each of which halves the image.
    channels: tuple[int, ...] = within((), 1, MAX_WIDTH)
    hidden: tuple[int, ...] = within((512, 512), 1, MAX_WIDTH)  # The widths of the dense layers after them.
    latents: int = within(32, 1, MAX_WIDTH)  # The size of the latent vector.
    # Whether 3 × 3 convolutions replace the dense layers. There is then a latent vector at each position that the
    # halvings leave, and the model takes pictures of any size.
    convolutional: bool = False


@dataclass(frozen=True, kw_only=True)
class NVAEConfig:
    # The kind of residual cell. The two with attn in their names build the same network as res_mbconv.
    arch_instance: Arch = "res_mbconv"
    use_se: bool = True  # Whether each cell has squeeze and excitation.
    num_channels_enc: int = within(32, 1, MAX_WIDTH)  # The encoder's width, before channel_mult.
    num_channels_dec: int = within(32, 1, MAX_WIDTH)  # The decoder's width, before channel_mult.
    # The factor on the widths after the image has been halved 0, 1, ... times.
    channel_mult: tuple[int, ...] = within((1, 2), 1, MAX_DEPTH)
    # The number of blocks that halve the image before the first latent scale. As many blocks double it at the end.
    num_preprocess_blocks: int = within(1, 0, 12)
    num_preprocess_cells: int = within(2, 1, MAX_DEPTH)  # The number of cells in each block that halves the image.
    num_postprocess_cells: int = within(2, 1, MAX_DEPTH)  # The number of cells in each block that doubles the image.
    # The number of latent scales. Each one after the first halves the image again.
    num_latent_scales: int = within(1, 1, 12)
    num_groups_per_scale: int = within(2, 1, MAX_DEPTH)  # The number of latent groups at each scale.
    num_latent_per_group: int = within(20, 1, MAX_WIDTH)  # The number of channels in a group.
    num_cell_per_cond_enc: int = within(1, 0, MAX_DEPTH)  # The number of encoder cells for each group.
    num_cell_per_cond_dec: int = within(1, 0, MAX_DEPTH)  # The number of decoder cells for each group.
    num_nf: int = within(0, 0, MAX_DEPTH)  # The number of normalising flows for each group.
    progressive_input_vae: Literal["none", "input_skip"] = "none"  # input_skip adds a shortcut to each coarser scale.

    @property
    def halvings(self) -> int:
        return self.num_preprocess_blocks + self.num_latent_scales - 1

    def __post_init__(self) -> None:
        needed = f"the blocks and scales halve the image {self.halvings} times, so it needs {self.halvings + 1} entries"
        require(len(self.channel_mult) > self.halvings, "channel_mult", needed)
        narrowest = self.num_channels_enc * min(self.channel_mult[1 : self.halvings + 1], default=4)
        require(narrowest >= 4, "num_channels_enc", "a cell that halves the image needs at least 4 channels")


@dataclass(frozen=True, kw_only=True)
class VAEConfig:
    backbone: str = "light"  # light, nvae, or a module:factory that returns (encoder, decoder).
    kwargs: dict[str, Any] = field(default_factory=dict)  # The keyword arguments of that factory.
    # The distribution of pixels: Bernoulli, normal, a discretised logistic, or a mixture of those logistics. auto is
    # bin for grey pictures, which it binarises; dl for colour, or dml with nvae; and normal for scientific images.
    decoder_dist: Decoder | Literal["auto"] = "auto"
    num_x_bits: int = within(8, 1, 8)  # The bit depth that dl and dml model.
    padding: int = within(0, 0, 1024)  # The width of a black border around each image, which is not scored.
    log_sig_q_scale: float = within(5.0, 0.01, 30)  # The posterior's ln σ is soft-clamped to ± this value.
    light: LightConfig = LightConfig()
    nvae: NVAEConfig = NVAEConfig()

    def __post_init__(self) -> None:
        _require_known(self.backbone, ("light", "nvae"), self.kwargs)


@dataclass(frozen=True, kw_only=True)
class PriorConfig:
    backbone: str = "mlp"  # mlp, ncsnpp, or a module:factory that returns a network of (z, t).
    kwargs: dict[str, Any] = field(default_factory=dict)  # The keyword arguments of that factory.
    # What the prior is conditioned on: nothing, each example's class, or its vector in conditions.source.
    conditioning: Literal["none", "class", "vector"] = "none"
    num_channels: int = within(256, 4, MAX_WIDTH)  # The network's width.
    num_blocks: int = within(3, 1, MAX_DEPTH)  # The number of blocks in the MLP, or at each level of NCSN++.
    # The factor on the width at each level of NCSN++. It has attention where the side is 16, and in the middle.
    channel_mult: tuple[int, ...] = within((1, 1), 1, MAX_DEPTH)
    fir: bool = False  # Whether NCSN++ resamples with the filter [1, 3, 3, 1].
    dropout: float = within(0.0, 0, 0.99)  # The dropout probability in each block.
    embedding_type: Literal["positional", "fourier"] = "positional"  # How the time t is embedded.
    embedding_dim: int = within(32, 2, MAX_WIDTH)  # The size of the time embedding.
    embedding_scale: float = within(100.0, 0, 1e6)  # A factor on the embedding's frequencies.
    # Whether to mix the network's output with the exact prediction for N(0, 1). The network's weight is the sigmoid of
    # a learned logit for each channel.
    mixed_prediction: bool = True
    # The initial value of that logit. ncsnpp's output starts at 0, so give it a negative one.
    mixing_logit_init: float = 0.0

    def __post_init__(self) -> None:
        _require_known(self.backbone, ("mlp", "ncsnpp"), self.kwargs)
        require(1 <= len(self.channel_mult) <= 12, "channel_mult", "expected 1 to 12 levels")
        even = self.embedding_type == "positional" or self.embedding_dim % 2 == 0
        require(even, "embedding_dim", "a Fourier embedding needs an even size")
