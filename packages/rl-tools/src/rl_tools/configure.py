"""From a preset, files and overrides to a config."""

import os
from pathlib import Path
from typing import Any

from rl_tools.config import TrainConfig
from trainkeel.config import Overrides, Presets, Source, Sources, as_list, load_config, named_keys, read_yaml, to_dict

PRESETS = Presets(Path(__file__).with_name("presets"))


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files, mappings or configs.

    A run's length is `run.steps` or `env.steps`, whichever was set last; if one source sets both, the shorter.
    """
    sources = as_list(config)
    layers: list[Any] = [*PRESETS.layers(preset, "train"), *sources]
    merged = load_config(TrainConfig, *layers, overrides=overrides)
    named = [keys & {"run.steps", "env.steps"} for keys in (*map(_keys, layers), named_keys(overrides))]
    last = next((keys for keys in reversed(named) if keys), set())
    if last == {"run.steps"}:
        return load_config(TrainConfig, merged, {"env.steps": None})
    if last == {"env.steps"} and merged.env.steps:
        return load_config(TrainConfig, merged, {"run.steps": merged.most_updates})
    return merged


def _keys(source: Source) -> set[str]:
    return named_keys(read_yaml(source) if isinstance(source, str | os.PathLike) else to_dict(source))
