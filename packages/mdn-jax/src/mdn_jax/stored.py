"""Trained models on disk: runs, checkpoints and exports."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from mdn_jax.config import BUILT_IN_SUMMARIES, ModelConfig
from mdn_jax.data.folders import DESCRIPTION
from mdn_jax.data.supports import parse_supports
from mdn_jax.models.networks import Networks
from mdn_jax.models.observations import Layout
from mdn_jax.models.posterior import PACKAGE, VERSION, Architecture, Posterior, Spec, describe
from mdn_jax.original.networks import OriginalNetworks
from trainkeel.checkpoints import Checkpoint, open_checkpoint, write_export
from trainkeel.commands import (
    PRIVATE,
    PYTHON_OBJECT,
    Weights,
    call_factory,
    check_origin,
    check_weights,
    untrusted_code,
)
from trainkeel.config import flatten, load_config
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output

log = logging.getLogger(__name__)
DIAGNOSTICS = "diagnostics.json"  # In a run folder: those of its last evaluation.


def open_model(path: PathLike, checkpoint: str | int = "best") -> Checkpoint:
    if (Path(path) / "post_mdn").is_dir():
        raise UserError(f"{path} looks like a run of the original; convert it with `{PACKAGE} import`")
    found = open_checkpoint(path, checkpoint)
    check_origin(found.about.get("info", {}), PACKAGE, VERSION, path)
    return found


def inputs_of(found: Checkpoint) -> list[object]:
    """Return the model's folder and the data that its run read, which no output may replace."""
    return [found.path, *data_inputs(found.about.get("config", {}).get("data", {}))]


def data_inputs(data: Mapping[str, Any]) -> list[object]:
    """Return the paths among the `data` keys: the sources, and any file that the task is given."""
    given = [value for value in flatten(data.get("task_kwargs", {})).values() if isinstance(value, str)]
    found: list[object] = [*filter(os.path.isfile, given)]
    for source in (Path(data[key]).expanduser() for key in ("source", "eval_source") if data.get(key)):
        # Of a folder of simulations only these parts are read, so draws and plots may lie beside them.
        found += [source / DESCRIPTION, *source.glob("chunks/*")] if source.is_dir() else [source]
    return found


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
    summary: nn.Module | None = None,
) -> Posterior:
    """The posterior in a run folder, a checkpoint or an export: the weights that validated best.

    Args:
        weights: `raw` for those that the optimiser held at that step, in place of their moving average.
        allow_code: Import the `module:factory` that the model names as its summary network.
        summary: That network itself, in place of importing it.
    """
    return read_posterior(open_model(path, checkpoint), weights, allow_code, summary)


def read_posterior(
    found: Checkpoint, weights: Weights, allow_code: bool, summary: nn.Module | None = None
) -> Posterior:
    info = found.about["info"]
    names, families, layout = tuple(info["names"]), tuple(info["families"]), load_config(Layout, info["layout"])
    architecture: Architecture
    if "original" in info:
        architecture = OriginalNetworks(**info["original"] | {"families": families})
    else:
        config = load_config(ModelConfig, info["model"])
        if config.summary not in (None, *BUILT_IN_SUMMARIES) and summary is None:
            if config.summary == PYTHON_OBJECT:
                raise UserError(f"{found.path} was trained with a Flax module as its summary; pass it as summary=")
            if not allow_code:
                raise untrusted_code(found.path, f"model.summary={config.summary}")
            summary = build_summary(config)
        architecture = Networks(config, families, layout, summary)
    spec = Spec(names, parse_supports(info["supports"], names), layout, architecture)
    return Posterior(spec, jax.device_put(_read_weights(found, weights)))


def build_summary(config: ModelConfig) -> nn.Module:
    module = call_factory(str(config.summary), config.summary_kwargs, "model.summary")
    if not isinstance(module, nn.Module):
        raise UserError(f"model.summary={config.summary} gave a {type(module).__name__}, not a flax.linen.Module")
    return module


def weights_used(found: Checkpoint, weights: Weights) -> str:
    """ema or raw. A run holds both; the original keeps no average."""
    info = found.about["info"]
    return "raw" if (weights == "raw" and "raw" in found) or "original" in info else str(info.get("weights", "ema"))


def _read_weights(found: Checkpoint, weights: Weights) -> dict[str, Any]:
    check_weights(weights, weights_used(found, weights), found.path)
    raw = found.read("raw")["weights"] if weights == "raw" and "raw" in found else {}
    read = dict(found.read("model")["weights"] | raw)
    model, names = found.about["info"].get("model", {}), found.about["info"]["names"]
    if model.get("kind") == "copula" and model["copula"]["components"] and len(names) > 1 and "copula" not in read:
        log.warning("%s was saved before its copula was trained, so it draws the parameters independently", found.path)
    return read


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a run's weights and config, without the optimiser's state, to the folder `out`."""
    found = open_model(path, checkpoint)
    check_output(out, folder=True, inputs=[path, *inputs_of(found)])
    about = {key: found.about[key] for key in ("step", "info", "config", "identity", "metrics") if key in found.about}
    about["info"] = about["info"] | {"weights": weights_used(found, weights)}
    if "config" in about:
        about["config"]["run"] |= PRIVATE
    return write_export(out, {"model": {"weights": _read_weights(found, weights)}}, **about)


def same_model(a: Spec, b: Spec) -> bool:
    """Whether the weights of one serve the other."""

    def essentials(spec: Spec) -> dict[str, Any]:
        info = describe(dataclasses.replace(spec, layout=Layout((spec.layout.width,), spec.layout.names)))
        return info | {"model": info.get("model", {}) | {"residual": None, "min_rows": None}}

    return essentials(a) == essentials(b)
