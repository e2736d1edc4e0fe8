"""Trained models on disk: runs, checkpoints and exports."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from mdn_jax.config import BUILT_IN_SUMMARIES, OWN_MODULE, ModelConfig
from mdn_jax.networks import Networks
from mdn_jax.observations import Layout
from mdn_jax.original.networks import OriginalNetworks
from mdn_jax.posterior import Architecture, Posterior, Spec
from mdn_jax.supports import parse_supports
from trainkeel.checkpoints import Checkpoint, open_checkpoint, write_export
from trainkeel.config import load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.factories import call_factory
from trainkeel.files import PathLike
from trainkeel.stored import Weights, untrusted_code

PACKAGE, VERSION = "mdn-jax", 1


def describe(spec: Spec) -> dict[str, Any]:
    """What a checkpoint needs, besides weights, to build the posterior again."""
    architecture = spec.architecture
    info = {"package": PACKAGE, "version": VERSION, "names": list(spec.names), "layout": to_dict(spec.layout)}
    info |= {"supports": [support.plain() for support in spec.supports], "families": list(architecture.families)}
    if isinstance(architecture, Networks):
        return info | {"model": to_dict(architecture.config)}
    return info | {"original": to_dict(architecture)}


def open_model(path: PathLike, checkpoint: str | int = "best") -> Checkpoint:
    if (Path(path) / "post_mdn").is_dir():
        raise UserError(f"{path} looks like a run of the original; convert it with `{PACKAGE} import`")
    found = open_checkpoint(path, checkpoint)
    info = found.about.get("info", {})
    if info.get("package") != PACKAGE:
        raise UserError(f"{path} was not made by {PACKAGE}")
    if info["version"] > VERSION:
        raise UserError(f"{path} has model version {info['version']}; this {PACKAGE} reads up to {VERSION}")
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
            if config.summary == OWN_MODULE:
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


def _read_weights(found: Checkpoint, weights: Weights) -> dict[str, Any]:
    if weights == "raw" and "raw" not in found:
        raise UserError(f"{found.path} holds one set of weights; leave out --weights raw")
    return dict(found.read("model")["weights"] | (found.read("raw")["weights"] if weights == "raw" else {}))


def save_posterior(posterior: Posterior, folder: PathLike) -> Path:
    return write_export(folder, {"model": {"weights": posterior.weights}}, step=0, info=describe(posterior.spec))


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a run's weights and config, without the optimiser's state, to the folder `out`."""
    found = open_model(path, checkpoint)
    about = {key: found.about[key] for key in ("step", "info", "config", "identity", "metrics") if key in found.about}
    return write_export(out, {"model": {"weights": _read_weights(found, weights)}}, **about)


def same_model(a: Spec, b: Spec) -> bool:
    """Whether the weights of one serve the other."""

    def essentials(spec: Spec) -> dict[str, Any]:
        info = describe(dataclasses.replace(spec, layout=Layout((spec.layout.width,), spec.layout.names)))
        return info | {"model": info.get("model", {}) | {"residual": None, "min_rows": None}}

    return essentials(a) == essentials(b)
