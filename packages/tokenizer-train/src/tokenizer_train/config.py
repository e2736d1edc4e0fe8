"""The config keys of the two stages, and how a preset, files and overrides become a config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.guidance import SamplingConfig
from tokenizer_train.original.translation.layers import translate_layers
from tokenizer_train.original.translation.translate import Translator
from tokenizer_train.phases.parsing import parse_phases, parse_training_config_from_phases
from trainkeel.config import (
    Overrides,
    Presets,
    RunConfig,
    Sources,
    at_least,
    fixed,
    load_config,
    named_keys,
    refuse_idle,
    require,
    within,
)
from trainkeel.vision.data import DataConfig

PRESETS = Presets(Path(__file__).with_name("presets"))
# The keys that hold paths, by section. A run stores them as absolute paths.
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "reconstruction_reference", "sample_reference"],
    "tokens": ["source", "eval_source"],
}


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    # muon uses Muon for the blocks' matrices, and AdamW for all other weights.
    name: Literal["adamw", "muon"] = fixed("adamw")
    lr: float = at_least(1e-3, 0)  # The peak learning rate.
    # After the warm-up and the plateau, the learning rate falls linearly to end_lr or stays constant.
    schedule: Literal["linear", "constant"] = "linear"
    # The length of the warm-up, in updates of this optimizer or, if below 1, as a fraction of them.
    warmup: float = at_least(0.02, 0)
    peak: float = at_least(0.3, 0)  # The length of the plateau at lr, in the same units as warmup.
    end_lr: float = at_least(0.0, 0)  # The learning rate at the end of a linear schedule.
    betas: tuple[float, float] = within((0.9, 0.99), 0, 0.999999)  # AdamW's β₁ and β₂.
    # Decoupled weight decay. It never applies to vectors, norms or the norms' affine layers.
    weight_decay: float = at_least(0.0, 0)
    decay_embeddings: bool = fixed(True)  # Whether weight_decay also applies to embedding tables.
    clip: float = at_least(1.0, 0)  # The gradient is clipped to this norm. 0 means no clipping.
    # The half-life of the EMA weights, in updates. It is capped at a tenth of the updates so far. 0 keeps no EMA.
    ema_half_life: float = at_least(0.0, 0)


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The weight of each loss term. `phases` says in which steps a term is on."""

    l1: float = at_least(1.0, 0)  # The weight of the pixels' absolute error.
    l2: float = at_least(1.0, 0)  # The weight of the pixels' squared error.
    # Whether to count no L1 or L2 error where the output overshoots a black or white pixel. Every use of the output
    # clamps it, so that does no harm.
    forgive_overshoot: bool = False
    quantizer: float = at_least(1.0, 0)  # The weight of the codebook and commitment loss.
    perceptual: float = at_least(1.0, 0)  # The weight of the perceptual loss.
    # The perceptual loss's network: vgg (LPIPS), the logits of convnext or timm/NAME, or the early feature maps of
    # timm-features/NAME. vgg+OTHER uses two networks.
    perceptual_network: str = "vgg"
    second_network: float = at_least(0.1, 0)  # The weight of OTHER in vgg+OTHER.
    gan: float = at_least(0.1, 0)  # The weight of the generator's adversarial loss.
    # Whether to scale gan by the ratio of the losses' gradient norms at the decoder's last layer.
    adaptive_gan: bool = False
    # The number of first steps without the GAN or, if below 1, their fraction of the run.
    gan_start: float = at_least(0.0, 0)
    # The weight, in the encoder's loss, of the prior's cross-entropy on the prologue and the separator. The default is
    # the published one, for L1 with LPIPS and the GAN.
    prior_prologue: float = at_least(3.0, 0)
    prior_visual: float = at_least(3.0, 0)  # Like prior_prologue, for the visual tokens.
    # The weight of a reward for the mutual information between an image and its prologue, within a batch. No published
    # run uses it. Without it, a CPU-sized model's prologue carries almost nothing: its latents stay in a tight cluster
    # that drifts faster than the companion prior can learn their ids.
    prologue_diversity: float = at_least(0.0, 0)


@dataclass(frozen=True, kw_only=True)
class DiscriminatorConfig:
    dim: int = fixed(64, minimum=1)  # The number of channels of the first layer.
    layers: int = fixed(3, minimum=1)  # The number of layers that halve the image.
    loss: Literal["vanilla", "hinge"] = "vanilla"  # The discriminator's loss. vanilla is the logistic loss.
    generator_loss: Literal["vanilla", "hinge"] = "vanilla"  # The generator's adversarial loss.
    weight: float = at_least(1.0, 0)  # The weight of the discriminator's whole loss.
    lecam: float = at_least(0.001, 0)  # The weight of the LeCam regulariser.
    r1: float = at_least(0.01, 0)  # The weight of the R1 gradient penalty.
    # R1 is added at every n-th step of the run, if that step updates the discriminator.
    r1_every: int = at_least(25, 1)


@dataclass(frozen=True, kw_only=True)
class RestartConfig:
    # After every n updates, the codes that none of them used are moved onto encoder outputs. This includes the
    # prologue's codes. Of the visual quantizers, only vq and residual have codes to move. 0 means never.
    every: int = at_least(0, 0)
    until: float = within(0.8, 0, 1)  # The fraction of training after which no codes are restarted.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    batch_size: int = at_least(128, 1)  # The batch size for evaluating, tokenizing and sampling.
    images: int = at_least(2000, 1)  # The most held-out images that an evaluation during training uses.
    shown: int = at_least(8, 0)  # The number of images in each row of a logged picture.
    test_images: int | None = at_least(None, 1)  # The most images that `eval` scores. null means all.
    samples: int = at_least(1000, 0)  # The number of samples that `eval` draws from a prior. 0 leaves out their scores.
    fit_images: int = at_least(60_000, 2)  # The most training images on which `eval` fits its baselines.
    features: str | None = None  # The feature network with which `eval` adds an FID: inception, timm/NAME or a hub id.
    feature_weights: str | None = None  # A file with that network's weights, in place of a download.
    # The reference for the FID of samples. null means the held-out images. The published figures use another set.
    sample_reference: str | None = None
    fid_in_training: bool = False  # Whether each evaluation during training also logs the FID, as eval/fid.


@dataclass(frozen=True, kw_only=True)
class TokenizerEvalConfig(EvalConfig):
    # The reference for the FID of reconstructions. null means the held-out images.
    reconstruction_reference: str | None = None
    # A network, named as in loss.perceptual_network, with which `eval` adds a perceptual distance.
    perceptual: str | None = None


@dataclass(frozen=True, kw_only=True)
class TokensConfig:
    # The crops of each training image that are tokenized: the centre, the centre and its mirror image (flip), one
    # random crop, or ten crops. Training picks one of them each time. fresh caches nothing, and tokenizes each batch's
    # own crops. auto means fresh with data.crop=native, flip if data.flip is on, and otherwise center.
    crops: Literal["auto", "center", "flip", "random", "ten", "fresh"] = fixed("auto")
    source: str | None = None  # A token file to train on, instead of tokenizing data.source.
    eval_source: str | None = None  # A token file with held-out rows. null holds out data.eval_fraction of source.


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """The keys that both stages have."""

    # What the keys of a run's identity stand for, for the message that refuses to continue with other data.
    _identity_subjects = MappingProxyType(
        {
            "--from": "the model of --from (leave that out to use the run's own copy)",
            "data.eval_source": "the held-out data (data.eval_source or data.eval_fraction)",
            "tokens.eval_source": "the held-out data (tokens.eval_source or data.eval_fraction)",
        }
    )

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    batch_size: int = at_least(32, 1)  # The number of examples in a step, over all ranks and accumulation chunks.
    accumulation: int = at_least(1, 1)  # The number of chunks into which each rank splits its part of a batch.
    optimizer: OptimizerConfig = OptimizerConfig()
    # The number of steps that the learning rates and the phases are laid out for, if it is above run.steps. Set it to
    # stop early, or to extend a run later without changing its schedule.
    schedule_steps: int | None = at_least(None, 1)
    label_dropout: float = within(0.1, 0, 1)  # The fraction of labels that are replaced by the null class.
    visual_dropout: float = within(0.0, 0, 1)  # The fraction of examples whose visual tokens are hidden from the prior.
    gradient_norms_every: int = at_least(0, 0)  # Log each parameter's gradient norm at every n-th step. 0 means never.
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def planned_steps(self) -> int:
        """The number of steps that the schedules and the phases span."""
        return max(self.run.steps, self.schedule_steps or 0)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StageConfig):
    """The config of stage 1, which trains a tokenizer, and a discriminator or companion prior if the phases ask."""

    run: RunConfig = RunConfig(best_metric="eval/psnr")
    eval: TokenizerEvalConfig = TokenizerEvalConfig()
    model: TokenizerConfig = TokenizerConfig()
    # Which losses each step has. The phases' total length is the default of run.steps. If run.steps is set, they are
    # stretched to fit it.
    phases: str = "1000:DO_L2:1"
    loss: LossConfig = LossConfig()
    restart: RestartConfig = RestartConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()  # The discriminator, which is a PatchGAN.
    discriminator_optimizer: OptimizerConfig = OptimizerConfig()
    prior: PriorConfig = PriorConfig()  # The companion prior, which trains beside the tokenizer.
    prior_optimizer: OptimizerConfig = OptimizerConfig()
    # The networks that run.init_from loads, if it holds them.
    init_parts: tuple[Literal["encoder", "decoder", "discriminator", "prior"], ...] = (
        "encoder",
        "decoder",
        "discriminator",
        "prior",
    )
    decoder_lr: float | None = at_least(None, 0)  # The decoder's peak learning rate. null means optimizer.lr.

    def __post_init__(self) -> None:
        autoencoder, prior, _, gan, into_encoder = parse_training_config_from_phases(parse_phases(self.phases))
        variant = self.model.variant
        require(self.discriminator_optimizer.name != "muon", "discriminator_optimizer.name", "a PatchGAN takes adamw")
        require(autoencoder or prior or gan, "phases", "no step has a loss")
        if into_encoder:
            require(self.model.has_prologue, "phases", f"DO_PRIOR_ENC needs a prologue; {variant} has none")
        require(variant != "post" or not (autoencoder or gan), "phases", "post trains with the DO_PRIOR flags only")


@dataclass(frozen=True, kw_only=True)
class PriorTrainConfig(StageConfig):
    """The config of stage 2, which trains a prior on a frozen tokenizer. `data` defaults to the tokenizer's."""

    run: RunConfig = RunConfig(best_metric="eval/bits_per_token")
    model: PriorConfig = PriorConfig()
    tokens: TokensConfig = TokensConfig()
    from_companion: bool = False  # Whether to start from the companion prior that trained beside the tokenizer.

    def __post_init__(self) -> None:
        require(not (self.from_companion and self.run.init_from), "from_companion", "run.init_from is set as well")


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """Build the config that `train` would use.

    Args:
        preset: The name of a built-in config to start from, such as "tiny".
        config: One or more YAML files (ours or the original project's), mappings or configs. Later ones win.
        overrides: Values for single keys, such as `["run.steps=100"]` or `{"run.steps": 100}`.

    Returns:
        The checked config.

    Raises:
        UserError: If the preset or a key is unknown, or a value is invalid.

    Example:
        >>> train_config("tiny", overrides=["model.codebook_size=64"]).model.codebook_size
        64
    """
    layers, overrides = translate_sources(config, overrides, Translator.tokenizer_stage)
    layers = [*PRESETS.layers(preset, "train"), *layers]
    # The default of run.steps depends on the phases, so the config is loaded twice.
    phases = parse_phases(load_config(TrainConfig, *layers, overrides=overrides).phases)
    defaults = {"run.steps": sum(phase.num_steps for phase in phases)}
    merged = load_config(TrainConfig, defaults, *layers, overrides=overrides)
    _refuse_idle_keys(merged.model, named_keys(overrides))
    return merged


def _refuse_idle_keys(model: TokenizerConfig, named: set[str]) -> None:
    idle = [] if model.quantizer == "bsq" else ["model.entropy_weight"]
    if model.quantizer not in ("vq", "residual"):
        idle += ["model.commitment", *([] if model.has_prologue else ["model.code_dim", "restart"])]
    refuse_idle(named, idle, f"with model.quantizer={model.quantizer}")
    if model.network == "convolution":
        keys = {field.name for field in fields(model.encoder)} - {"layers", "dim"}
        refuse_idle(
            named, [f"model.{part}.{key}" for part in ("encoder", "decoder") for key in keys], "in a convolution"
        )


def prior_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> PriorTrainConfig:
    """Build the config that `train_prior` would use, without the `data.` keys that it inherits from the tokenizer.

    Args:
        preset: The name of a built-in config to start from, such as "tiny".
        config: One or more YAML files (ours or the original project's), mappings or configs. Later ones win.
        overrides: Values for single keys, such as `["run.steps=100"]` or `{"run.steps": 100}`.

    Returns:
        The checked config.

    Raises:
        UserError: If the preset or a key is unknown, or a value is invalid.
    """
    return prior_config_over({}, preset, config, overrides)


def prior_config_over(
    defaults: Mapping[str, Any], preset: str | None, config: Sources, overrides: Overrides
) -> PriorTrainConfig:
    """Build a config as `prior_config` does, on top of some inherited values."""
    layers, overrides = translate_sources(config, overrides, Translator.prior_stage)
    return load_config(PriorTrainConfig, defaults, *PRESETS.layers(preset, "train-prior"), *layers, overrides=overrides)


def translate_sources(
    config: Sources, overrides: Overrides, translate: Callable[[Translator], dict[str, Any]]
) -> tuple[list[Any], Overrides]:
    """Return the config's layers and overrides, with those in the original project's style translated."""
    own_keys = {field.name for schema in (TrainConfig, PriorTrainConfig) for field in fields(schema)}
    return translate_layers(config, overrides, translate, own_keys)
