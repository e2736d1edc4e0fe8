"""Loads and exports trained models, from runs, checkpoints and exports."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from mdn_jax.config import BUILT_IN_SUMMARIES, DataConfig, ModelConfig, TrainConfig
from mdn_jax.data.builtin_tasks import TASKS, get_task
from mdn_jax.data.folders import DESCRIPTION
from mdn_jax.data.supports import parse_supports
from mdn_jax.data.tasks import Task
from mdn_jax.models.ensemble import build_networks
from mdn_jax.models.observations import Layout
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.spec import PACKAGE, VERSION, Architecture, Spec, describe
from mdn_jax.original.networks import OriginalNetworks
from trainkeel.commands import PYTHON_OBJECT, StoredWeights, Weights, call_factory, untrusted_code
from trainkeel.config import Overrides, flatten, load_config, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike

log = logging.getLogger(__name__)
DIAGNOSTICS = "diagnostics.json"  # A run folder keeps the results of its last evaluation in this file.


class Stored(StoredWeights):
    """A run, a checkpoint or an export of mdn-jax. Its config is optional, since `Posterior.save` writes none."""

    package, version = PACKAGE, VERSION

    def refuse_foreign(self) -> None:
        if (self.path / "post_mdn").is_dir():
            raise UserError(f"{self.path} looks like a run of the original; convert it with `{PACKAGE} import`")
        if (self.path / "rounds").is_dir() and not (self.path / "checkpoints").is_dir():
            raise UserError(f"{self.path} has not finished its rounds; repeat its train command")

    @property
    def inputs(self) -> list[object]:
        values = self.config_values()
        return [*super().inputs, *data_inputs(values.get("data", {})), values.get("rounds", {}).get("observation")]

    @property
    def weights_used(self) -> str:
        # A run holds both kinds of weights. The original project keeps no average.
        if self._reads_raw_part or "original" in self.info:
            return "raw"
        return str(self.info.get("weights", "ema"))

    @property
    def _reads_raw_part(self) -> bool:
        return self.weights == "raw" and "raw" in self.checkpoint

    def read(self, part: str) -> dict[str, Any]:
        weights = dict(self.checkpoint.read(part)["weights"])
        if self._reads_raw_part:
            weights |= self.checkpoint.read("raw")["weights"]
        model = self.info.get("model", {})
        needs_copula = model.get("kind") == "copula" and model["copula"]["components"] and len(self.info["names"]) > 1
        if needs_copula and "first" in weights and "copula" not in weights:
            message = "%s was saved before its copula was trained, so it draws the parameters independently"
            log.warning(message, self.checkpoint.path)
        return {"weights": weights}


def reading_config(saved: Mapping[str, Any], overrides: Overrides = (), allowed: tuple[str, ...] = ()) -> TrainConfig:
    """Return a trained model's config with `overrides`, whose keys must start with one of `allowed`."""
    config = load_config(TrainConfig, saved, overrides=overrides)
    for key in sorted(named_keys(overrides)):
        if not key.startswith(allowed):
            taken = ", ".join(prefix.rstrip(".") for prefix in allowed)
            raise UserError(f"{key} has no effect on this command, which takes {taken}")
    return config


def data_inputs(data: Mapping[str, Any]) -> list[object]:
    """Return the paths among the `data` keys: the sources, and any file that the task is given."""
    given = [value for value in flatten(data.get("task_kwargs", {})).values() if isinstance(value, str)]
    found: list[object] = [*filter(os.path.isfile, given)]
    for source in (Path(data[key]).expanduser() for key in ("source", "eval_source") if data.get(key)):
        # Of a folder of simulations only these parts are read, so draws and plots may lie beside them.
        found += [source / DESCRIPTION, *source.glob("chunks/*")] if source.is_dir() else [source]
    return found


def stored_task(data: DataConfig, path: PathLike, allowed: bool) -> Task:
    """Return the task that the config of the model at `path` names. A user's own code must be `allowed`."""
    if data.task not in TASKS and not allowed:
        raise untrusted_code(path, f"data.task={data.task}")
    return get_task(str(data.task), **data.task_kwargs)


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    summary: nn.Module | None = None,
) -> Posterior:
    """Load a trained posterior, by default from the best checkpoint.

    Args:
        path: A run folder, a checkpoint or an export.
        checkpoint: Which of a run's checkpoints to read: `best`, `last` or a step.
        weights: `raw` for the weights that the optimizer held at that step, in place of the EMA weights.
        allow_code: Import the `module:factory` that the model names as its summary network.
        summary: That network itself, in place of importing it.

    Returns:
        The posterior.

    Raises:
        UserError: If `path` holds no model of mdn-jax, or its summary network is neither allowed nor given.
    """
    return read_posterior(Stored(path, checkpoint, weights, allow_code), summary)


def read_posterior(stored: Stored, summary: nn.Module | None = None) -> Posterior:
    """Build the stored posterior. `summary` stands in for the summary network that its config names."""
    info, path = stored.info, stored.checkpoint.path
    names, families = tuple(info["names"]), tuple(info["families"])
    layout, supports = load_config(Layout, info["layout"]), parse_supports(info["supports"], names)
    architecture: Architecture
    if "original" in info:
        architecture = OriginalNetworks(**info["original"] | {"families": families})
    else:
        config = load_config(ModelConfig, info["model"])
        if config.summary not in (None, *BUILT_IN_SUMMARIES) and summary is None:
            if config.summary == PYTHON_OBJECT:
                raise UserError(f"{path} was trained with a Flax module as its summary; pass it as summary=")
            if not stored.allow_code:
                raise untrusted_code(path, f"model.summary={config.summary}")
            summary = build_summary(config)
        modelled = {key: tuple(value) for key, value in info.get("likelihood", {}).items()}
        architecture = build_networks(config, supports, layout, summary, **modelled)
    spec = Spec(names, supports, layout, architecture)
    return Posterior(spec, jax.device_put(stored.read("model")["weights"]))


def build_summary(config: ModelConfig) -> nn.Module:
    """Import and build the user's summary network."""
    module = call_factory(str(config.summary), config.summary_kwargs, "model.summary")
    if not isinstance(module, nn.Module):
        raise UserError(f"model.summary={config.summary} gave a {type(module).__name__}, not a flax.linen.Module")
    return module


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a run's weights and config for sharing, without the optimizer's state.

    Args:
        path: A run folder, a checkpoint or an export.
        out: The folder to write.
        checkpoint: Which of a run's checkpoints to read: `best`, `last` or a step.
        weights: `raw` for the weights that the optimizer held, in place of the EMA weights.

    Returns:
        The folder that was written.

    Raises:
        UserError: If `path` holds no model of mdn-jax, or `out` would replace other files.
    """
    return Stored(path, checkpoint, weights).export(out, ["model"])


def same_model(a: Spec, b: Spec) -> bool:
    """Say whether the weights of one model fit the other."""

    def essentials(spec: Spec) -> dict[str, Any]:
        layout = Layout((spec.layout.width,), spec.layout.names, missing=spec.layout.missing)
        info = describe(dataclasses.replace(spec, layout=layout))
        return info | {"model": info.get("model", {}) | {"residual": None, "min_rows": None}}

    return essentials(a) == essentials(b)
