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
from trainkeel.vision.data.preprocessing import choose_preprocessing
from trainkeel.vision.data.subsets import workers_for
from trainkeel.vision.sources.dispatch import open_store
from trainkeel.vision.sources.labels import relabel
from trainkeel.vision.sources.store import Store, Survey

logger = logging.getLogger(__name__)

DEFAULTS = DataConfig()
Reader = Callable[[Path], Store | None]  # A reader returns None for a path that is not of its kind.


@dataclass(frozen=True)
class ImageData:
    """The splits of a source, as `open_data` returns them.

    Args:
        train: The training images, with the configured crop and flip.
        validation: `eval_source`, else the held-out fraction, else the training images under the name "train".
        test: `eval_source`, else the source's own test split, else `validation`.
        config: The config with every `auto` resolved.
        classes: The names of the classes. It is empty without labels.
        fingerprint: A hash that changes with the training images and their labels, but not when they are moved.
        held_fingerprint: The same hash of `eval_source`, or empty without one.
    """

    train: ImageSet
    validation: ImageSet
    test: ImageSet
    config: DataConfig
    classes: tuple[str, ...]
    fingerprint: str
    held_fingerprint: str = ""


def open_data(config: DataConfig, source: object | None = None, reader: Reader | None = None) -> ImageData:
    """Open and check the images that `config` names, and split them. Nothing is written.

    Args:
        config: The `data.` section.
        source: Replaces `config.source`. It is a path, an array, an (images, labels) pair, or a map-style dataset of
            images or (image, label) pairs. An image is a PIL image, an array or a tensor.
        reader: A function that is asked first about each path, so that a package can read its own kinds of file.

    Returns:
        The training, validation and test images, and the config with every `auto` resolved.

    Raises:
        UserError: The source cannot be read, or its images do not fit the config.

    Example:
        >>> data = open_data(DataConfig(source="sample"))
        >>> data.train.load_batch(np.arange(8))["images"].shape
        (8, 1, 28, 28)
        >>> data.test.name, len(data.test)
        ('sample:test', 1000)
    """
    return open_run_data(config, source, reader, {})


def open_run_data(
    config: DataConfig, source: object | None, reader: Reader | None, identity: Mapping[str, str]
) -> ImageData:
    """Do as `open_data` for a run whose stored `data_identity` is `identity`, reading its sources as it began."""
    if source is not None:
        config = replace(config, source=os.fspath(source) if isinstance(source, str | os.PathLike) else PYTHON_OBJECT)
    store = _open(config.source if source is None else source, "data.source", config, reader)
    held_store = None if config.eval_source is None else _open(config.eval_source, "data.eval_source", config, reader)
    fraction = config.eval_fraction if held_store is None else 0
    store = _as_the_run_read_it(store, fraction, identity.get("data.source"))
    if held_store is not None:
        held_store = _as_the_run_read_it(held_store, 0, identity.get("data.eval_source"))
    held = _held_out(store, fraction)
    rows = np.flatnonzero(~held)
    survey = _survey(store)
    preprocessing = choose_preprocessing(config, store, survey, rows)
    if config.image_size == "auto":
        height, width = preprocessing.size
        config = replace(config, image_size=height if height == width else preprocessing.size)
    config = replace(config, channels=preprocessing.channels, intensity_range=preprocessing.intensity_range)
    train = ImageSet(store.name, store, survey, rows, store.labels, preprocessing, config.crop, config.flip)
    if held_store is not None:
        validation = test = _all_images(held_store, config, train.classes)
    else:
        name = f"{store.name} (held-out {100 * config.eval_fraction:g}%)" if held.any() else "train"
        scored = np.flatnonzero(held) if held.any() else rows
        validation = ImageSet(name, store, survey, scored, store.labels, preprocessing, _evaluation_crop(config))
        test = validation if store.test is None else _all_images(store.test, config, train.classes)
    config = replace(config, workers=workers_for(train, config.workers))
    held_fingerprint = "" if held_store is None else _fingerprint(held_store, np.arange(len(held_store)))
    data = ImageData(train, validation, test, config, train.classes, _fingerprint(store, rows), held_fingerprint)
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
    """Open all images of a source, in its own order and without a split or augmentation.

    Args:
        source: Anything that `open_data` takes, one image file, or a split such as "sample:test".
        config: Gives the size, channels, intensity range and crop. It is usually a run's `ImageData.config`.
        classes: The labels become ids of these classes, matched by name. None keeps the source's own classes, and an
            empty sequence drops the labels.
        reader: As in `open_data`.

    Returns:
        The images.

    Raises:
        UserError: The source cannot be read, does not fit the config, or has a class that is not in `classes`.

    Example:
        >>> open_images(np.zeros((5, 16, 16, 3), np.uint8), DataConfig(image_size=8))
        ImageSet('ndarray', 5 images of (3, 8, 8), 0 classes)
    """
    return _all_images(_open(source, "source", config, reader), config, classes)


def _open(source: object, key: str, config: DataConfig, reader: Reader | None) -> Store:
    if reader and isinstance(source, str | os.PathLike):
        store = reader(Path(source).expanduser())
        if store is not None:
            return store
    kwargs = config.source_kwargs if isinstance(source, str) and source == config.source else {}
    return open_store(source, key, None if config.channels == "auto" else config.channels, kwargs)


def _all_images(store: Store, config: DataConfig, classes: Sequence[str] | None) -> ImageSet:
    labels = store.labels if classes is None else relabel(store.labels, classes, store.name)
    rows = np.arange(len(store))
    survey = _survey(store)
    preprocessing = choose_preprocessing(config, store, survey, rows)
    return ImageSet(store.name, store, survey, rows, labels, preprocessing, _evaluation_crop(config))


def _as_the_run_read_it(store: Store, fraction: float, fingerprint: str | None) -> Store:
    """Return `store`, or its `earlier_reading` if only that has the `fingerprint` that a run has stored."""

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
        count = sum(group.count for group in groups)
        logger.warning("in %d file(s) such as %s, %s", count, store.where(groups[0].first), part)
    return survey


def _evaluation_crop(config: DataConfig) -> str:
    return "center" if config.crop == "random" else config.crop


def _held_out(store: Store, fraction: float) -> np.ndarray:
    """Return which images are held out, bool [n]. That follows from each image's name, so new files move none.

    If either split would be empty, the image that comes nearest to it is put there. Only that image can move later: it
    returns to its own split when a new file comes nearer.
    """
    if fraction == 0 or len(store) == 1:
        return np.zeros(len(store), bool)
    return held_out_mask(store.lots(), fraction)


def _fingerprint(store: Store, rows: np.ndarray) -> str:
    """Hash the images at `rows` and their labels. Runs store this hash, so it must not change."""
    digest = hashlib.sha256(str(len(rows)).encode())
    for part in store.identity(rows):
        digest.update(part)
    if store.labels is not None:
        digest.update(store.labels.ids[rows].astype("<i8").tobytes() + json.dumps(store.labels.classes).encode())
    return digest.hexdigest()[:32]


def data_identity(data: ImageData) -> Mapping[str, str]:
    """Return what must stay the same for a run to resume. Settings come first, so that a refusal names them."""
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
