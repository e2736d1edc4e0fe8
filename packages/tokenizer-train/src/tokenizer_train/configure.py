"""From a preset, files and overrides to the config of a stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from tokenizer_train.config import PriorTrainConfig, StageConfig, TrainConfig
from tokenizer_train.original.translation.translate import Translator, translate_layers
from tokenizer_train.phases.parsing import parse_phases
from trainkeel.config import Overrides, Presets, Sources, absolute_paths, as_list, load_config

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "reconstruction_reference", "sample_reference"],
    "tokens": ["source", "eval_source"],
}
C = TypeVar("C", bound=StageConfig)


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files (ours or the original's), mappings or configs."""
    layers, overrides = translate_layers(split_sources(config), overrides, Translator.tokenizer_stage)
    layers = [*PRESETS.layers(preset, "train"), *layers]
    phases = parse_phases(load_config(TrainConfig, *layers, overrides=overrides).phases)
    total = {"run.steps": sum(phase.num_steps for phase in phases)}
    return load_config(TrainConfig, total, *layers, overrides=overrides)


def prior_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> PriorTrainConfig:
    """The config of `train-prior`, as for `train_config`, without what follows from `--from`."""
    return prior_config_over({}, preset, config, overrides)


def prior_config_over(
    base: Mapping[str, Any], preset: str | None, config: Sources, overrides: Overrides
) -> PriorTrainConfig:
    layers, overrides = translate_layers(split_sources(config), overrides, Translator.prior_stage)
    preset_layers = PRESETS.layers(preset, "train-prior")
    return load_config(PriorTrainConfig, base, *preset_layers, *layers, overrides=overrides)


def imported_configs(
    preset: str | None, config: Sources, overrides: Overrides, with_prior: bool
) -> tuple[TrainConfig, PriorTrainConfig | None]:
    """The configs of trained networks. How they were trained does not matter, so none of that can be refused."""
    layers, ours = translate_layers(split_sources(config), overrides, Translator.trained_tokenizer)
    # With a prior, overrides in our style are its. Any variant can have these phases.
    layers = [*PRESETS.layers(preset, "train"), *layers, {"phases": "1:DO_PRIOR_AR:1"}]
    first = load_config(TrainConfig, *layers, overrides=() if with_prior else ours)
    if not with_prior:
        return first, None
    layers, ours = translate_layers(split_sources(config), overrides, Translator.trained_prior)
    layers = [{"data": first.data}, *PRESETS.layers(preset, "train-prior"), *layers]
    return first, load_config(PriorTrainConfig, *layers, overrides=ours)


def split_sources(config: Sources) -> list[Any]:
    """Each source on its own. `a.yaml,b.yaml` is two files, as in the original's scripts."""
    sources = as_list(config)
    return [part for x in sources for part in (x.split(",") if isinstance(x, str) and not Path(x).exists() else [x])]


def with_absolute_paths(config: C) -> C:
    return absolute_paths(config, PATH_KEYS)
