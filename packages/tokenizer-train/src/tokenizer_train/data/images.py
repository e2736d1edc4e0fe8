"""Opening images for a trained model, with labels numbered as the model knows them."""

import numpy as np

from tokenizer_train.stored import Stored
from trainkeel.errors import UserError
from trainkeel.vision import ImageData, ImageSet
from trainkeel.vision.commands import match_classes


def stored_data(stored: Stored, part: str, data: object | None = None) -> ImageData:
    """Open the splits of a model's data, or of other data, for its `part`: "tokenizer" or "prior"."""
    opened = stored.open_splits(data)
    # One object can serve as two splits, and its labels must be renumbered only once.
    for images in {id(images): images for images in (opened.train, opened.validation, opened.test)}.values():
        fit_to_model(images, stored, part)
    return opened


def check_shape(images: ImageSet, stored: Stored) -> ImageSet:
    """Return the images, if they have the shape that the tokenizer takes."""
    metadata = stored.info["tokenizer"]
    if list(images.shape) != list(metadata["shape"]):
        got, wanted = ["×".join(map(str, shape)) for shape in (images.shape, metadata["shape"])]
        raise UserError(f"data.channels and data.image_size give images of {got}; the tokenizer takes {wanted}")
    return images


def fit_to_model(images: ImageSet, stored: Stored, part: str) -> ImageSet:
    """Check the images' shape. If the model reads labels, also renumber them by class name, in place."""
    check_shape(images, stored)
    metadata, known = stored.info["tokenizer"], stored.classes(part)
    if part == "prior" or metadata["config"]["condition"] == "label":
        numbers = match_classes(images.classes, known)
        if known and None in numbers:
            unknown = images.classes[numbers.index(None)]
            raise UserError(f"{images.name} has the class {unknown!r}, which the {part} was not trained on")
        images.labels = np.array(numbers)[images.labels] if known and images.labels is not None else None
        images.classes = known
    return images
