"""From a preset, files and overrides to a config."""

from dataclasses import replace
from pathlib import Path

from layered_flux.config import TrainConfig
from trainkeel.config import load_config
from trainkeel.keys import Overrides, Sources, absolute_paths, as_list
from trainkeel.presets import Presets

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "synth": ["art", "backgrounds", "photos", "fonts", "designs"],
    "base": ["flux", "transformer", "adapter", "decoder"],
}


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train` and `synth`. `config` is one or more YAML files, mappings or configs."""
    sources = as_list(config)
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *sources, overrides=overrides)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    loras = tuple(str(Path(path).expanduser().absolute()) for path in config.base.loras)
    return absolute_paths(replace(config, base=replace(config.base, loras=loras)), PATH_KEYS)
