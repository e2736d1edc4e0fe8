"""The config of `train` and `synth`: its schema, and how it is loaded."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from layered_flux.designs.design import MAX_LAYERS
from trainkeel.config import (
    Overrides,
    Presets,
    RunConfig,
    Sources,
    absolute_paths,
    as_list,
    at_least,
    fixed,
    load_config,
    refuse_idle,
    require,
    within,
)

MAX_SIZE = 4096
PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "synth": ["art", "backgrounds", "photos", "fonts", "designs"],
    "base": ["flux", "transformer", "adapter", "decoder"],
}
PIXEL_KEYS = ("grid", "layers", "heads", "mlp_ratio", "theta", "pixel_dim")
# The keys that have no effect with each codec. Overriding one of them is an error.
IDLE_KEYS = {
    "pixel": ["sampling.true_cfg", "sampling.guidance", "sampling.adapter_scale", "model.text_length"],
    "poster": [
        *(f"model.{key}" for key in ("size", "slots", "text_length", *PIXEL_KEYS)),
        *(f"data.{key}" for key in ("cache", "workers", "sort_window", "shuffle_colours")),
        *("sampling", "noise", "accumulation", "gradient_checkpointing", "run.compile"),
    ],
    "vae": [f"model.{key}" for key in PIXEL_KEYS],
}


@dataclass(frozen=True, kw_only=True)
class SynthConfig:
    """The settings of the design generator. Sides are fractions of the canvas's side, and a pair is a range."""

    count: int = at_least(1000, 1)  # The number of designs to train on, or to write.
    seed: int = 0  # Design number i depends only on this seed and on i.
    # shapes: a few pieces on a square. poster: text, panels, art and photographs in varied layouts and sizes.
    style: Literal["shapes", "poster"] = "shapes"
    # The side of the canvas in pixels, or the limit of a poster's longer side. null: model.size, or 1024 for posters.
    size: int | None = within(None, 16, MAX_SIZE)
    art: str | None = None  # A folder of transparent pictures to use instead of the built-in shapes.
    backgrounds: str | None = None  # A folder of pictures to use instead of gradients.
    photos: str | None = None  # A folder of pictures to place as rectangles.
    fonts: str | None = None  # A folder of .ttf and .otf files to use instead of Pillow's font.
    designs: str | None = None  # Layered designs whose backgrounds and layers are remixed.
    elements: tuple[int, int] = within((2, 4), 0, MAX_LAYERS)  # The number of shapes or pieces of art in a design.
    sides: tuple[float, float] = within((0.3125, 0.625), 0.01, 1)  # The width and height of each of those elements.
    photo: float = within(0.6, 0, 1)  # The probability that a design has a photo, if `photos` is set.
    photo_sides: tuple[float, float] = within((0.3, 0.4), 0.01, 1)  # The width and height of the photo.
    text: float = within(0.0, 0, 1)  # The probability that a design has text.
    text_sides: tuple[float, float] = within((0.6, 0.8), 0.01, 1)  # The width of the text.
    tries: int = within(1, 1, 10_000)  # The number of positions tried for each layer, to avoid overlap.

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
    source: str | None = None  # Sample folders, PSD or OpenRaster files, or module:factory. null uses the generator.
    source_kwargs: dict[str, Any] = field(default_factory=dict)  # Keyword arguments for that factory.
    eval_source: str | None = None  # Held-out designs, of any kind that `source` takes.
    # Without eval_source, the fraction of the designs, or of the generator's files, that is held out.
    eval_fraction: float = within(0.05, 0, 0.9)
    cache: bool = True  # Encode every design once, into the run's cache folder, and then unload the text encoders.
    workers: int | Literal["auto"] = at_least("auto", 0)  # The number of threads that read designs.
    # Group the designs of this many steps into batches of similar token counts, to reduce padding.
    sort_window: int = at_least(1, 1)
    shuffle_colours: bool = False  # Permute red, green and blue as an augmentation (pixel codec).

    def __post_init__(self) -> None:
        if not self.cache:  # Only the cache knows the token counts.
            require(self.sort_window == 1, "sort_window", "must be 1 without data.cache, which has the lengths")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # poster: the built-in splitter's networks. pixel: a small FLUX from scratch. vae: the FLUX under `base`.
    codec: Literal["pixel", "vae", "poster"] = "pixel"
    size: int = within(32, 16, MAX_SIZE)  # Pictures are scaled so that their longer side has this many pixels.
    # The largest number of layers, plus 2 for the whole picture and the background.
    slots: int = within(52, 3, MAX_LAYERS + 2)
    text_length: int = within(512, 1, 512)  # The number of T5 tokens in a prompt (vae codec).
    grid: int = within(4, 1, 32)  # The side of a token in pixels (pixel codec).
    layers: int = at_least(3, 1)  # The number of transformer blocks (pixel codec).
    heads: int = at_least(2, 1)  # The number of attention heads, each 32 wide (pixel codec).
    mlp_ratio: float = at_least(2.0, 0.5)  # The feed-forward width as a multiple of the block width (pixel codec).
    theta: float = at_least(30.0, 1)  # The base of RoPE (pixel codec).
    pixel_dim: int = at_least(32, 2)  # The width of the per-pixel MLP (pixel codec).


@dataclass(frozen=True, kw_only=True)
class PosterConfig:
    """The settings for training the built-in splitter, with model.codec=poster."""

    pretrained: bool = fixed(True)  # Start from the weights that ship with the package instead of random ones.
    layers: int = at_least(2, 1)  # The number of layers of each design that the matting network sees in a batch.
    reuse: int = within(4, 1, 16)  # The number of batches that use a design each time it is read or generated.
    generated: float = within(0.0, 0, 1)  # With data.source, the fraction of designs that come from the generator.


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """The frozen weights of a fine-tune. Runs and exports refer to them by path and do not copy them."""

    flux: str | None = None  # The folder of FLUX in diffusers' layout.
    transformer: str | None = None  # The folder of a transformer to use instead of the one in `flux`.
    adapter: str | None = None  # The folder of the multi-layer adapter, a ControlNet.
    decoder: str | None = None  # The transparent decoder's file.
    loras: tuple[str, ...] = ()  # LoRA files that are merged into the backbone.
    random: bool = False  # Use a tiny FLUX with random weights instead of these files.

    def __post_init__(self) -> None:
        require(not (self.random and self.files), "random", "cannot be true beside the paths of real weights")

    @property
    def files(self) -> dict[str, str]:
        """The paths that are set, by their full config key."""
        named = {key: getattr(self, key) for key in ("flux", "transformer", "adapter", "decoder")}
        named |= {f"loras.{index}": path for index, path in enumerate(self.loras)}
        return {f"base.{key}": path for key, path in named.items() if path}


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = fixed(64, 1)  # The rank of the LoRA that a fine-tune trains.
    alpha: float = fixed(64.0, 1e-6)  # The LoRA's update is scaled by alpha / rank.
    dropout: float = within(0.0, 0, 0.99)  # The dropout on the LoRA's inputs.


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    # With muon, Muon trains the blocks' matrices and AdamW trains the other weights.
    name: Literal["muon", "adamw", "prodigy"] = fixed("muon")
    lr: float = at_least(4e-3, 1e-12)  # The peak learning rate. Prodigy estimates its own, so give it 1.
    betas: tuple[float, float] = within((0.9, 0.99), 0, 0.99999)  # The decay rates of the moments of AdamW or Prodigy.
    weight_decay: float = at_least(0.0, 0)  # Decoupled weight decay.
    warmup: float = at_least(40.0, 0)  # The length of the warmup in steps or, below 1, as a fraction of the run.
    # The length of the final linear decay of the learning rate, in the same units as warmup.
    cooldown: float = at_least(0.5, 0)
    clip: float = at_least(1.0, 0)  # The gradient norm is clipped to this value; 0 turns clipping off.

    def __post_init__(self) -> None:
        if self.name == "prodigy":
            require(self.lr >= 0.01, "lr", f"{self.lr:g} would scale down the learning rate that prodigy finds; use 1")
        else:
            require(self.lr < 0.5, "lr", f"{self.lr:g} is for prodigy; {self.name} needs a value such as 1e-4")


@dataclass(frozen=True, kw_only=True)
class NoiseConfig:
    # Training draws σ from the noise levels that sampling with this many steps would visit.
    levels: int = within(1000, 1, 1000)
    pure: float = within(0.5, 0, 1)  # The probability of using pure noise, σ = 1, instead.


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """Sampling. All but `steps` are for the vae codec; `guidance` and `adapter_scale` also apply in training."""

    steps: int = within(1, 1, 1000)  # The number of Euler steps from noise to layers.
    # The classifier-free guidance weight. At 1, the pass with the empty prompt is skipped.
    true_cfg: float = at_least(3.5, 0)
    guidance: float = at_least(4.0, 0)  # The distilled guidance value that FLUX embeds.
    adapter_scale: float = at_least(0.9, 0)  # Multiplies the adapter's outputs.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    # The most designs that `eval` scores. null: all of them, or 200 generated ones.
    test_designs: int | None = at_least(None, 1)
    designs: int = within(64, 0, 200)  # The most designs that are scored during training.
    shown: int = within(6, 0, 64)  # The number of scored designs that are logged as pictures.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The whole config of `train` and `synth`. Build one with `train_config`."""

    # How the message that refuses to continue a run on other data describes each identity key.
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
    batch_size: int = at_least(8, 1)  # The number of designs in an update, over all ranks and accumulation steps.
    accumulation: int = at_least(1, 1)  # The number of micro-batches into which each rank splits its share of a batch.
    gradient_checkpointing: bool = False  # Recompute the blocks in the backward pass, to save memory.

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


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """Build the config of `train` and `synth`.

    Args:
        preset: The name of a preset to start from.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Applied last, such as `["run.steps=100"]` or `{"run.steps": 100}`.

    Returns:
        The checked config.

    Raises:
        UserError: If the preset or a key is unknown, or a value is invalid.

    Example:
        >>> train_config("tiny", overrides=["run.steps=100"]).run.steps
        100
    """
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *as_list(config), overrides=overrides)


def refuse_idle_for_codec(keys: Iterable[str], config: TrainConfig) -> None:
    """Refuse any of `keys` that has no effect with the config's codec."""
    refuse_idle(keys, IDLE_KEYS[config.model.codec], f"on a model with the {config.model.codec} codec")


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Return the config with absolute paths, so that a run can be continued from any working folder."""
    loras = tuple(str(Path(path).expanduser().absolute()) for path in config.base.loras)
    return absolute_paths(replace(config, base=replace(config.base, loras=loras)), PATH_KEYS)


def input_paths(config: TrainConfig) -> list[object]:
    """Return the value of every key that names something to read, for `check_output`."""
    named = [getattr(getattr(config, section), key) for section, keys in PATH_KEYS.items() for key in keys]
    return [*named, *config.base.loras]
