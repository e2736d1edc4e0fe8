"""The config of an agent. The defaults are the published values."""

import re
from dataclasses import dataclass
from typing import Literal

from trainkeel.config import at_least, fixed, require, within

# Each size is named for its number of weights. Its three numbers are deter; hidden and units; discrete and depth.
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
    # A regular expression, matched from the start of a name, that selects the vector observations. With null, the
    # encoder takes all of them, and the decoder takes the encoder's.
    mlp_keys: str | None = None
    cnn_keys: str | None = None  # The same for image observations.
    layers: int = at_least(3, 1)  # The number of layers in the MLP.
    units: int | None = at_least(None, 1)  # The width of the MLP; null means model.units.
    depth: int | None = at_least(None, 1)  # The base number of channels; null means model.depth.
    mults: tuple[int, ...] = at_least((2, 3, 4, 4), 1)  # Each stage's channels, times depth. A stage halves the image.
    kernel: int = at_least(5, 1)  # The side of a convolution's kernel, an odd number.

    def __post_init__(self) -> None:
        require(self.kernel % 2 == 1, "kernel", f"must be odd, got {self.kernel}")
        require(len(self.mults) > 0, "mults", "needs at least one stage")
        _require_pattern(self.mlp_keys, "mlp_keys")
        _require_pattern(self.cnn_keys, "cnn_keys")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(CoderConfig):
    bspace: int = at_least(8, 1)  # The number of blocks in the layer from h to the first feature map.


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    layers: int = at_least(1, 1)  # The number of hidden layers.
    units: int | None = at_least(None, 1)  # Their width; null means model.units.
    outscale: float = at_least(1.0, 0)  # Multiplies the initial weights of the last layer.


@dataclass(frozen=True, kw_only=True)
class TwoHotConfig(HeadConfig):
    outscale: float = at_least(0.0, 0)
    bins: int = at_least(255, 3)  # The number of bins in the two-hot output.
    limit: float = within(20.0, 0.1, 80)  # The outermost bins are at ±symexp(limit).


@dataclass(frozen=True, kw_only=True)
class ActorConfig(HeadConfig):
    layers: int = at_least(3, 1)
    outscale: float = at_least(0.01, 0)
    min_std: float = at_least(0.1, 1e-6)  # The smallest standard deviation of a continuous action.
    max_std: float = at_least(1.0, 1e-6)  # The largest standard deviation of a continuous action.
    unimix: float = within(0.01, 0, 1)  # The share of the uniform distribution in a discrete action's distribution.

    def __post_init__(self) -> None:
        require(self.min_std <= self.max_std, "min_std", f"is above max_std={self.max_std}")


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig:
    members: int = within(3, 2, 64)  # The number of networks.
    layers: int = at_least(2, 1)  # The number of hidden layers in each.
    units: int | None = at_least(None, 1)  # Their width; null means model.units.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # dreamer learns a recurrent latent state from any observations. control takes the observation vector as the state.
    kind: Literal["dreamer", "control"] = "dreamer"
    # The representation loss, which shapes the latent state together with the reward and dynamics losses.
    rep_loss: Literal["dreamer", "r2dreamer", "infonce", "dreamerpro"] = "dreamer"
    size: Size = "12M"  # Sets deter, hidden, units, discrete and depth, wherever they are null.
    deter: int | None = at_least(None, 1)  # D: the width of the recurrent state.
    hidden: int | None = at_least(None, 1)  # U: the width of the RSSM's layers.
    units: int | None = at_least(None, 1)  # The width of all other MLPs.
    discrete: int | None = within(None, 2, 256)  # K: the classes of each latent. The replay stores one in a byte.
    depth: int | None = at_least(None, 1)  # The base number of channels in the convolutions.
    stoch: int = at_least(32, 1)  # S: the number of categorical latents.
    blocks: int = at_least(8, 1)  # G: the number of blocks in the GRU. It must divide deter.
    unimix: float = within(0.01, 0, 1)  # The share of the uniform distribution in a latent's distribution.
    dyn_layers: int = at_least(1, 1)  # The number of layers before the GRU.
    obs_layers: int = at_least(1, 1)  # The number of hidden layers in the posterior.
    img_layers: int = at_least(2, 1)  # The number of hidden layers in the prior.
    prototypes: int = at_least(2500, 2)  # The number of prototypes, for dreamerpro.
    prototype_dim: int = at_least(32, 1)  # The width of each prototype.
    # A regular expression for observations to treat as vectors, although they have the shape of an image.
    flatten_keys: str | None = None
    encoder: CoderConfig = CoderConfig()
    decoder: DecoderConfig = DecoderConfig()
    reward: TwoHotConfig = TwoHotConfig()
    cont: HeadConfig = HeadConfig()  # Predicts whether the episode goes on.
    actor: ActorConfig = ActorConfig()
    critic: TwoHotConfig = TwoHotConfig(layers=3)
    # The world model of control. For dreamer, the networks whose disagreement gives loss.exploration.
    ensemble: EnsembleConfig = EnsembleConfig()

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
        """The width of a state's features: z, flattened, followed by h."""
        return self.stoch * self.K + self.D

    def units_of(self, part: CoderConfig | HeadConfig | EnsembleConfig) -> int:
        return part.units or self.units or SIZES[self.size][1]

    def channels_of(self, part: CoderConfig) -> list[int]:
        return [(part.depth or self.depth or SIZES[self.size][2]) * mult for mult in part.mults]


@dataclass(frozen=True, kw_only=True)
class Scales:
    dyn: float = at_least(1.0, 0)  # The KL that trains the prior.
    rep: float = at_least(0.1, 0)  # The KL that trains the posterior.
    rew: float = at_least(1.0, 0)  # The reward prediction.
    con: float = at_least(1.0, 0)  # The prediction of whether the episode continues.
    recon: float = at_least(1.0, 0)  # The reconstruction of each observation, for dreamer.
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
    skip: int = at_least(1, 0)  # The number of steps at the start of a window that swav and temp leave out.
    temperature: float = at_least(0.1, 1e-6)  # The temperature of the softmax over prototypes.
    sinkhorn_eps: float = at_least(0.05, 1e-6)  # The temperature of the targets' assignment.
    sinkhorn_iters: int = at_least(3, 1)  # The number of Sinkhorn iterations that balance the assignment.
    shift: int = at_least(3, 0)  # The largest shift of a view, in pixels.
    slow_rate: float = within(0.05, 0, 1)  # How far the slow encoder moves towards the encoder.
    slow_every: int = at_least(1, 1)  # The number of updates between those moves.
    freeze: int = at_least(10_000, 0)  # The first update that changes the prototypes.


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    scales: Scales = Scales()  # The weight of each term.
    kl_free: float = at_least(1.0, 0)  # Free nats: a KL below this value gives no gradient.
    imag_horizon: int = at_least(15, 1)  # H: the number of steps in an imagined rollout.
    horizon: float = at_least(333.0, 1)  # The discount is γ = 1 − 1/horizon.
    lamb: float = within(0.95, 0, 1)  # The λ of the returns.
    entropy: float = at_least(3e-4, 0)  # The weight of the actor's entropy bonus.
    barlow_lambda: float = at_least(5e-4, 0)  # The weight of Barlow Twins' off-diagonal terms.
    slow_rate: float = within(0.02, 0, 1)  # How far the slow critic moves towards the critic.
    slow_every: int = at_least(1, 1)  # The number of updates between those moves.
    pro: PrototypeConfig = PrototypeConfig()  # The settings of dreamerpro's losses.
    # The weight of a bonus for steps whose outcome the world model is unsure of. A negative weight avoids them.
    exploration: float = fixed(0.0)
    cloning: float = at_least(1.0, 0)  # The weight with which the actor imitates the actions in data.source.
    # For control: the share of a batch in which the critic learns from imagined steps instead of real ones.
    imagined_share: float = within(0.0, 0, 1)
    target_entropy: float = within(-0.5, -4, 0.6)  # For control: the actor's entropy in each continuous entry, in nats.
    # For control: the actor's entropy in each discrete choice, as a share of the uniform distribution's.
    target_entropy_share: float = within(0.3, 0, 1)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    lr: float = at_least(4e-5, 1e-12)  # The learning rate of LaProp.
    warmup: int = at_least(1000, 0)  # The number of updates over which the learning rate rises from 0.
    betas: tuple[float, float] = within((0.9, 0.999), 0, 0.999999)  # The decay of LaProp's two moments.
    eps: float = at_least(1e-20, 1e-30)  # Added to LaProp's denominator.
    agc: float = at_least(0.3, 1e-6)  # A tensor's gradient is clipped to agc · max(agc_floor, the tensor's norm).
    agc_floor: float = at_least(1e-3, 1e-12)  # The lower bound on a tensor's norm in that clipping.


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings that define an agent: its networks, its losses and its optimizer."""

    model: ModelConfig = fixed(ModelConfig())
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    cuda_graph: bool = False  # On CUDA, replay the posterior loop and the rollout as graphs. Not yet run on a GPU.
