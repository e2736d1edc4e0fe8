"""From a preset, files and overrides to the config of a stage."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tokenizer_train.config import PriorTrainConfig, StageConfig, TrainConfig
from tokenizer_train.original.translate import Translator, translate_layers
from tokenizer_train.phases import parse_phases
from trainkeel.config import flatten, load_config
from trainkeel.files import PathLike
from trainkeel.presets import Presets

PRESETS = Presets(Path(__file__).with_name("presets"))
Source = PathLike | Mapping[str, Any] | StageConfig
Sources = Source | Sequence[Source]
Overrides = Sequence[str] | Mapping[str, Any]
C = TypeVar("C", bound=StageConfig)


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files (ours or the original's), mappings or configs."""
    layers, overrides = translate_layers(as_list(config), overrides, Translator.tokenizer_stage)
    layers = [*PRESETS.layers(preset, "train"), *layers]
    phases = parse_phases(load_config(TrainConfig, *layers, overrides=overrides).phases)
    total = {"run.steps": sum(phase.num_steps for phase in phases)}
    return load_config(TrainConfig, total, *layers, overrides=overrides)


def prior_config(
    preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: Mapping[str, Any] | None = None
) -> PriorTrainConfig:
    """The config of `train-prior`, as for `train_config`. `data` is the tokenizer's, which lies under all else."""
    layers, overrides = translate_layers(as_list(config), overrides, Translator.prior_stage)
    preset_layers = PRESETS.layers(preset, "train-prior")
    return load_config(PriorTrainConfig, {"data": data or {}}, *preset_layers, *layers, overrides=overrides)


def imported_configs(
    preset: str | None, config: Sources, overrides: Overrides, with_prior: bool
) -> tuple[TrainConfig, PriorTrainConfig | None]:
    """The configs of trained networks. How they were trained does not matter, so none of that can be refused."""
    layers, ours = translate_layers(as_list(config), overrides, Translator.trained_tokenizer)
    # With a prior, overrides in our style are its. Any variant can have these phases.
    layers = [*PRESETS.layers(preset, "train"), *layers, {"phases": "1:DO_PRIOR_AR:1"}]
    first = load_config(TrainConfig, *layers, overrides=() if with_prior else ours)
    if not with_prior:
        return first, None
    layers, ours = translate_layers(as_list(config), overrides, Translator.trained_prior)
    layers = [{"data": first.data}, *PRESETS.layers(preset, "train-prior"), *layers]
    return first, load_config(PriorTrainConfig, *layers, overrides=ours)


def inherited_data(data: Mapping[str, Any], new_source: bool) -> dict[str, Any]:
    """A stored run's `data` keys; without those that belong to its source, if another takes its place."""
    return {**data, "eval_source": None, "source_kwargs": {}} if new_source else dict(data)


def named_keys(overrides: Overrides) -> set[str]:
    return {
        item.partition("=")[0].strip() for item in (flatten(overrides) if isinstance(overrides, Mapping) else overrides)
    }


def as_list(config: Sources) -> list[Any]:
    """Each source on its own. `a.yaml,b.yaml` is two files, as in the original's scripts."""
    sources = [config] if isinstance(config, str) or not isinstance(config, Sequence) else config
    return [part for x in sources for part in (x.split(",") if isinstance(x, str) and not Path(x).exists() else [x])]


def with_absolute_paths(config: C) -> C:
    """So that later commands find a run's data from any folder."""

    def absolute(section: Any, *keys: str) -> Any:
        paths = {key: getattr(section, key) for key in keys}
        paths = {key: os.path.expanduser(path) for key, path in paths.items() if path}  # noqa: PTH111
        local = {key: os.path.abspath(path) for key, path in paths.items() if _is_local(path)}  # noqa: PTH100
        return dataclasses.replace(section, **local)

    changes = {
        "run": absolute(config.run, "init_from"),
        "data": absolute(config.data, "source", "eval_source"),
        "eval": absolute(config.eval, "feature_weights", "reconstruction_reference", "sample_reference"),
    }
    if isinstance(config, PriorTrainConfig):
        changes["tokens"] = absolute(config.tokens, "file", "eval_file")
    return dataclasses.replace(config, **changes)


def _is_local(source: str) -> bool:
    """A path, also one into a zip or with a pattern; not the name of a data set or a factory."""
    if source.partition(":")[0] in ("sample", "fashion-mnist"):
        return False
    return Path(source).exists() or "/" in source or source.endswith(".tar")
