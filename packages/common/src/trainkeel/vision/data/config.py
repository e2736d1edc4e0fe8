"""The `data.` section of every image package, and the limits on what is read. This module imports nothing heavy."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from trainkeel.errors import UserError

EIGHT_BIT = (0.0, 255.0)

MAX_SIDE = 8192  # The largest data.image_size.


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The `data.` section of a config: which images to read, and how to prepare them.

    Raises:
        UserError: A value is out of range.
    """

    # The images: a folder, .zip, .npz, .npy, TIFF stack, IDX files, tar shards, fashion-mnist, sample or
    # module:factory.
    source: str = "sample"
    # Keyword arguments for a source that is a module:factory.
    source_kwargs: dict[str, Any] = field(default_factory=dict)
    # Held-out images, of any kind that `source` takes.
    eval_source: str | None = None
    # The share of `source` that is held out when there is no `eval_source`.
    eval_fraction: float = 0.05
    # The size that the model sees, as one side or (height, width). auto takes the size that all images share.
    image_size: int | tuple[int, int] | Literal["auto"] = "auto"
    # The number of channels. auto is 1 if all pictures are grey and else 3; scientific data keeps its own count.
    channels: int | Literal["auto"] = "auto"
    # The stored values that become -1 and 1. auto is (0, 255) for 8 bits, and else measured on the training images.
    intensity_range: tuple[float, float] | Literal["auto"] = "auto"
    # How a training image is cut to size. none resizes the whole image, and native cuts at a random place without
    # resizing. Evaluation always cuts out the middle.
    crop: Literal["center", "random", "none", "native"] = "center"
    # Whether to mirror half of the training images, left to right.
    flip: bool = False
    # The number of loader processes. auto is 0 for images that are in memory, and else one per core, up to 8.
    workers: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        for key in ("image_size", "intensity_range"):
            if isinstance(value := getattr(self, key), list):
                object.__setattr__(self, key, tuple(value))
        size, limits = self.image_size, self.intensity_range
        sides = size if isinstance(size, tuple) else (size, size)
        self._require("source", bool(self.source), "a path or the name of a data set")
        self._require("eval_source", self.eval_source != "", "a path, the name of a data set or null")
        self._require("eval_fraction", 0 <= self.eval_fraction < 1, "at least 0 and below 1")
        self._require(
            "image_size",
            size == "auto" or (len(sides) == 2 and all(_is_int(side, 1, MAX_SIDE) for side in sides)),
            f"auto, a side or [height, width], from 1 to {MAX_SIDE}",
        )
        self._require("channels", self.channels == "auto" or _is_int(self.channels, 1), "auto or at least 1")
        self._require(
            "intensity_range",
            limits == "auto"
            or (isinstance(limits, tuple) and len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf),
            "auto or finite [low, high] with low below high",
        )
        self._require("crop", self.crop in ("center", "random", "none", "native"), "center, random, none or native")
        self._require("workers", self.workers == "auto" or _is_int(self.workers, 0), "auto or at least 0")

    @property
    def has_random_crops(self) -> bool:
        """Whether a training image is cut anew each time that it is loaded."""
        return self.crop in ("random", "native")

    def _require(self, key: str, holds: bool, expected: str) -> None:
        if not holds:
            raise UserError(f"data.{key}={getattr(self, key)!r}: must be {expected}")


def _is_int(value: object, low: int, high: float = math.inf) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high
