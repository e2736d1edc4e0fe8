"""What defines an agent. The defaults are the published ones."""

import re
from dataclasses import dataclass
from typing import Literal

from trainkeel.config import at_least, fixed, require, within

# deter, hidden and units, discrete and depth; named for their number of weights.
SIZES = {
    "1M": (512, 64, 4),
    "12M": (2048, 256, 16),
    "25M": (3072, 384, 24),
    "50M": (4096, 512, 32),
    "100M": (6144, 768, 48),
    "200M": (8192, 1024, 64),
    "400M": (12288, 1536, 96),
}
Size = Literal["1M", "12M", "25M", "50M", "100M", "200M", "400M"]


def _require_pattern(pattern: str | None, field: str) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        require(False, field, f"{pattern!r} is not a regular expression ({error.msg})")


@dataclass(frozen=True)
class CoderConfig:
    mlp_keys: str | None = None  # Regular expressions, matched from the start of an observation's name.
    cnn_keys: str | None = None  # null: all for the encoder, and the encoder's for the decoder.
    layers: int = at_least(3, 1)  # Of the MLP.
    units: int | None = at_least(None, 1)  # null: model.units.
    depth: int | None = at_least(None, 1)  # null: model.depth.
    mults: tuple[int, ...] = at_least((2, 3, 4, 4), 1)  # Channels over depth. Each stage halves the image.
    kernel: int = at_least(5, 1)

    def __post_init__(self) -> None:
        require(self.kernel % 2 == 1, "kernel", f"must be odd, got {self.kernel}")
        require(len(self.mults) > 0, "mults", "needs at least one stage")
        _require_pattern(self.mlp_keys, "mlp_keys")
        _require_pattern(self.cnn_keys, "cnn_keys")


@dataclass(frozen=True)
class DecoderConfig(CoderConfig):
    bspace: int = at_least(8, 1)  # Blocks of the layer from h to the first grid.


@dataclass(frozen=True)
class HeadConfig:
    layers: int = at_least(1, 1)
    units: int | None = at_least(None, 1)  # null: model.units.
    outscale: float = at_least(1.0, 0)  # Multiplies the initial weights of the last layer.


@dataclass(frozen=True)
class TwoHotConfig(HeadConfig):
    outscale: float = at_least(0.0, 0)
    bins: int = at_least(255, 3)
    limit: float = within(20.0, 0.1, 80)  # The outermost bins are at ±symexp(limit).


@dataclass(frozen=True)
class ActorConfig(HeadConfig):
    layers: int = at_least(3, 1)
    outscale: float = at_least(0.01, 0)
    min_std: float = at_least(0.1, 1e-6)
    max_std: float = at_least(1.0, 1e-6)
    unimix: float = within(0.01, 0, 1)

    def __post_init__(self) -> None:
        require(self.min_std <= self.max_std, "min_std", f"is above max_std={self.max_std}")


@dataclass(frozen=True)
class ModelConfig:
    rep_loss: Literal["dreamer", "r2dreamer", "infonce", "dreamerpro"] = "dreamer"
    size: Size = "12M"  # Gives those of the next five that are null.
    deter: int | None = at_least(None, 1)  # D
    hidden: int | None = at_least(None, 1)  # U
    units: int | None = at_least(None, 1)
    discrete: int | None = within(None, 2, 256)  # K; replay stores a class in a byte.
    depth: int | None = at_least(None, 1)
    stoch: int = at_least(32, 1)  # S
    blocks: int = at_least(8, 1)  # G
    unimix: float = within(0.01, 0, 1)
    dyn_layers: int = at_least(1, 1)
    obs_layers: int = at_least(1, 1)
    img_layers: int = at_least(2, 1)
    prototypes: int = at_least(2500, 2)  # These two are for dreamerpro.
    prototype_dim: int = at_least(32, 1)
    flatten_keys: str | None = None  # Observations that are vectors, although they have the shape of an image.
    encoder: CoderConfig = CoderConfig()
    decoder: DecoderConfig = DecoderConfig()
    reward: TwoHotConfig = TwoHotConfig()
    cont: HeadConfig = HeadConfig()
    actor: ActorConfig = ActorConfig()
    critic: TwoHotConfig = TwoHotConfig(layers=3)

    def __post_init__(self) -> None:
        require(self.D % self.blocks == 0, "blocks", f"{self.blocks} does not divide deter={self.D}")
        _require_pattern(self.flatten_keys, "flatten_keys")

    @property
    def D(self) -> int:
        return self.deter or SIZES[self.size][0]

    @property
    def U(self) -> int:
        return self.hidden or SIZES[self.size][1]

    @property
    def K(self) -> int:
        return self.discrete or SIZES[self.size][2]

    @property
    def features(self) -> int:
        """The width of f = [flat z, h]."""
        return self.stoch * self.K + self.D

    def units_of(self, part: CoderConfig | HeadConfig) -> int:
        return part.units or self.units or SIZES[self.size][1]

    def channels_of(self, part: CoderConfig) -> list[int]:
        return [(part.depth or self.depth or SIZES[self.size][2]) * mult for mult in part.mults]


@dataclass(frozen=True)
class Scales:
    dyn: float = at_least(1.0, 0)
    rep: float = at_least(0.1, 0)
    rew: float = at_least(1.0, 0)
    con: float = at_least(1.0, 0)
    recon: float = at_least(1.0, 0)  # Of each decoded observation.
    barlow: float = at_least(0.05, 0)
    infonce: float = at_least(1.0, 0)
    swav: float = at_least(1.0, 0)
    temp: float = at_least(1.0, 0)
    norm: float = at_least(1.0, 0)
    policy: float = at_least(1.0, 0)
    value: float = at_least(1.0, 0)
    repval: float = at_least(0.3, 0)


@dataclass(frozen=True)
class PrototypeConfig:
    skip: int = at_least(1, 0)  # The first steps of a window, which are left out of swav and temp.
    temperature: float = at_least(0.1, 1e-6)
    sinkhorn_eps: float = at_least(0.05, 1e-6)
    sinkhorn_iters: int = at_least(3, 1)
    shift: int = at_least(3, 0)  # The largest, in pixels.
    slow_rate: float = within(0.05, 0, 1)
    slow_every: int = at_least(1, 1)
    freeze: int = at_least(10_000, 0)  # The first update that changes the prototypes.


@dataclass(frozen=True)
class LossConfig:
    scales: Scales = Scales()
    kl_free: float = at_least(1.0, 0)
    imag_horizon: int = at_least(15, 1)  # H
    horizon: float = at_least(333.0, 1)  # γ = 1 − 1/horizon
    lamb: float = within(0.95, 0, 1)
    entropy: float = at_least(3e-4, 0)
    barlow_lambda: float = at_least(5e-4, 0)
    slow_rate: float = within(0.02, 0, 1)  # Of the slow critic.
    slow_every: int = at_least(1, 1)
    pro: PrototypeConfig = PrototypeConfig()


@dataclass(frozen=True)
class OptimizerConfig:
    lr: float = at_least(4e-5, 1e-12)
    warmup: int = at_least(1000, 0)
    betas: tuple[float, float] = within((0.9, 0.999), 0, 0.999999)
    eps: float = at_least(1e-20, 1e-30)
    agc: float = at_least(0.3, 1e-6)  # A gradient's norm is at most this share of its weight's,
    agc_floor: float = at_least(1e-3, 1e-12)  # which counts as at least this.


@dataclass(frozen=True)
class AgentConfig:
    model: ModelConfig = fixed(ModelConfig())
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
