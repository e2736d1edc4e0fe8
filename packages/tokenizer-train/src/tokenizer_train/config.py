"""The config keys of the two stages."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from tokenizer_train.models.config import PriorConfig, TokenizerConfig
from tokenizer_train.models.guidance import SamplingConfig
from tokenizer_train.phases.parsing import parse_phases, parse_training_config_from_phases
from trainkeel.config import RunConfig, at_least, fixed, require, within
from trainkeel.vision.data import DataConfig


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "muon"] = fixed("adamw")  # muon: for the blocks' matrices, with AdamW for the rest.
    lr: float = at_least(1e-3, 0)  # The full rate.
    schedule: Literal["linear", "constant"] = "linear"  # After the warm-up and the peak: down to end_lr, or flat.
    warmup: float = at_least(0.02, 0)  # The ramp to lr, in updates of this optimizer or, below 1, as a share of them.
    peak: float = at_least(0.3, 0)  # The plateau at lr, in the same units as warmup.
    end_lr: float = at_least(0.0, 0)  # The rate at the end of a linear schedule.
    betas: tuple[float, float] = within((0.9, 0.99), 0, 0.999999)  # AdamW's.
    weight_decay: float = at_least(0.0, 0)  # Decoupled; never on vectors, norms or their affines.
    decay_embeddings: bool = fixed(True)  # Whether weight_decay also holds for embedding tables.
    clip: float = at_least(1.0, 0)  # The largest norm of the gradient; 0 is no limit.
    ema_half_life: float = at_least(0.0, 0)  # In updates, and at most a tenth of those so far; 0 keeps no average.


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The weight of each term; `phases` says when it is on."""

    l1: float = at_least(1.0, 0)  # The pixels' absolute error.
    l2: float = at_least(1.0, 0)  # The pixels' squared error.
    # No L1 or L2 error where the output passes a black or white target, since every use clamps it.
    forgive_overshoot: bool = False
    quantizer: float = at_least(1.0, 0)  # The codebook and commitment terms.
    perceptual: float = at_least(1.0, 0)  # The distance under perceptual_network.
    perceptual_network: str = "vgg"  # vgg (LPIPS), convnext or timm/NAME; vgg+OTHER takes both.
    second_network: float = at_least(0.1, 0)  # OTHER's weight beside vgg.
    gan: float = at_least(0.1, 0)  # The decoder's loss against the discriminator.
    adaptive_gan: bool = False  # Scale gan by the ratio of gradient norms at the decoder's last layer.
    gan_start: float = at_least(0.0, 0)  # Steps without the GAN or, below 1, a share of them.
    # The prior's loss into the encoder, on prologue and separator. The default is the published one, for L1 with LPIPS
    # and the GAN.
    prior_prologue: float = at_least(3.0, 0)
    prior_visual: float = at_least(3.0, 0)  # As prior_prologue, on the visual tokens.
    # Rewards the information between an image and its prologue, within a batch. No published run has it; at CPU sizes
    # the prologue carries next to nothing without it.
    prologue_diversity: float = at_least(0.0, 0)


@dataclass(frozen=True, kw_only=True)
class DiscriminatorConfig:
    dim: int = fixed(64, minimum=1)  # The channels of the first layer.
    layers: int = fixed(3, minimum=1)  # Each halves the image.
    loss: Literal["vanilla", "hinge"] = "vanilla"  # The discriminator's own; vanilla is the logistic one.
    generator_loss: Literal["vanilla", "hinge"] = "vanilla"  # The decoder's against it.
    weight: float = at_least(1.0, 0)  # Of the discriminator's whole loss.
    lecam: float = at_least(0.001, 0)  # The weight of the LeCam regulariser.
    r1: float = at_least(0.01, 0)  # The weight of the R1 gradient penalty.
    r1_every: int = at_least(25, 1)  # R1 is added once in so many steps of the run, if the discriminator moves then.


@dataclass(frozen=True, kw_only=True)
class RestartConfig:
    # After so many updates, codes that none of them used, the prologue's too, move onto encoder outputs. 0 is never.
    every: int = at_least(0, 0)
    until: float = within(0.8, 0, 1)  # The share of training after which the codes are left to settle.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    batch_size: int = at_least(128, 1)  # Of evaluation, tokenizing and sampling.
    images: int = at_least(2000, 1)  # At most so many held-out images in each evaluation during training.
    shown: int = at_least(8, 0)  # Images in a row of a logged picture.
    test_images: int | None = at_least(None, 1)  # At most so many are scored by `eval`; null: all.
    samples: int = at_least(1000, 0)  # Drawn by `eval` of a prior; 0 leaves their scores out.
    fit_images: int = at_least(60_000, 2)  # At most so many training images fit the baselines of `eval`.
    features: str | None = None  # The network of the FID that `eval` adds: inception, timm/NAME or a hub id.
    feature_weights: str | None = None  # A file with its weights, in place of a download.
    # What the FID of samples compares with; null: the held-out images. Published figures use another set.
    sample_reference: str | None = None
    fid_in_training: bool = False  # Also log the FID, as eval/fid, at each evaluation.


@dataclass(frozen=True, kw_only=True)
class TokenizerEvalConfig(EvalConfig):
    # What the FID of reconstructions compares with; null: the held-out images.
    reconstruction_reference: str | None = None
    perceptual: str | None = None  # A network, as for the loss, whose distance `eval` of a tokenizer adds.


@dataclass(frozen=True, kw_only=True)
class TokensConfig:
    # Of each training image: the centre, flip (and its mirror), one at random, or ten. Training draws one. auto: flip
    # if data.flip is on, else center.
    crops: Literal["auto", "center", "flip", "random", "ten"] = fixed("auto")
    source: str | None = None  # A token file to train on, in place of tokenizing data.source.
    eval_source: str | None = None  # Held-out tokens beside it; null: data.eval_fraction of its rows.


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
    batch_size: int = at_least(32, 1)  # Over all ranks and accumulation steps.
    accumulation: int = at_least(1, 1)  # The chunks in which each rank takes its part of a batch.
    optimizer: OptimizerConfig = OptimizerConfig()
    # The length that rates and phases are laid out for, if above run.steps: to stop early, or to extend without a
    # change.
    schedule_steps: int | None = at_least(None, 1)
    label_dropout: float = within(0.1, 0, 1)  # The share of labels that become the null class.
    visual_dropout: float = within(0.0, 0, 1)  # The share of rows whose visual tokens the prior does not see.
    gradient_norms_every: int = at_least(0, 0)  # Steps between logs of each parameter's gradient norm; 0 is never.
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def planned_steps(self) -> int:
        return max(self.run.steps, self.schedule_steps or 0)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(StageConfig):
    """Stage 1: the tokenizer, with a discriminator and a companion prior where the phases ask for them."""

    run: RunConfig = RunConfig(best_metric="eval/psnr")
    eval: TokenizerEvalConfig = TokenizerEvalConfig()
    model: TokenizerConfig = TokenizerConfig()
    # Which losses are on, and when. Their total is run.steps, unless that is set: then they stretch to it.
    phases: str = "1000:DO_L2:1"
    loss: LossConfig = LossConfig()
    restart: RestartConfig = RestartConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()  # A PatchGAN.
    discriminator_optimizer: OptimizerConfig = OptimizerConfig()
    prior: PriorConfig = PriorConfig()  # The companion prior, which trains beside the tokenizer.
    prior_optimizer: OptimizerConfig = OptimizerConfig()
    # What run.init_from loads, of those that it holds.
    init_parts: tuple[Literal["encoder", "decoder", "discriminator", "prior"], ...] = (
        "encoder",
        "decoder",
        "discriminator",
        "prior",
    )
    decoder_lr: float | None = at_least(None, 0)  # The decoder's rate; null: optimizer.lr, as for the encoder.

    def __post_init__(self) -> None:
        autoencoder, prior, _, gan, into_encoder = parse_training_config_from_phases(parse_phases(self.phases))
        variant = self.model.variant
        require(self.discriminator_optimizer.name != "muon", "discriminator_optimizer.name", "a PatchGAN takes adamw")
        require(autoencoder or prior or gan, "phases", "no step has a loss")
        require(
            self.model.has_prologue or not into_encoder, "phases", f"DO_PRIOR_ENC needs a prologue; {variant} has none"
        )
        require(variant != "post" or not (autoencoder or gan), "phases", "post trains with the DO_PRIOR flags only")


@dataclass(frozen=True, kw_only=True)
class PriorTrainConfig(StageConfig):
    """Stage 2: a prior on the tokens of a frozen tokenizer. `data` starts as the tokenizer's."""

    run: RunConfig = RunConfig(best_metric="eval/bits_per_token")
    model: PriorConfig = PriorConfig()
    tokens: TokensConfig = TokensConfig()
    from_companion: bool = False  # Start from the prior that trained beside the tokenizer.

    def __post_init__(self) -> None:
        require(not (self.from_companion and self.run.init_from), "from_companion", "run.init_from is set as well")
