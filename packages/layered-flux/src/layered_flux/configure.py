"""From a preset, files and overrides to a config."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from layered_flux.config import TrainConfig
from trainkeel.config import load_config
from trainkeel.keys import Overrides, Sources, absolute_paths, as_list, refuse_idle
from trainkeel.presets import Presets

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "synth": ["art", "backgrounds", "photos", "fonts", "designs"],
    "base": ["flux", "transformer", "adapter", "decoder"],
}
IDLE = {
    "pixel": ["sampling.true_cfg", "sampling.guidance", "sampling.adapter_scale", "model.text_length"],
    "vae": [f"model.{key}" for key in ("grid", "layers", "heads", "mlp_ratio", "theta", "pixel_dim")],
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
