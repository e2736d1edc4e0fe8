"""The keys of `train` and `synth`."""

from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from layered_flux.designs.design import MAX_LAYERS
from trainkeel.config import RunConfig, at_least, fixed, require, within

MAX_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class SynthConfig:
    """The generator. Sides are shares of the canvas's; a pair is a range."""

    count: int = at_least(1000, 1)  # The designs to train on, or to write.
    seed: int = 0  # Design number i follows from this and i alone.
    # shapes: a few pieces on a square. poster: text, panels, art and photographs in varied layouts and sizes.
    style: Literal["shapes", "poster"] = "shapes"
    # The canvas's side in pixels, or the most for a poster's longer side. null: model.size, or 1024 for posters.
    size: int | None = within(None, 16, MAX_SIZE)
    art: str | None = None  # A folder of transparent pictures, in place of the built-in shapes.
    backgrounds: str | None = None  # A folder of pictures, in place of gradients.
    photos: str | None = None  # A folder of pictures, to place as rectangles.
    fonts: str | None = None  # A folder of .ttf and .otf files, in place of Pillow's font.
    designs: str | None = None  # Layered designs, whose backgrounds and layers are mixed anew.
    elements: tuple[int, int] = within((2, 4), 0, MAX_LAYERS)  # How many shapes, or pieces of art.
    sides: tuple[float, float] = within((0.3125, 0.625), 0.01, 1)  # Their sides.
    photo: float = within(0.6, 0, 1)  # The chance of a photo, if there are `photos`.
    photo_sides: tuple[float, float] = within((0.3, 0.4), 0.01, 1)  # Its sides.
    text: float = within(0.0, 0, 1)  # The chance of some text.
    text_sides: tuple[float, float] = within((0.6, 0.8), 0.01, 1)  # Its width.
    tries: int = within(1, 1, 10_000)  # Places tried for each layer, to avoid overlap.

    def __post_init__(self) -> None:
        for key in ("elements", "sides", "photo_sides", "text_sides"):
            low, high = getattr(self, key)
            require(low <= high, key, f"expected [least, most], got [{low}, {high}]")
        if self.style == "poster":
            for key in ("elements", "sides", "photo", "photo_sides", "text", "text_sides", "tries"):
                require(getattr(self, key) == getattr(SynthConfig, key), key, "has no effect with synth.style=poster")
        else:
            require(not (self.designs and self.backgrounds), "backgrounds", "has no effect beside synth.designs")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    source: str | None = None  # Sample folders, PSD or OpenRaster files, or module:factory. null: the generator.
    source_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    eval_source: str | None = None  # Held-out designs, of any kind that `source` takes.
    # The share held out without eval_source: of the designs, or of the generator's files.
    eval_fraction: float = within(0.05, 0, 0.9)
    cache: bool = True  # Encode every design once, into the run's cache folder, and then unload the text encoders.
    workers: int | Literal["auto"] = at_least("auto", 0)  # Threads that read designs for the cache.
    sort_window: int = at_least(1, 1)  # The designs of so many steps are batched by length, to save padding.
    shuffle_colours: bool = False  # Permute red, green and blue; for the pixel codec.

    def __post_init__(self) -> None:
        require(
            self.cache or self.sort_window == 1, "sort_window", "must be 1 without data.cache, which has the lengths"
        )


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # poster: the built-in splitter's networks. pixel: a small FLUX from scratch. vae: the FLUX under `base`.
    codec: Literal["pixel", "vae", "poster"] = "pixel"
    size: int = within(32, 16, MAX_SIZE)  # Pictures are scaled to this longer side.
    slots: int = within(52, 3, MAX_LAYERS + 2)  # The most layers, plus 2.
    text_length: int = within(512, 1, 512)  # T5 tokens, for the vae codec.
    grid: int = within(4, 1, 32)  # A token's side in pixels, for the pixel codec.
    layers: int = at_least(3, 1)  # Transformer blocks, for the pixel codec.
    heads: int = at_least(2, 1)  # Attention heads, each 32 wide, for the pixel codec.
    mlp_ratio: float = at_least(2.0, 0.5)  # The feed-forward layers' width over the blocks', for the pixel codec.
    theta: float = at_least(30.0, 1)  # RoPE's base, for the pixel codec.
    pixel_dim: int = at_least(32, 2)  # The width of the pixel codec's head.


@dataclass(frozen=True, kw_only=True)
class PosterConfig:
    """Training the built-in splitter, with model.codec=poster."""

    pretrained: bool = fixed(True)  # Start from the weights that ship with the package, and not from random ones.
    layers: int = at_least(2, 1)  # The layers that the matting network sees for each design in a batch.
    reuse: int = within(4, 1, 16)  # How many batches a design is in, each time that it is read or generated.
    generated: float = within(0.0, 0, 1)  # Beside data.source, the share of designs that come from the generator.


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """The frozen weights of a fine-tune. Runs and exports name them and do not hold them."""

    flux: str | None = None  # A diffusers folder.
    transformer: str | None = None  # In place of the one in `flux`.
    adapter: str | None = None  # The folder of the multi-layer adapter, a ControlNet.
    decoder: str | None = None  # The transparent decoder's file.
    loras: tuple[str, ...] = ()  # LoRA files that are merged into the backbone.
    random: bool = False  # A tiny FLUX with random weights in place of all these.

    def __post_init__(self) -> None:
        require(not (self.random and self.files), "random", "cannot be true beside the paths of real weights")

    @property
    def files(self) -> dict[str, str]:
        """The paths that are set, by key."""
        named = {key: getattr(self, key) for key in ("flux", "transformer", "adapter", "decoder")}
        named |= {f"loras.{index}": path for index, path in enumerate(self.loras)}
        return {f"base.{key}": path for key, path in named.items() if path}


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = fixed(64, 1)  # Of the LoRA that a fine-tune trains.
    alpha: float = fixed(64.0, 1e-6)  # Its update is scaled by alpha / rank.
    dropout: float = within(0.0, 0, 0.99)  # On its inputs.


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["muon", "adamw", "prodigy"] = fixed("muon")  # muon: for the blocks' matrices, with AdamW elsewhere.
    lr: float = at_least(4e-3, 1e-12)  # The full rate. Prodigy finds its own, and takes 1.
    betas: tuple[float, float] = within((0.9, 0.99), 0, 0.99999)  # The decay of the two moments of AdamW or Prodigy.
    weight_decay: float = at_least(0.0, 0)  # Decoupled.
    warmup: float = at_least(40.0, 0)  # Steps or, below 1, a share of the run.
    cooldown: float = at_least(0.5, 0)  # The last part, in which the rate falls in a line; in the units of warmup.
    clip: float = at_least(1.0, 0)  # The largest norm of the gradient; 0 is no limit.

    def __post_init__(self) -> None:
        if self.name == "prodigy":
            require(self.lr >= 0.01, "lr", f"{self.lr:g} would scale down the rate that prodigy finds; use 1")
        else:
            require(self.lr < 0.5, "lr", f"{self.lr:g} is for prodigy; {self.name} needs a rate such as 1e-4")


@dataclass(frozen=True, kw_only=True)
class NoiseConfig:
    # In training, σ is one of the values that sampling in so many steps would visit.
    levels: int = within(1000, 1, 1000)
    pure: float = within(0.5, 0, 1)  # The chance that σ is 1 instead.


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """The last three are for the vae codec. `guidance` and `adapter_scale` also hold in training."""

    steps: int = within(1, 1, 1000)  # K: the steps from noise to layers.
    true_cfg: float = at_least(3.5, 0)  # w: classifier-free guidance. At 1 the pass with the empty prompt is skipped.
    guidance: float = at_least(4.0, 0)  # g, which FLUX embeds.
    adapter_scale: float = at_least(0.9, 0)  # Multiplies the adapter's outputs.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    test_designs: int | None = at_least(None, 1)  # The most that `eval` scores. null: all, or 200 generated ones.
    designs: int = within(64, 0, 200)  # The most that are scored during training.
    shown: int = within(6, 0, 64)  # Those of them that are shown.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    # What the keys of a run's identity stand for, for the message that refuses to continue with other data.
    _identity_subjects = MappingProxyType(
        {
            "data.source": "the training data (data.source, or the keys that generate it)",
            "data.eval_source": "the held-out data (data.eval_source or data.eval_fraction)",
        }
    )

    run: RunConfig = RunConfig()
    data: DataConfig = field(default_factory=DataConfig)
    synth: SynthConfig = SynthConfig()
    model: ModelConfig = fixed(ModelConfig())
    poster: PosterConfig = PosterConfig()
    base: BaseConfig = BaseConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    noise: NoiseConfig = NoiseConfig()
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()
    batch_size: int = at_least(8, 1)  # Designs in an update, over all ranks and accumulation steps.
    accumulation: int = at_least(1, 1)  # The chunks in which each rank takes its part of a batch.
    gradient_checkpointing: bool = False  # Compute the blocks again in the backward pass, to save memory.

    def __post_init__(self) -> None:
        if self.model.codec == "poster":
            require(self.optimizer.name != "prodigy", "optimizer.name", "the poster splitter takes muon or adamw")
        else:
            require(self.poster == PosterConfig(), "poster", "is for model.codec=poster; start from the preset poster")
        if self.model.codec != "vae":
            require(self.base == BaseConfig(), "base", "is for model.codec=vae; start from the preset cld or tiny-lora")
            require(self.lora == LoraConfig(), "lora", "is for model.codec=vae; the other codecs train all weights")
        else:
            require(not self.data.shuffle_colours, "data.shuffle_colours", "is for model.codec=pixel")
            require(self.optimizer.name != "muon", "optimizer.name", "a fine-tune takes prodigy or adamw")
