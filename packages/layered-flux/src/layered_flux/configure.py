"""From a preset, files and overrides to a config."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from layered_flux.config import TrainConfig
from trainkeel.config import Overrides, Presets, Sources, absolute_paths, as_list, load_config, refuse_idle

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "synth": ["art", "backgrounds", "photos", "fonts", "designs"],
    "base": ["flux", "transformer", "adapter", "decoder"],
}
PIXEL_KEYS = ("grid", "layers", "heads", "mlp_ratio", "theta", "pixel_dim")
IDLE = {
    "pixel": ["sampling.true_cfg", "sampling.guidance", "sampling.adapter_scale", "model.text_length"],
    "poster": [
        *(f"model.{key}" for key in ("size", "slots", "text_length", *PIXEL_KEYS)),
        *(f"data.{key}" for key in ("cache", "workers", "sort_window", "shuffle_colours")),
        *("sampling", "noise", "accumulation", "gradient_checkpointing", "run.compile"),
    ],
    "vae": [f"model.{key}" for key in PIXEL_KEYS],
}


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train` and `synth`. `config` is one or more YAML files, mappings or configs."""
    sources = as_list(config)
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *sources, overrides=overrides)


def refuse_idle_for_codec(keys: Iterable[str], config: TrainConfig) -> None:
    refuse_idle(keys, IDLE[config.model.codec], f"on a model with the {config.model.codec} codec")


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    loras = tuple(str(Path(path).expanduser().absolute()) for path in config.base.loras)
    return absolute_paths(replace(config, base=replace(config.base, loras=loras)), PATH_KEYS)


def input_paths(config: TrainConfig) -> list[object]:
    """The value of each key that names something to read, for `check_output`."""
    named = [getattr(getattr(config, section), key) for section, keys in PATH_KEYS.items() for key in keys]
    return [*named, *config.base.loras]
