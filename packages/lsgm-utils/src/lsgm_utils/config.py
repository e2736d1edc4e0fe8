"""The config keys of the two stages, and how a config is loaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from lsgm_utils.diffusion.config import SOLVER_KEYS, LikelihoodConfig, Mode, QMode, SamplingConfig, SDEConfig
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
from trainkeel.errors import UserError
from trainkeel.vision.data import DataConfig


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    # The optimizer. muon trains matrices and kernels with Muon, and the other weights with Adam.
    name: Literal["adam", "adamax", "muon"] = fixed("adam")
    lr: float = at_least(1e-3, 0)  # The learning rate after the warm-up.
    # After the warm-up, the learning rate falls to end_lr along a cosine, or stays constant.
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: float = at_least(0.02, 0)  # The warm-up's length in updates or, below 1, as a fraction of the run.
    end_lr: float = at_least(0.0, 0)  # The learning rate at the end of a cosine schedule.
    betas: tuple[float, float] = within((0.9, 0.999), 0, 0.999999)  # The decay rates of Adam or Adamax.
    eps: float = at_least(1e-8, 1e-30)  # The constant in the denominator of Adam or Adamax.
    weight_decay: float = at_least(0.0, 0)  # An L2 penalty. With Muon it is decoupled weight decay.
    clip: float = at_least(0.0, 0)  # The gradient's norm is clipped to this value. 0 turns clipping off.
    # The half-life of the weights' EMA in updates, capped at a tenth of the updates so far. 0 keeps no EMA.
    ema_half_life: float = at_least(0.0, 0)
    spectral_penalty: float = at_least(0.0, 0)  # The weight of a penalty on every convolution's largest singular value.
    gain_penalty: float = at_least(0.0, 0)  # The weight of a penalty on every normalisation layer's largest gain.


@dataclass(frozen=True, kw_only=True)
class KLConfig:
    """The KL term's coefficient stays at `min_coeff`, rises linearly, and then stays at `max_coeff`."""

    min_coeff: float = at_least(1.0, 0)  # The coefficient before the ramp.
    max_coeff: float = at_least(1.0, 0)  # The coefficient after the ramp.
    constant: float = within(0.0, 0, 1)  # The fraction of run.steps before the ramp.
    ramp: float = within(0.1, 0, 1)  # The fraction of run.steps that the ramp takes.

    def __post_init__(self) -> None:
        require(self.min_coeff <= self.max_coeff, "min_coeff", f"{self.min_coeff} is above max_coeff, {self.max_coeff}")


@dataclass(frozen=True, kw_only=True)
class BalancedKLConfig(KLConfig):
    min_coeff: float = at_least(1e-4, 0)
    # While the coefficient is below 1, each group at scale i is weighted by its KL divided by 1 (equal), 2ⁱ (linear),
    # √2ⁱ (sqrt) or 4ⁱ/groups (square).
    balance: Literal["off", "equal", "linear", "sqrt", "square"] = "square"


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    # How the VAE trains. With joint, one pass serves both networks; with disjoint, each has its own. auto is joint, or
    # frozen for an external autoencoder or an array.
    vae: Literal["auto", "joint", "disjoint", "frozen"] = "auto"
    ema_prior: bool = False  # Whether a disjoint VAE trains against the prior's EMA weights.
    iw_sample_p: Mode = "ll_iw"  # The prior's weighting, and how its times are drawn.
    # Whether the VAE reuses the prior's times, or draws its own for a second pass.
    iw_sample_q: QMode = "reweight_p_samples"
    # The earliest diffusion time. auto is 0.01 if sde.sigma2_0 is 0, and otherwise 0.
    time_eps: float | Literal["auto"] = within("auto", 0, 0.5)
    # Whether to model a channel as N(0, 1) while its running KL to N(0, 1) is at most 0.1 nats. The mask is saved.
    drop_inactive_var: bool = False
    # Whether to encode the images only once, into the run's cache folder. This applies if the encoder is frozen, has
    # one modelled group without flows, and sees no random crops or flips.
    cache: bool = True


@dataclass(frozen=True, kw_only=True)
class LatentsConfig:
    source: str | None = None  # An .npy or .npz with latents [N, C, ...], in place of a VAE and its images.
    eval_source: str | None = None  # A file of held-out latents. null holds out data.eval_fraction of the rows.


@dataclass(frozen=True, kw_only=True)
class ConditionsConfig:
    # An .npy or .npz with a row for each example of data.source or latents.source: vectors [N, D], or integer labels
    # [N] for an array of latents. The classes of images come from data.source.
    source: str | None = None
    # The same for examples that are scored apart from those: data.eval_source, latents.eval_source or a test split.
    eval_source: str | None = None


@dataclass(frozen=True, kw_only=True)
class AutoencoderConfig:
    source: str | None = None  # An autoencoder in place of a VAE: a diffusers folder or hub id, or a module:factory.
    # The keyword arguments of the factory, or of diffusers' from_pretrained.
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    batch_size: int = at_least(128, 1)  # The batch size for evaluation, sampling and encoding.
    # An evaluation during training scores at most this many held-out examples, with one draw each.
    images: int = at_least(1000, 1)
    tol: float = within(1e-3, 1e-12, 1)  # Replaces likelihood.tol during training.
    shown: int = at_least(8, 0)  # The number of images in a row of a logged picture.
    # `eval` scores the likelihood of at most this many examples. null scores all.
    test_images: int | None = at_least(None, 1)
    samples: int = at_least(1000, 0)  # The number of samples that `eval` draws. 0 leaves their scores out.
    fit_images: int = at_least(60_000, 2)  # The largest number of real images in each set of the Fréchet distance.
    features: str | None = None  # If set, `eval` adds the FID with this network: inception, timm/NAME or a hub id.
    feature_weights: str | None = None  # A file with that network's weights, in place of a download.
    # The images or statistics that the FID compares with. null takes the test images.
    sample_reference: str | None = None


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
    batch_size: int = at_least(128, 1)  # The global batch size, over all ranks and accumulation chunks.
    accumulation: int = at_least(1, 1)  # The number of chunks in which each rank processes its part of a batch.
    optimizer: OptimizerConfig = OptimizerConfig()
    max_skipped: int = at_least(4, 0)  # How many consecutive steps may be skipped because their loss is not finite.
    sampling: SamplingConfig = SamplingConfig()
    likelihood: LikelihoodConfig = LikelihoodConfig()
    eval: EvalConfig = EvalConfig()


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StageConfig):
    """The config of stage 1, which trains the VAE with N(0, 1) as its prior."""

    model: VAEConfig = fixed(VAEConfig())
    kl: BalancedKLConfig = BalancedKLConfig()


@dataclass(frozen=True, kw_only=True)
class PriorTrainConfig(StageConfig):
    """The config of stage 2, which trains the score-based prior and the VAE. `data` defaults to the VAE's."""

    model: PriorConfig = fixed(PriorConfig())
    sde: SDEConfig = fixed(SDEConfig())
    objective: ObjectiveConfig = ObjectiveConfig()
    # The VAE's optimizer. `optimizer` is the prior's.
    vae_optimizer: OptimizerConfig = OptimizerConfig(lr=1e-4, end_lr=1e-5)
    kl: KLConfig = KLConfig()
    latents: LatentsConfig = LatentsConfig()
    autoencoder: AutoencoderConfig = AutoencoderConfig()
    conditions: ConditionsConfig = ConditionsConfig()
    # The fraction of a conditional prior's labels or vectors that are replaced by the null condition.
    label_dropout: float = within(0.1, 0, 0.99)

    def __post_init__(self) -> None:
        latents, objective = self.latents, self.objective
        require(not (latents.source and self.autoencoder.source), "latents.source", "autoencoder.source is set as well")
        require(bool(latents.source) or not latents.eval_source, "latents.eval_source", "latents.source is not set")
        if latents.source or self.autoencoder.source:
            require(objective.vae in ("auto", "frozen"), "objective.vae", "only a VAE from `train` can go on training")
            require(not objective.drop_inactive_var, "objective.drop_inactive_var", "external latents have no KL")
        if objective.ema_prior:
            holds = objective.vae == "disjoint" and self.optimizer.ema_half_life > 0
            require(holds, "objective.ema_prior", "it needs objective.vae=disjoint and optimizer.ema_half_life above 0")
        mixed = self.model.mixed_prediction or not objective.drop_inactive_var
        require(mixed, "objective.drop_inactive_var", "it needs model.mixed_prediction")
        for key in ("source", "eval_source"):
            if getattr(self.conditions, key):
                require(self.model.conditioning != "none", f"conditions.{key}", "it needs model.conditioning")
                own_labels = self.model.conditioning == "class" and not latents.source
                require(not own_labels, f"conditions.{key}", "the classes of images come from their source's labels")


PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "sample_reference"],
    "latents": ["source", "eval_source"],
    "conditions": ["source", "eval_source"],
}
# These keys have no effect without a score-based prior.
PRIOR_KEYS = [
    *(f"sampling.{key}" for key in (*SOLVER_KEYS, "variance", "guidance")),
    *(f"likelihood.{key}" for key in (*SOLVER_KEYS, "trace", "probes")),
    "eval.tol",
]
NO_DATA = "<not set>"  # The data.source of an imported model or a published preset.
NCSNPP_KEYS = ["model.channel_mult", "model.fir"]


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """Resolve the config of `train`.

    Args:
        preset: The name of a preset.
        config: One or more YAML files, mappings or configs. Later ones override earlier ones and the preset.
        overrides: Single keys, applied last, such as `["run.steps=100"]`.

    Returns:
        The checked config.

    Raises:
        UserError: If a key is unknown or a value is invalid.

    Example:
        >>> train_config("tiny", overrides=["batch_size=8"]).batch_size
        8
    """
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *as_list(config), overrides=overrides)


def prior_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> PriorTrainConfig:
    """Resolve the config of `train_prior`, without the keys that it would inherit from a VAE.

    Args:
        preset: The name of a preset.
        config: One or more YAML files, mappings or configs. Later ones override earlier ones and the preset.
        overrides: Single keys, applied last, such as `["run.steps=100"]`.

    Returns:
        The checked config.

    Raises:
        UserError: If a key is unknown or a value is invalid.
    """
    return prior_config_over({}, preset, config, overrides)


def prior_config_over(
    base: Mapping[str, Any], preset: str | None, config: Sources, overrides: Overrides
) -> PriorTrainConfig:
    """Resolve the config of `train_prior` on top of the inherited keys in `base`."""
    layers = [base, *PRESETS.layers(preset, "train-prior"), *as_list(config)]
    found = load_config(PriorTrainConfig, *layers, overrides=overrides)
    if not (found.latents.source or found.autoencoder.source):
        return found
    # Without a VAE there is no NELBO, so the default metric that ranks checkpoints changes.
    return load_config(PriorTrainConfig, {"run.best_metric": "eval/latent_nll"}, *layers, overrides=overrides)


def refuse_idle_keys(keys: Collection[str], config: TrainConfig | PriorTrainConfig) -> None:
    """Refuse those of `keys` that have no effect under the resolved `config`."""
    backbone = config.model.backbone
    if isinstance(config, TrainConfig):
        refuse_idle(keys, PRIOR_KEYS, "on a VAE alone: it is for the score-based prior of train-prior")
        others = [f"model.{name}" for name in ("light", "nvae") if name != backbone]
    else:
        if config.objective.vae == "frozen":
            refuse_idle(keys, ["vae_optimizer", "kl"], "while objective.vae is frozen")
        if config.model.conditioning == "none":
            refuse_idle(keys, ["label_dropout"], "without model.conditioning")
        if config.sampling.solver == "unipc":
            refuse_idle(keys, ["sampling.tol", "sampling.max_evaluations"], "with sampling.solver=unipc")
        others = [] if backbone == "ncsnpp" else NCSNPP_KEYS
    refuse_idle(keys, others, f"with model.backbone={backbone}")


def check_guidance(config: PriorTrainConfig, scale: float) -> None:
    """Refuse classifier-free guidance at this scale for a prior that has not learned the null condition."""
    if scale == 1:
        return
    advice = "sample and eval can guide it by a weaker prior, with --guide"
    if config.model.conditioning == "none":
        raise UserError(f"a guidance of {scale:g} needs model.conditioning, and this prior has none; {advice}")
    if config.label_dropout == 0:
        raise UserError(f"a guidance of {scale:g} needs label_dropout above 0, and this prior has 0; {advice}")
