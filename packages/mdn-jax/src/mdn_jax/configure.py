"""From a preset, files and overrides to a config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mdn_jax.config import TrainConfig
from trainkeel.config import flatten, load_config
from trainkeel.errors import UserError
from trainkeel.files import PathLike
from trainkeel.presets import Presets

PRESETS = Presets(Path(__file__).with_name("presets"))
Source = PathLike | Mapping[str, Any] | TrainConfig
Sources = Source | Sequence[Source]
Overrides = Sequence[str] | Mapping[str, Any]


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train` and `simulate`. `config` is one or more YAML files, mappings or configs."""
    given = [config] if isinstance(config, str) or not isinstance(config, Sequence) else config
    layers: list[Any] = [as_layer(source) for source in given]
    own = load_config(TrainConfig, *layers, overrides=overrides).data
    # The user's data replaces a preset's task.
    replaced = [{"data.task": None}] if own.source and not own.task else []
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *replaced, *layers, overrides=overrides)


def as_layer(source: Source) -> Any:
    return vars(source) if isinstance(source, TrainConfig) else source


def named_keys(overrides: Overrides) -> set[str]:
    items = flatten(overrides) if isinstance(overrides, Mapping) else overrides
    return {item.partition("=")[0].strip() for item in items}


def reading_config(saved: Mapping[str, Any], overrides: Overrides, allowed: tuple[str, ...]) -> TrainConfig:
    """A trained model's config, changed by `overrides` of the keys that the command uses."""
    config = load_config(TrainConfig, saved, overrides=overrides)
    for key in sorted(named_keys(overrides)):
        if not key.startswith(allowed):
            raise UserError(
                f"{key} has no effect on this command, which takes {', '.join(k.rstrip('.') for k in allowed)}"
            )
    return config
