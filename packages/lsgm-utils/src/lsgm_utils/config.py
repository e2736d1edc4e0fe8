"""The config keys of the two stages."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from lsgm_utils.diffusion.config import LikelihoodConfig, Mode, QMode, SamplingConfig, SDEConfig
from lsgm_utils.models.config import PriorConfig, VAEConfig
from trainkeel.config import (
    Overrides,
    Presets,
    RunConfig,
    Sources,
    as_list,
    at_least,
    fixed,
    load_config,
    refuse_idle,
    require,
    within,
)
from trainkeel.vision.data import DataConfig


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adam", "adamax", "muon"] = fixed("adam")  # muon: for matrices and kernels, with Adam for the rest.
    lr: float = at_least(1e-3, 0)  # The rate after the warm-up.
    schedule: Literal["cosine", "constant"] = "cosine"  # After the warm-up: down to end_lr, or flat.
    warmup: float = at_least(0.02, 0)  # Updates or, below 1, a share of them.
    end_lr: float = at_least(0.0, 0)  # The rate at the end of a cosine schedule.
    betas: tuple[float, float] = within((0.9, 0.999), 0, 0.999999)  # Of Adam or Adamax.
    eps: float = at_least(1e-8, 1e-30)  # Added to their denominator.
    weight_decay: float = at_least(0.0, 0)  # L2; Muon's is decoupled.
    clip: float = at_least(0.0, 0)  # The largest norm of the gradient; 0 is no limit.
    ema_half_life: float = at_least(0.0, 0)  # In updates, and at most a tenth of those so far; 0 keeps no average.
    spectral_penalty: float = at_least(0.0, 0)  # λ on the top singular value of every convolution.
    gain_penalty: float = at_least(0.0, 0)  # λ on the largest gain of every norm layer.


@dataclass(frozen=True, kw_only=True)
class KLConfig:
    """The KL term's coefficient: `min_coeff`, then a ramp, then `max_coeff`."""

    min_coeff: float = at_least(1.0, 0)  # Before the ramp.
    max_coeff: float = at_least(1.0, 0)  # After the ramp.
    constant: float = within(0.0, 0, 1)  # The share of run.steps before the ramp.
    ramp: float = within(0.1, 0, 1)  # The share of run.steps in the ramp.

    def __post_init__(self) -> None:
        require(self.min_coeff <= self.max_coeff, "min_coeff", f"{self.min_coeff} is above max_coeff, {self.max_coeff}")


@dataclass(frozen=True, kw_only=True)
class BalancedKLConfig(KLConfig):
    min_coeff: float = at_least(1e-4, 0)
    # While the coefficient is below 1, the groups at scale i are weighted by their KL over 1 (equal), 2ⁱ (linear), √2ⁱ
    # (sqrt) or 4ⁱ/groups (square).
    balance: Literal["off", "equal", "linear", "sqrt", "square"] = "square"


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    # joint: one pass serves both networks. disjoint: each has its own. auto: joint, or frozen for outside latents.
    vae: Literal["auto", "joint", "disjoint", "frozen"] = "auto"
    ema_prior: bool = False  # A disjoint VAE trains against the prior's average.
    iw_sample_p: Mode = "ll_iw"  # The prior's weighting, and how its times are drawn.
    iw_sample_q: QMode = "reweight_p_samples"  # The VAE's times: the same, or its own for a second pass.
    time_eps: float | Literal["auto"] = within("auto", 0, 0.5)  # The earliest time. auto: 0.01 if σ₀² is 0, else 0.
    # Leave to N(0, 1) the channels whose running KL to it is at most 0.1 nats. The mask is saved.
    drop_inactive_var: bool = False
    # Encode once, into the run's cache folder, if the encoder is frozen, has one plain group and sees no crops or
    # flips.
    cache: bool = True


@dataclass(frozen=True, kw_only=True)
class LatentsConfig:
    source: str | None = None  # An .npy or .npz with latents [N, C, ...], in place of a VAE and its images.
    eval_source: str | None = None  # Held-out latents; null: data.eval_fraction of them.


@dataclass(frozen=True, kw_only=True)
class AutoencoderConfig:
    source: str | None = None  # In place of a VAE: a diffusers folder or hub id, or a module:factory.
    kwargs: dict[str, Any] = field(default_factory=dict)  # For the factory, or for diffusers' from_pretrained.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    batch_size: int = at_least(128, 1)  # Of evaluation, sampling and encoding.
    # At most so many held-out examples, with one draw each, in an evaluation during training.
    images: int = at_least(1000, 1)
    tol: float = within(1e-3, 1e-12, 1)  # In place of likelihood.tol during training.
    shown: int = at_least(8, 0)  # Images in a row of a logged picture.
    test_images: int | None = at_least(None, 1)  # At most so many have their likelihood scored by `eval`; null: all.
    samples: int = at_least(1000, 0)  # Drawn by `eval`; 0 leaves their scores out.
    fit_images: int = at_least(60_000, 2)  # At most so many real images in each set of the Fréchet distance.
    features: str | None = None  # The network of the FID that `eval` adds: inception, timm/NAME or a hub id.
    feature_weights: str | None = None  # A file with its weights, in place of a download.
    sample_reference: str | None = None  # Images or statistics that this FID compares with; null: the test images.


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """The keys that both stages have."""

    # What the keys of a run's identity stand for, for the message that refuses to continue with other data.
    _identity_subjects = MappingProxyType(
        {
            "--from": "the model of --from (leave that out to use the run's own copy)",
            "data.eval_source": "the held-out data (data.eval_source or data.eval_fraction)",
            "latents.eval_source": "the held-out data (latents.eval_source or data.eval_fraction)",
        }
    )

    run: RunConfig = RunConfig(best_metric="eval/nelbo")
    data: DataConfig = DataConfig()
    batch_size: int = at_least(128, 1)  # Over all ranks and accumulation steps.
    accumulation: int = at_least(1, 1)  # The chunks in which each rank takes its part of a batch.
    optimizer: OptimizerConfig = OptimizerConfig()
    max_skipped: int = at_least(4, 0)  # Steps in a row that may be skipped for a loss that is not finite.
    sampling: SamplingConfig = SamplingConfig()
    likelihood: LikelihoodConfig = LikelihoodConfig()
    eval: EvalConfig = EvalConfig()


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StageConfig):
    """Stage 1: the VAE, with N(0, 1) as its prior."""

    model: VAEConfig = fixed(VAEConfig())
    kl: BalancedKLConfig = BalancedKLConfig()


@dataclass(frozen=True, kw_only=True)
class PriorTrainConfig(StageConfig):
    """Stage 2: the score-based prior, and with it the VAE. `data` starts as the VAE's."""

    model: PriorConfig = fixed(PriorConfig())
    sde: SDEConfig = fixed(SDEConfig())
    objective: ObjectiveConfig = ObjectiveConfig()
    vae_optimizer: OptimizerConfig = OptimizerConfig(lr=1e-4, end_lr=1e-5)  # The VAE's; `optimizer` is the prior's.
    kl: KLConfig = KLConfig()
    latents: LatentsConfig = LatentsConfig()
    autoencoder: AutoencoderConfig = AutoencoderConfig()

    def __post_init__(self) -> None:
        latents, objective = self.latents, self.objective
        require(not (latents.source and self.autoencoder.source), "latents.source", "autoencoder.source is set as well")
        require(bool(latents.source) or not latents.eval_source, "latents.eval_source", "latents.source is not set")
        if latents.source or self.autoencoder.source:
            require(objective.vae in ("auto", "frozen"), "objective.vae", "only a VAE from `train` can go on training")
            require(not objective.drop_inactive_var, "objective.drop_inactive_var", "outside latents have no KL")
        if objective.ema_prior:
            holds = objective.vae == "disjoint" and self.optimizer.ema_half_life > 0
            require(holds, "objective.ema_prior", "it needs objective.vae=disjoint and optimizer.ema_half_life above 0")
        mixed = self.model.mixed_prediction or not objective.drop_inactive_var
        require(mixed, "objective.drop_inactive_var", "it needs model.mixed_prediction")


PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "sample_reference"],
    "latents": ["source", "eval_source"],
}
SOLVER_KEYS = ("tol", "ode_eps", "steps", "max_evaluations", "solver")
PRIOR_KEYS = [
    *(f"sampling.{key}" for key in (*SOLVER_KEYS, "variance")),
    *(f"likelihood.{key}" for key in (*SOLVER_KEYS, "trace", "probes")),
    "eval.tol",
]
NCSNPP_KEYS = ["model.channel_mult", "model.fir"]


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files, mappings or configs."""
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *as_list(config), overrides=overrides)


def prior_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> PriorTrainConfig:
    """The config of `train-prior`, as for `train_config`, without what follows from `--from`."""
    return prior_config_over({}, preset, config, overrides)


def prior_config_over(
    base: Mapping[str, Any], preset: str | None, config: Sources, overrides: Overrides
) -> PriorTrainConfig:
    layers = [base, *PRESETS.layers(preset, "train-prior"), *as_list(config)]
    found = load_config(PriorTrainConfig, *layers, overrides=overrides)
    if not (found.latents.source or found.autoencoder.source):
        return found
    return load_config(PriorTrainConfig, {"run.best_metric": "eval/latent_nll"}, *layers, overrides=overrides)


def refuse_idle_keys(keys: Collection[str], config: TrainConfig | PriorTrainConfig) -> None:
    """Those that a stage never reads, given its resolved `config`."""
    backbone = config.model.backbone
    if isinstance(config, TrainConfig):
        refuse_idle(keys, PRIOR_KEYS, "on a VAE alone: it is for the score-based prior of train-prior")
        others = [f"model.{name}" for name in ("light", "nvae") if name != backbone]
    else:
        if config.objective.vae == "frozen":
            refuse_idle(keys, ["vae_optimizer", "kl"], "while objective.vae is frozen")
        others = [] if backbone == "ncsnpp" else NCSNPP_KEYS
    refuse_idle(keys, others, f"with model.backbone={backbone}")
