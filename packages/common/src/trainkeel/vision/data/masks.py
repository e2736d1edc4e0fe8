"""The masks of `inpaint`, which say which pixels of each picture are to be filled."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.config import DataConfig
from trainkeel.vision.data.crops import Size
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import open_images

HALVES = ("top", "bottom", "left", "right")


class Masks:
    """A mask for each of some pictures, which is resized and cropped as its picture is.

    Args:
        mask: The name of a half, one mask for all pictures, or a source with one for each. A bright pixel is filled.
        images: The pictures.
        indices: Those of the pictures that are completed. Their masks are checked now.
        config: The `data.` section that the pictures were opened with.
        full_size: Whether the pictures keep their own size.
    """

    def __init__(
        self, mask: object, images: ImageSet, indices: Sequence[int], config: DataConfig, full_size: bool
    ) -> None:
        self.full_size = full_size
        self.half = mask if isinstance(mask, str) and mask in HALVES else None
        if self.half:
            return
        if not isinstance(mask, str | os.PathLike):
            mask = np.asarray(mask)
            mask = mask[None] if mask.ndim == 2 else mask
        size = images.shape[1], images.shape[2]
        self.masks = open_images(mask, DataConfig(image_size=size, channels=1, crop=config.crop), classes=())
        self.rows = _match(self.masks, images, indices)
        for index, row in self.rows.items():
            own, given = images.whole(index).shape[1:], self.masks.whole(row).shape[1:]
            if given != own and (full_size or given != size):
                sizes = f"is {given[0]}×{given[1]}, but {images.item_name(index)} is {own[0]}×{own[1]}"
                raise UserError(f"the mask {self.masks.item_name(row)} {sizes}")
        if len(self.masks) == 1:
            self._require_both_parts(self.hidden(indices[0], size))

    def hidden(self, index: int, size: Size) -> np.ndarray:
        """Return the pixels to fill, bool [H, W], in the picture `index`, which has this size."""
        if self.half:
            rows, columns = np.indices(size)
            first = rows < size[0] // 2 if self.half in ("top", "bottom") else columns < size[1] // 2
            return np.asarray(first if self.half in ("top", "left") else ~first)
        row = self.rows[index]
        (values,) = self.masks.whole(row) if self.full_size else self.masks.load_batch(np.array([row]))["images"][0]
        # The threshold follows the mask's own values, since 0 and 1 are as common as 0 and 255.
        low, high = values.min(), values.max()
        return np.asarray(values > ((low + high) / 2 if high > low else 0))

    def _require_both_parts(self, hidden: np.ndarray) -> None:
        if hidden.all() or not hidden.any():
            where = "" if self.full_size else " at the model's size"
            marked = f"marks {'every' if hidden.any() else 'no'} pixel{where}"
            raise UserError(f"the mask {self.masks.item_name(0)} {marked}; paint what to fill in white, on black")


def _match(masks: ImageSet, images: ImageSet, indices: Sequence[int]) -> dict[int, int]:
    """Return the row of each picture's mask. Files match by name without the extension, and arrays by position."""
    if len(masks) == 1:
        return dict.fromkeys(indices, 0)
    if re.search(r"\[\d+\]$", masks.item_name(0)):
        if len(masks) != len(images):
            raise UserError(f"there are {len(masks)} masks for {len(images)} pictures; give one, or one for each")
        return {index: index for index in indices}
    rows: dict[str, int] = {}
    for row in range(len(masks)):
        if (other := rows.setdefault(_stem(masks.item_name(row)), row)) != row:
            raise UserError(f"the masks {masks.item_name(other)} and {masks.item_name(row)} are for the same picture")
    for name in map(images.item_name, indices):
        if _stem(name) not in rows:
            raise UserError(f"{masks.name} has no mask for {name}, such as {_stem(name)}.png")
    return {index: rows[_stem(images.item_name(index))] for index in indices}


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))
