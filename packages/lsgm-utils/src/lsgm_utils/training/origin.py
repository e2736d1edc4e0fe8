"""Resolving and opening what a prior is trained on: a VAE, an external autoencoder or an array of latents."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lsgm_utils.config import PATH_KEYS, PRESETS, PriorTrainConfig, prior_config, prior_config_over, train_config
from lsgm_utils.data.conditions import Conditions, image_labels, open_conditions
from lsgm_utils.data.latents import SUFFIXES, LatentSet, split_latents
from lsgm_utils.models.autoencoder import KEY, Autoencoder, is_diffusers_folder, load_diffusers
from lsgm_utils.models.building import build_autoencoder, made_by_user
from lsgm_utils.models.vae import VAE
from lsgm_utils.original.data_files import read_data
from lsgm_utils.stored import Stored, require_shape
from trainkeel.checkpoints import run_checkpoints
from trainkeel.commands import PYTHON_OBJECT, is_factory
from trainkeel.config import Overrides, Sources, absolute_paths, flatten, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, hub_id
from trainkeel.seeding import seed_globals
from trainkeel.torch import fingerprint
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import load_stage_two_config
from trainkeel.vision.data import data_identity, open_run_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The resolved arguments of `train_prior`, before any network or data is opened."""

    config: PriorTrainConfig
    preset: str | None
    stored: Stored | None = None  # The run or export that holds the VAE or the autoencoder, if there is one.
    own_copy: bool = False  # Whether `stored` is the run itself, whose VAE may have trained since it began.
    given: Any = None  # An array or an autoencoder that was passed as a Python object.


@dataclass(frozen=True)
class Origin:
    """The opened encoder and data that a prior is trained on. `vae` is None for an array of latents."""

    config: PriorTrainConfig  # The data's `auto` keys are resolved.
    vae: VAE | Autoencoder | None
    train: ImageSet | LatentSet
    validation: ImageSet | LatentSet
    identity: dict[str, str]  # Its entry "--from" is the fingerprint of the VAE as it was before stage 2.
    train_conditions: Conditions | None = None
    validation_conditions: Conditions | None = None


def resolve_request(
    source: Any,
    out: PathLike | None,
    preset: str | None,
    config: Sources,
    overrides: Overrides,
    allow_code: bool = False,
    own_data: bool = False,
) -> Request:
    """Work out the prior's config and its source from the arguments of `train_prior`.

    A source that is a run or an export passes on its preset and its data keys. Without a source, a run that continues
    in `out` uses its own copy of the VAE.
    """
    base = _external_source_keys(source)
    stored = None if base or source is None else _open_stored(source, allow_code)
    if not (preset or config or base):
        preset = stored.info.get("preset") if stored else saved_value(out, "info.preset")
    asked = prior_config_over(base, preset, config, overrides)
    outside = {"latents.source": asked.latents.source, KEY: asked.autoencoder.source}
    continued = bool(out and run_checkpoints(Path(out)).all())
    clash = next((key for key, value in outside.items() if value and value != base.get(key)), None)
    if source is not None and clash is not None:
        same_path = clash in base and Path(str(outside[clash])).resolve() == Path(base[clash]).resolve()
        if not same_path:
            raise UserError(f"{clash} is set as well as --from; give one or the other")
    # A run that continues has its own copy of the autoencoder, so the folder that its config names may be gone.
    name = asked.autoencoder.source
    held = name is not None and not is_factory(name) and name == saved_value(out, "config.autoencoder.source")
    if base or (any(outside.values()) and not held):
        given = None if isinstance(source, str | os.PathLike) else source
        return Request(absolute_paths(asked, PATH_KEYS), preset, given=given)
    if source is None and not continued:
        sources = "a VAE's run or export, a diffusers autoencoder, or an array of latents"
        raise UserError(f"--from is required: {sources}; an autoencoder's hub id goes in {KEY}")
    stored = stored or Stored(str(out), "last", allow_code=allow_code)
    if source is not None and "vae" not in stored.info:
        raise UserError(f"{source} is a prior on an array, and holds no VAE; to start from it, use run.init_from")
    saved = to_dict(stored.config)
    base = {key: saved[key] for key in ("latents", "autoencoder") if key in saved}
    settings = load_stage_two_config(
        stored.config.data, lambda data: prior_config_over({**base, "data": data}, preset, config, overrides), own_data
    )
    inherited = ["eval_source"] if own_data else ["eval_source", "source"]
    stored.refuse_unnamed_code([f"data.{k}" for k in inherited if getattr(asked.data, k) != getattr(settings.data, k)])
    settings = absolute_paths(settings, PATH_KEYS)
    return Request(settings, preset, stored, own_copy=source is None)


def _open_stored(source: PathLike, allow_code: bool) -> Stored:
    """Open the run or export of `--from`. If a hub id names none, say how to name a diffusers autoencoder."""
    try:
        return Stored(source, allow_code=allow_code)
    except UserError as error:
        if hub_id(source) is None:
            raise
        advice = f"for a diffusers autoencoder, give {KEY}={source} in place of --from"
        raise UserError(f"{str(error).rstrip('.')}; {advice}") from error


def note_batch_size(request: Request, overrides: Overrides) -> None:
    """Say so if stage 1 was given a batch size of its own, and stage 2 keeps that of its preset."""
    stored, size = request.stored, request.config.batch_size
    if stored is None or stored.stage != 1 or "batch_size" in named_keys(overrides):
        return
    first, preset = stored.config.batch_size, stored.info.get("preset")
    given = first != train_config(preset if preset in PRESETS.describe() else None).batch_size
    if given and first != size and size == prior_config(request.preset).batch_size:
        log.warning("stage 1 had batch_size=%d, which stage 2 does not take over; it uses batch_size=%d", first, size)


def saved_value(out: PathLike | None, key: str) -> Any:
    """Return a value from the newest metadata of the run in `out`, such as "config.sde.sigma2_max", or None."""
    checkpoints = run_checkpoints(Path(out)).all() if out else []
    saved = (flatten(checkpoint.about) for checkpoint in reversed(checkpoints))
    return next((values[key] for values in saved if key in values), None)


def _external_source_keys(source: Any) -> dict[str, Any]:
    """Return the config key that `--from` stands for, with its value. A run or an export stands for none."""
    if source is None:
        return {}
    if not isinstance(source, str | os.PathLike):
        is_network = isinstance(source, nn.Module) or (isinstance(source, tuple | list) and any(map(callable, source)))
        return {KEY: PYTHON_OBJECT} if is_network else {"latents.source": PYTHON_OBJECT}
    path = Path(source).expanduser()
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        return {"latents.source": os.fspath(source)}
    if is_diffusers_folder(path):
        return {KEY: str(path.absolute())}
    return {KEY: os.fspath(source)} if is_factory(os.fspath(source)) else {}


def open_origin(
    request: Request, data: object, own_vae: Any, stored_identity: Mapping[str, str] | None = None
) -> Origin:
    """Open the networks and the data of a request. `data` and `own_vae` are the caller's objects in memory, if any."""
    config, stored = request.config, request.stored
    if config.latents.source:
        if data is not None or config.data.source != "sample" or config.data.eval_source:
            raise UserError("an array of latents needs no images; held-out ones go in latents.eval_source")
        source = config.latents.source if request.given is None else request.given
        train, held_out = split_latents(source, config.latents.eval_source, config.data.eval_fraction)
        identity = {"latents.source": train.fingerprint, "latents.eval_source": held_out.fingerprint}
        return Origin(config, None, train, held_out, identity)
    seed_globals(config.run.seed, "autoencoder")  # A factory's random weights must be the same on resume.
    images = config.data
    if stored is not None:
        vae = stored.vae(own_vae)
    else:
        networks = _external_networks(config, request.given)
        channels = getattr(getattr(networks, "config", None), "in_channels", None)
        if channels and images.channels == "auto":
            images = dataclasses.replace(images, channels=channels)
    opened = open_run_data(images, data, read_data, stored_identity or {})
    if stored is None:
        vae = build_autoencoder(networks, opened.train.shape)
    assert vae is not None
    given = stored.info["origin"] if stored and request.own_copy else fingerprint(vae)
    identity = {"--from": given, **data_identity(opened)}
    config = dataclasses.replace(config, data=opened.config)
    return Origin(config, vae, require_shape(opened.train, vae), opened.validation, identity)


def add_conditions(origin: Origin, given: object = None) -> Origin:
    """Return the origin with its examples' conditions. `given` is an array in place of `conditions.source`."""
    config, kind = origin.config, origin.config.model.conditioning
    if given is not None:
        source = str(Path(given).absolute()) if isinstance(given, str | os.PathLike) else PYTHON_OBJECT
        config = dataclasses.replace(config, conditions=dataclasses.replace(config.conditions, source=source))
    if kind == "none":
        return origin
    if kind == "class" and isinstance(origin.train, ImageSet) and isinstance(origin.validation, ImageSet):
        train = image_labels(origin.train)
        if train is None:
            raise UserError(f"model.conditioning=class needs labels, and {origin.train.name} has none")
        return dataclasses.replace(
            origin, train_conditions=train, validation_conditions=image_labels(origin.validation)
        )
    files = config.conditions
    if files.source is None:
        raise UserError(f"model.conditioning={kind} needs conditions.source, an array with a row for each example")
    table = held_out = open_conditions(files.source if given is None else given, kind, "conditions.source")
    identity = origin.identity | {"conditions.source": table.fingerprint}
    if config.latents.eval_source or config.data.eval_source:
        if files.eval_source is None:
            raise UserError(
                f"{origin.validation.name} needs conditions of its own; name them as conditions.eval_source"
            )
        held_out = open_conditions(files.eval_source, kind, "conditions.eval_source").fitted_to(
            table.classes, table.size
        )
        identity["conditions.eval_source"] = held_out.fingerprint
    elif files.eval_source and config.latents.source:
        raise UserError("conditions.eval_source has no effect without latents.eval_source")
    train, validation = table.of(origin.train), held_out.of(origin.validation)
    return dataclasses.replace(
        origin, config=config, identity=identity, train_conditions=train, validation_conditions=validation
    )


def _external_networks(config: PriorTrainConfig, given: Any) -> Any:
    """Return the autoencoder that `autoencoder.source` names: the user's own, or one from diffusers."""
    name, kwargs = str(config.autoencoder.source), config.autoencoder.kwargs
    if name == PYTHON_OBJECT or is_factory(name):
        return made_by_user(given, name, kwargs, KEY, "vae")
    return load_diffusers(os.path.expanduser(name), kwargs)  # noqa: PTH111 (Path would rewrite ./ in a hub id)
