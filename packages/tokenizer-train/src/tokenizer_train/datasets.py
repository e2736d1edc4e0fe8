"""The images that commands on a trained model read, and passes over them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from tokenizer_train.stored import Stored
from trainkeel.errors import UserError
from trainkeel.progress import Progress
from trainkeel.torch import Runtime
from trainkeel.vision import ImageData, ImageSet, open_data, open_images
from trainkeel.vision.sources import PYTHON_OBJECT

SPLITS = ("train", "validation", "test")


class Subset:
    """At most `limit` examples, evenly spread: a folder is sorted by class, so its first ones would not do."""

    def __init__(self, dataset: Any, limit: int | None) -> None:
        self.dataset, self.name, total = dataset, dataset.name, len(dataset)
        count = total if limit is None else min(limit, total)
        self.indices = np.arange(count) * total // max(count, 1)

    def __len__(self) -> int:
        return len(self.indices)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        return dict(self.dataset.load_batch(self.indices[indices], seeds))


def stored_data(stored: Stored, part: str, data: object | None = None) -> ImageData:
    """The splits of a model's data, or of other data, with labels numbered as its `part` knows them."""
    config = stored.config.data
    if data is not None and config.source != PYTHON_OBJECT and "data.eval_source" not in stored.named:
        config = replace(config, eval_source=None)
    stored.refuse_unnamed_code(["data.eval_source"] * bool(config.eval_source) + ["data.source"] * (data is None))
    opened = open_data(config, data)
    trained_on = opened.fingerprint == stored.checkpoint.about.get("identity", {}).get("data.source")
    other = data is not None or "data.source" in stored.changed
    if other and not trained_on and config.eval_source is None and opened.test is opened.validation:
        # The model has seen none of it, so all of it is for testing.
        opened = replace(opened, test=open_images(config.source if data is None else data, config))
    for images in {id(images): images for images in (opened.train, opened.validation, opened.test)}.values():
        fit_to_model(images, stored, part)
    return opened


def stored_images(stored: Stored, part: str, source: object | None, split: str | None, default: str) -> ImageSet:
    """All of a source that the caller names, else one split of the model's data."""
    if split is not None and split not in (*SPLITS, "all"):
        raise UserError(f"split: expected {', '.join(SPLITS)} or all, got {split!r}")
    split = split or ("all" if source is not None or "data.source" in stored.changed else default)
    if split != "all":
        images: ImageSet = getattr(stored_data(stored, part, source), split)
        return images
    stored.refuse_unnamed_code(["data.source"] * (source is None))
    whole = open_images(stored.config.data.source if source is None else source, stored.config.data)
    return fit_to_model(whole, stored, part)


def fit_to_model(images: ImageSet, stored: Stored, part: str) -> ImageSet:
    """Check the shape and, if the model reads labels, renumber them by name, in place."""
    about = stored.info["tokenizer"]
    if list(images.shape) != list(about["shape"]):
        sizes = ["×".join(map(str, shape)) for shape in (images.shape, about["shape"])]
        raise UserError(f"data.channels and data.image_size give images of {sizes[0]}; the tokenizer takes {sizes[1]}")
    known = stored.classes(part)
    if part == "prior" or about["config"]["condition"] == "label":
        numbers = match_classes(images.classes, known)
        if known and None in numbers:
            unknown = images.classes[numbers.index(None)]
            raise UserError(f"{images.name} has the class {unknown!r}, which the {part} was not trained on")
        images.labels = np.array(numbers)[images.labels] if known and images.labels is not None else None
        images.classes = known
    return images


def match_classes(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each class's number among the `known`. As many classes that have only numbers for names match by position."""
    numbers = {name: number for number, name in enumerate(known)}
    unnamed = list(known) == [str(number) for number in range(len(classes))] and numbers.keys().isdisjoint(classes)
    return list(range(len(classes))) if unnamed else [numbers.get(name) for name in classes]


def workers_for(images: ImageSet, configured: int | str) -> int:
    if isinstance(configured, int):
        return configured
    return 0 if images.in_memory else min(8, os.cpu_count() or 1)


def in_turns(batches: Iterator[Tensor], count: int, runtime: Runtime, title: str | None = None) -> Iterator[np.ndarray]:
    """The `count` rows, one for each image, that the ranks compute in turns: in order, and on every rank."""
    done = 0
    with Progress(title or "", count, unit="images", show=runtime.is_main and title is not None) as progress:
        while done < count:
            mine = next(batches, None)
            for part in runtime.gather(None if mine is None else mine.cpu().numpy()):
                if part is not None:
                    done += len(part)
                    yield part
            progress.update(done)
