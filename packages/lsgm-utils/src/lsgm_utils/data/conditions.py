"""The class or the vector that goes with each example, for a conditional prior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsgm_utils.data.latents import LatentSet, open_latents
from trainkeel.errors import UserError
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import match_classes
from trainkeel.vision.data import source_rows

# The names under which an .npz with several arrays may hold each kind of condition.
MEMBERS = {"class": ("labels", "arr_0"), "vector": ("vectors", "arr_0")}
MAX_LABEL = 2**24  # Arrays are read as float32, which cannot tell larger integers apart.


@dataclass(frozen=True, eq=False)
class Conditions:
    """One label or one vector for each example of a set."""

    name: str
    values: np.ndarray | LatentSet  # Labels [n], or vectors [n, size], which may stay on disk.
    classes: tuple[str, ...] = ()
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def size(self) -> int:
        """The number of elements in a vector. It is 0 for labels."""
        return self.values.shape[0] if isinstance(self.values, LatentSet) else 0

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the conditions of these examples: int64 [B], or float32 [B, size]."""
        values = self.values
        return values.load_batch(indices)["latents"] if isinstance(values, LatentSet) else values[indices]

    def of(self, examples: ImageSet | LatentSet) -> "Conditions":
        """Return the rows that belong to `examples`. This table must have a row for each example of their source."""
        if isinstance(examples, LatentSet):
            rows, total = examples.rows, examples.data.shape[0]
        else:
            rows, total = source_rows(examples)
        if len(self) != total:
            raise UserError(f"{self.name} has {len(self)} rows, but the source of {examples.name} has {total} examples")
        values = self.values
        return replace(self, values=replace(values, rows=rows) if isinstance(values, LatentSet) else values[rows])

    def fitted_to(self, classes: Sequence[str], size: int) -> "Conditions":
        """Return these conditions for a prior with these `classes`, matched by name, or with vectors of this `size`."""
        if isinstance(self.values, LatentSet):
            if self.size != size:
                raise UserError(f"{self.name} holds vectors of {self.size} elements; the prior takes {size}")
            return self
        numbers = match_classes(self.classes, classes)
        if None in numbers:
            unknown = self.classes[numbers.index(None)]
            raise UserError(f"{self.name} has the class {unknown!r}, which the prior was not trained on")
        return replace(self, values=np.array(numbers, np.int64)[self.values], classes=tuple(classes))


@dataclass(frozen=True, eq=False)
class WithConditions:
    """A dataset whose batches also hold their examples' `conditions`."""

    examples: ImageSet | LatentSet
    conditions: Conditions

    def __len__(self) -> int:
        return len(self.examples)

    def load_batch(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        return self.examples.load_batch(indices, seeds) | {"conditions": self.conditions.take(indices)}


def image_labels(images: ImageSet) -> Conditions | None:
    """Return the images' own labels, or None if they have none."""
    return None if images.labels is None else Conditions(images.name, images.labels, tuple(images.classes))


def open_conditions(source: Any, kind: str, key: str) -> Conditions:
    """Open a file, an array or a tensor of labels or vectors, as `kind` is "class" or "vector". Errors name `key`."""
    table = open_latents(source, key, "conditions", MEMBERS[kind])
    shape = list(table.data.shape)
    if kind == "vector":
        if len(shape) > 2:
            raise UserError(f"{table.name}: expected vectors [N, D], got {shape}")
        return Conditions(table.name, table, fingerprint=table.fingerprint)
    if table.shape != (1,):
        raise UserError(f"{table.name}: expected labels [N], got {shape}; for vectors, set model.conditioning=vector")
    labels = table.load_batch(table.rows)["latents"][:, 0]
    if (invalid := (labels != labels.round()) | (labels < 0) | (labels >= MAX_LABEL)).any():
        row = invalid.argmax()
        raise UserError(f"{table.name}, row {row}: expected an integer label from 0 to 2²⁴ − 1, got {labels[row]:g}")
    names, ids = np.unique(labels.astype(np.int64), return_inverse=True)
    return Conditions(table.name, ids.astype(np.int64), tuple(map(str, names)), table.fingerprint)
