"""From a preset, files and overrides to the config of a stage."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lsgm_utils.config import PriorTrainConfig, TrainConfig
from trainkeel.config import Overrides, Presets, Sources, as_list, load_config, refuse_idle

PRESETS = Presets(Path(__file__).with_name("presets"))
PATH_KEYS = {
    "run": ["init_from"],
    "data": ["source", "eval_source"],
    "eval": ["feature_weights", "sample_reference"],
    "latents": ["source", "eval_source"],
}
SOLVER_KEYS = ("tol", "ode_eps", "steps", "max_evaluations", "solver")
PRIOR_KEYS = [
    *(f"sampling.{key}" for key in (*SOLVER_KEYS, "variance")),
    *(f"likelihood.{key}" for key in (*SOLVER_KEYS, "trace", "probes")),
    "eval.tol",
]
NCSNPP_KEYS = ["model.channel_mult", "model.fir"]


def train_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> TrainConfig:
    """The config of `train`. `config` is one or more YAML files, mappings or configs."""
    return load_config(TrainConfig, *PRESETS.layers(preset, "train"), *as_list(config), overrides=overrides)


def prior_config(preset: str | None = None, config: Sources = (), overrides: Overrides = ()) -> PriorTrainConfig:
    """The config of `train-prior`, as for `train_config`, without what follows from `--from`."""
    return prior_config_over({}, preset, config, overrides)


def prior_config_over(
    base: Mapping[str, Any], preset: str | None, config: Sources, overrides: Overrides
) -> PriorTrainConfig:
    layers = [base, *PRESETS.layers(preset, "train-prior"), *as_list(config)]
    found = load_config(PriorTrainConfig, *layers, overrides=overrides)
    if not (found.latents.source or found.autoencoder.source):
        return found
    return load_config(PriorTrainConfig, {"run.best_metric": "eval/latent_nll"}, *layers, overrides=overrides)


def refuse_idle_keys(keys: Collection[str], config: TrainConfig | PriorTrainConfig) -> None:
    """Those that a stage never reads, given its resolved `config`."""
    backbone = config.model.backbone
    if isinstance(config, TrainConfig):
        refuse_idle(keys, PRIOR_KEYS, "on a VAE alone: it is for the score-based prior of train-prior")
        others = [f"model.{name}" for name in ("light", "nvae") if name != backbone]
    else:
        if config.objective.vae == "frozen":
            refuse_idle(keys, ["vae_optimizer", "kl"], "while objective.vae is frozen")
        others = [] if backbone == "ncsnpp" else NCSNPP_KEYS
    refuse_idle(keys, others, f"with model.backbone={backbone}")
