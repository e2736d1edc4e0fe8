"""From a preset, files and overrides to a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdn_jax.config import TrainConfig
from trainkeel.config import Overrides, Presets, Source, Sources, as_list, load_config, named_keys
from trainkeel.errors import UserError

PRESETS = Presets(Path(__file__).with_name("presets"))


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train` and `simulate`. `config` is one or more YAML files, mappings or configs."""
    given = as_list(config)
    layers: list[Any] = [as_layer(source) for source in given]
    own = load_config(TrainConfig, *layers, overrides=overrides).data
    # The user's data replaces a preset's task.
    replaced = [{"data.task": None}] if own.source and not own.task else []
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *replaced, *layers, overrides=overrides)


def as_layer(source: Source) -> Any:
    return vars(source) if isinstance(source, TrainConfig) else source


def reading_config(saved: Mapping[str, Any], overrides: Overrides, allowed: tuple[str, ...]) -> TrainConfig:
    """A trained model's config, changed by `overrides` of the keys that the command uses."""
    config = load_config(TrainConfig, saved, overrides=overrides)
    for key in sorted(named_keys(overrides)):
        if not key.startswith(allowed):
            raise UserError(
                f"{key} has no effect on this command, which takes {', '.join(k.rstrip('.') for k in allowed)}"
            )
    return config
