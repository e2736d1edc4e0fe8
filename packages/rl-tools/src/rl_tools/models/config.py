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


@dataclass(frozen=True, kw_only=True)
class CoderConfig:
    # A regular expression, matched from the start of a name, for the vector observations to use. null: all for the
    # encoder, and the encoder's for the decoder.
    mlp_keys: str | None = None
    cnn_keys: str | None = None  # As mlp_keys, for images.
    layers: int = at_least(3, 1)  # Of the MLP.
    units: int | None = at_least(None, 1)  # The MLP's width; null: model.units.
    depth: int | None = at_least(None, 1)  # The unit of the convolutions' channels; null: model.depth.
    mults: tuple[int, ...] = at_least((2, 3, 4, 4), 1)  # Channels over depth. Each stage halves the image.
    kernel: int = at_least(5, 1)  # The side of a convolution's kernel, an odd number.

    def __post_init__(self) -> None:
        require(self.kernel % 2 == 1, "kernel", f"must be odd, got {self.kernel}")
        require(len(self.mults) > 0, "mults", "needs at least one stage")
        _require_pattern(self.mlp_keys, "mlp_keys")
        _require_pattern(self.cnn_keys, "cnn_keys")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(CoderConfig):
    bspace: int = at_least(8, 1)  # Blocks of the layer from h to the first grid.


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    layers: int = at_least(1, 1)  # Hidden layers.
    units: int | None = at_least(None, 1)  # Their width; null: model.units.
    outscale: float = at_least(1.0, 0)  # Multiplies the initial weights of the last layer.


@dataclass(frozen=True, kw_only=True)
class TwoHotConfig(HeadConfig):
    outscale: float = at_least(0.0, 0)
    bins: int = at_least(255, 3)  # Of the two-hot output.
    limit: float = within(20.0, 0.1, 80)  # The outermost bins are at ±symexp(limit).


@dataclass(frozen=True, kw_only=True)
class ActorConfig(HeadConfig):
    layers: int = at_least(3, 1)
    outscale: float = at_least(0.01, 0)
    min_std: float = at_least(0.1, 1e-6)  # The least standard deviation of a continuous action.
    max_std: float = at_least(1.0, 1e-6)  # Its largest.
    unimix: float = within(0.01, 0, 1)  # The uniform share in the draw of a discrete action.

    def __post_init__(self) -> None:
        require(self.min_std <= self.max_std, "min_std", f"is above max_std={self.max_std}")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # What shapes the latent state, besides reward and dynamics.
    rep_loss: Literal["dreamer", "r2dreamer", "infonce", "dreamerpro"] = "dreamer"
    size: Size = "12M"  # Gives those of deter, hidden, units, discrete and depth that are null.
    deter: int | None = at_least(None, 1)  # D: the width of the recurrent state.
    hidden: int | None = at_least(None, 1)  # U: the width of the RSSM's layers.
    units: int | None = at_least(None, 1)  # The width of all other MLPs.
    discrete: int | None = within(None, 2, 256)  # K: the classes of a latent; replay stores one in a byte.
    depth: int | None = at_least(None, 1)  # The unit of the convolutions' channels.
    stoch: int = at_least(32, 1)  # S: the categorical latents.
    blocks: int = at_least(8, 1)  # G: the blocks of the GRU. It must divide deter.
    unimix: float = within(0.01, 0, 1)  # The uniform share in the draw of a latent.
    dyn_layers: int = at_least(1, 1)  # Layers before the GRU.
    obs_layers: int = at_least(1, 1)  # Layers of the posterior.
    img_layers: int = at_least(2, 1)  # Layers of the prior.
    prototypes: int = at_least(2500, 2)  # How many dreamerpro has.
    prototype_dim: int = at_least(32, 1)  # The width of each.
    # A regular expression for observations that are vectors, although they have the shape of an image.
    flatten_keys: str | None = None
    encoder: CoderConfig = CoderConfig()
    decoder: DecoderConfig = DecoderConfig()
    reward: TwoHotConfig = TwoHotConfig()
    cont: HeadConfig = HeadConfig()  # Predicts whether the episode goes on.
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


@dataclass(frozen=True, kw_only=True)
class Scales:
    dyn: float = at_least(1.0, 0)  # The KL that trains the prior.
    rep: float = at_least(0.1, 0)  # The KL that trains the posterior.
    rew: float = at_least(1.0, 0)  # Predicting the reward.
    con: float = at_least(1.0, 0)  # Predicting whether the episode goes on.
    recon: float = at_least(1.0, 0)  # Each decoded observation, for dreamer.
    barlow: float = at_least(0.05, 0)  # Barlow Twins, for r2dreamer.
    infonce: float = at_least(1.0, 0)  # The contrastive loss, for infonce.
    swav: float = at_least(1.0, 0)  # For dreamerpro: one view's embedding predicts the other's prototypes.
    temp: float = at_least(1.0, 0)  # For dreamerpro: the latent state predicts its own view's prototypes.
    norm: float = at_least(1.0, 0)  # For dreamerpro: the projections keep a length of 1.
    policy: float = at_least(1.0, 0)  # The actor's loss.
    value: float = at_least(1.0, 0)  # The critic's loss on imagined returns.
    repval: float = at_least(0.3, 0)  # The critic's loss on replayed rewards.


@dataclass(frozen=True, kw_only=True)
class PrototypeConfig:
    skip: int = at_least(1, 0)  # The first steps of a window, which are left out of swav and temp.
    temperature: float = at_least(0.1, 1e-6)  # Of the softmax over prototypes.
    sinkhorn_eps: float = at_least(0.05, 1e-6)  # The temperature of the targets' assignment.
    sinkhorn_iters: int = at_least(3, 1)  # The rounds that balance it.
    shift: int = at_least(3, 0)  # The largest shift of a view, in pixels.
    slow_rate: float = within(0.05, 0, 1)  # How far the slow encoder moves towards the encoder.
    slow_every: int = at_least(1, 1)  # Updates between those moves.
    freeze: int = at_least(10_000, 0)  # The first update that changes the prototypes.


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    scales: Scales = Scales()  # The weight of each term.
    kl_free: float = at_least(1.0, 0)  # Nats of KL that cost nothing.
    imag_horizon: int = at_least(15, 1)  # H: the steps of an imagined rollout.
    horizon: float = at_least(333.0, 1)  # The discount is γ = 1 − 1/horizon.
    lamb: float = within(0.95, 0, 1)  # The λ of the returns.
    entropy: float = at_least(3e-4, 0)  # The weight of the actor's entropy bonus.
    barlow_lambda: float = at_least(5e-4, 0)  # The weight of Barlow Twins' off-diagonal terms.
    slow_rate: float = within(0.02, 0, 1)  # How far the slow critic moves towards the critic.
    slow_every: int = at_least(1, 1)  # Updates between those moves.
    pro: PrototypeConfig = PrototypeConfig()  # For dreamerpro.


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    lr: float = at_least(4e-5, 1e-12)  # LaProp's rate.
    warmup: int = at_least(1000, 0)  # Updates in which it rises from 0.
    betas: tuple[float, float] = within((0.9, 0.999), 0, 0.999999)  # The decay of LaProp's two moments.
    eps: float = at_least(1e-20, 1e-30)  # Added to its denominator.
    agc: float = at_least(0.3, 1e-6)  # A tensor's gradient is clipped to agc · max(agc_floor, the tensor's norm).
    agc_floor: float = at_least(1e-3, 1e-12)  # The least that a tensor's norm counts as.


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    model: ModelConfig = fixed(ModelConfig())
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    cuda_graph: bool = False  # On CUDA, replay the posterior loop and the rollout as graphs. Not yet run on a GPU.
