"""The images that commands on a trained model read."""

from collections.abc import Sequence

import numpy as np

from tokenizer_train.stored import Stored
from trainkeel.errors import UserError
from trainkeel.vision import ImageData, ImageSet


def stored_data(stored: Stored, part: str, data: object | None = None) -> ImageData:
    """The splits of a model's data, or of other data, with labels numbered as its `part` knows them."""
    opened = stored.open_splits(data)
    for images in {id(images): images for images in (opened.train, opened.validation, opened.test)}.values():
        fit_to_model(images, stored, part)
    return opened


def stored_images(stored: Stored, part: str, source: object | None, split: str | None, default: str) -> ImageSet:
    """All of a source that the caller names, else one split of the model's data."""
    return fit_to_model(stored.open_split(source, split, default), stored, part)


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
    if list(classes) == list(known):  # Two classes may share a name, as ImageNet's two cranes do.
        return list(range(len(classes)))
    numbers = {name: number for number, name in enumerate(known)}
    unnamed = list(known) == [str(number) for number in range(len(classes))] and numbers.keys().isdisjoint(classes)
    return list(range(len(classes))) if unnamed else [numbers.get(name) for name in classes]
