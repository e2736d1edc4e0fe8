"""From a preset, files and overrides to the config of a stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lsgm_utils.config import PriorTrainConfig, TrainConfig
from trainkeel.config import load_config
from trainkeel.keys import Overrides, Sources, as_list
from trainkeel.presets import Presets

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "sample_reference"],
    "latents": ["source", "eval_source"],
}


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files, mappings or configs."""
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *as_list(config), overrides=overrides)


def prior_config(
    preset: str | None = None, config: Sources = (), overrides: Overrides = (), base: Mapping[str, Any] | None = None
) -> PriorTrainConfig:
    """The config of `train-prior`, as for `train_config`. `base` holds what follows from `--from`, under all else."""
    layers = [base or {}, *PRESETS.layers(preset, "train-prior"), *as_list(config)]
    found = load_config(PriorTrainConfig, *layers, overrides=overrides)
    if not (found.latents.source or found.autoencoder.source):
        return found
    return load_config(PriorTrainConfig, {"run.best_metric": "eval/latent_nll"}, *layers, overrides=overrides)
