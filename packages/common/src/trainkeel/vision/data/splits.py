"""Open a source as training, validation and test images."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainkeel.commands.user_code import PYTHON_OBJECT
from trainkeel.errors import UserError
from trainkeel.seeding import held_out_mask
from trainkeel.vision.data.config import DataConfig
from trainkeel.vision.data.image_set import ImageSet, content_fingerprint
from trainkeel.vision.data.preprocessing import resolve
from trainkeel.vision.sources.labels import relabel
from trainkeel.vision.sources.selection import open_store
from trainkeel.vision.sources.store import Store, Survey, usable_cores

logger = logging.getLogger(__name__)

DEFAULTS = DataConfig()
Reader = Callable[[Path], Store | None]  # None for a path that is not of its kind.


@dataclass(frozen=True)
class ImageData:
    train: ImageSet  # With the configured crop and flip.
    validation: ImageSet  # `eval_source`, else the held-out fraction, else the training images, named "train".
    test: ImageSet  # `eval_source`, else the source's own test split, else `validation`.
    config: DataConfig  # With every `auto` resolved.
    classes: tuple[str, ...]  # Empty without labels.
    fingerprint: str  # Changes with the training images and their labels, but not with their place.
    held_fingerprint: str = ""  # Of `data.eval_source`.


def open_data(config: DataConfig, source: object | None = None, reader: Reader | None = None) -> ImageData:
    """Open and check the images that `config` names. Nothing is written.

    Args:
        config: The `data.` section.
        source: Replaces `config.source`: a path, an array, an (images, labels) pair, or a map-style dataset of
            images or (image, label) pairs, where an image is a PIL image, an array or a tensor.
        reader: Is asked first about each path, for a package's own kinds of file.
    """
    return open_run_data(config, source, reader, {})


def open_run_data(
    config: DataConfig, source: object | None, reader: Reader | None, identity: Mapping[str, str]
) -> ImageData:
    """Do as `open_data` for a run with this stored `data_identity`, which goes on reading its sources as it began."""
    if source is not None:
        config = replace(config, source=os.fspath(source) if isinstance(source, str | os.PathLike) else PYTHON_OBJECT)
    store = _open(config.source if source is None else source, "data.source", config, reader)
    held_store = None if config.eval_source is None else _open(config.eval_source, "data.eval_source", config, reader)
    fraction = config.eval_fraction if held_store is None else 0
    store = _as_the_run_read_it(store, fraction, identity.get("data.source"))
    if held_store is not None:
        held_store = _as_the_run_read_it(held_store, 0, identity.get("data.eval_source"))
    held = _held_out(store, fraction)
    rows, survey = np.flatnonzero(~held), _survey(store)
    recipe = resolve(config, store, survey, rows)
    height, width = recipe.size
    config = replace(
        config,
        image_size=(height if height == width else recipe.size) if config.image_size == "auto" else config.image_size,
        channels=recipe.channels,
        intensity_range=recipe.intensity_range,
    )
    train = ImageSet(store.name, store, survey, rows, store.labels, recipe, config.crop, config.flip)
    if held_store is not None:
        validation = test = _whole(held_store, config, train.classes)
    else:
        name = f"{store.name} (held-out {100 * config.eval_fraction:g}%)" if held.any() else "train"
        scored = np.flatnonzero(held) if held.any() else rows
        validation = ImageSet(name, store, survey, scored, store.labels, recipe, _plain_crop(config))
        test = validation if store.test is None else _whole(store.test, config, train.classes)
    if config.workers == "auto":
        config = replace(config, workers=0 if train.in_memory else min(8, usable_cores()))
    other = "" if held_store is None else _fingerprint(held_store, np.arange(len(held_store)))
    data = ImageData(train, validation, test, config, train.classes, _fingerprint(store, rows), other)
    if repeats_training_images(data):
        logger.warning("data.eval_source holds the very images of data.source, so none of them is held out")
    return data


def repeats_training_images(data: ImageData) -> bool:
    """Return whether `data.eval_source` is the training set again, under any name."""
    if data.held_fingerprint != data.fingerprint:
        return False
    return content_fingerprint(data.test) == content_fingerprint(data.train)


def open_images(
    source: object, config: DataConfig = DEFAULTS, classes: Sequence[str] | None = None, reader: Reader | None = None
) -> ImageSet:
    """All images of a source, in its own order and without augmentation.

    Args:
        source: Anything that `open_data` takes, one image file, or a split such as "sample:test".
        config: The size, channels, intensity range and crop; usually a run's `ImageData.config`.
        classes: Labels become ids of these classes, by name. None keeps the source's own; empty drops the labels.
    """
    return _whole(_open(source, "source", config, reader), config, classes)


def _open(source: object, key: str, config: DataConfig, reader: Reader | None) -> Store:
    if reader and isinstance(source, str | os.PathLike) and (store := reader(Path(source).expanduser())) is not None:
        return store
    kwargs = config.source_kwargs if isinstance(source, str) and source == config.source else {}
    return open_store(source, key, None if config.channels == "auto" else config.channels, kwargs)


def _whole(store: Store, config: DataConfig, classes: Sequence[str] | None) -> ImageSet:
    labels = store.labels if classes is None else relabel(store.labels, classes, store.name)
    rows, survey = np.arange(len(store)), _survey(store)
    return ImageSet(store.name, store, survey, rows, labels, resolve(config, store, survey, rows), _plain_crop(config))


def _as_the_run_read_it(store: Store, fraction: float, fingerprint: str | None) -> Store:
    def matches(found: Store) -> bool:
        try:
            return _fingerprint(found, np.flatnonzero(~_held_out(found, fraction))) == fingerprint
        except UserError:  # Its labels are faulty, which is raised again if it is used.
            return False

    if not fingerprint or matches(store):
        return store
    try:
        earlier = store.earlier_reading()
    except UserError:  # The run cannot have read this source.
        return store
    if earlier is None or not matches(earlier):
        return store
    logger.warning(
        "%s is read as when this run began, when trainkeel missed some of its images, labels or colour profiles;"
        " a new run would use them",
        store.name,
    )
    return earlier


def _survey(store: Store) -> Survey:
    """Survey the images, and say once what reading leaves out of them."""
    survey = store.survey()
    for part in sorted({header.left_out for header in survey} - {""}):
        groups = [group for header, group in survey.items() if header.left_out == part]
        count, example = sum(group.count for group in groups), store.where(groups[0].first)
        logger.warning("in %d file(s) such as %s, %s", count, example, part)
    return survey


def _plain_crop(config: DataConfig) -> str:
    return "none" if config.crop == "none" else "center"


def _held_out(store: Store, fraction: float) -> np.ndarray:
    """Which images are held out, bool [n]. Each image's side follows from its own name, so new files move none.

    Where that leaves a side empty, the image nearest to it stands in. That one image alone can move later: it
    returns to its own side when a new file has the better claim.
    """
    if fraction == 0 or len(store) == 1:
        return np.zeros(len(store), bool)
    return held_out_mask(store.lots(), fraction)


def _fingerprint(store: Store, rows: np.ndarray) -> str:
    digest = hashlib.sha256(str(len(rows)).encode())
    for part in store.identity(rows):
        digest.update(part)
    if store.labels is not None:
        digest.update(store.labels.ids[rows].astype("<i8").tobytes() + json.dumps(store.labels.classes).encode())
    return digest.hexdigest()[:32]


def data_identity(data: ImageData) -> Mapping[str, str]:
    """What a run's data must keep; the settings come first, so that a refusal names the one that changed."""
    config = data.config
    held_out = {"data.eval_fraction": str(config.eval_fraction), "data.eval_source": ""}
    if config.eval_source is not None:  # Scores on another set could not be ranked with those so far.
        held_out = {"data.eval_source": data.held_fingerprint}
    shape = {"data.image_size": str(data.train.shape[1:]), "data.channels": str(data.train.shape[0])}
    scale = str([float(limit) for limit in data.train.intensity_range])
    content = {"the content of data.source": content_fingerprint(data.train)}
    if config.eval_source is not None:
        content["the content of data.eval_source"] = content_fingerprint(data.test)
    return shape | held_out | {"data.source": data.fingerprint, "data.intensity_range": scale} | content
