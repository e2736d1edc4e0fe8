"""The masks of `inpaint`, which say which pixels of each picture are to be filled."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.config import DataConfig
from trainkeel.vision.data.crops import Size
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import open_images

log = logging.getLogger(__name__)
HALVES = ("top", "bottom", "left", "right")
MAX_GREY_SHARE = 0.25  # A soft brush leaves fewer mid-tones than this, and a photo with an erased part has more.
MAX_HIDDEN_SHARE = 0.9  # A mask that hides more is most likely inverted.
ADVICE = "paint what to fill in white, on black"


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
        self.half = mask if isinstance(mask, str) and mask in HALVES else None
        if self.half:
            return
        if not isinstance(mask, str | os.PathLike):
            mask = np.asarray(mask)
            mask = mask[None] if mask.ndim == 2 else mask
        elif not Path(mask).expanduser().exists():
            raise UserError(f"--mask {mask}: expected a file, a folder, or one of {', '.join(HALVES)}")
        size = images.shape[1], images.shape[2]
        self.masks = open_images(mask, DataConfig(image_size=size, channels=1, crop=config.crop), classes=())
        is_shared = len(self.masks) == 1 and (isinstance(mask, np.ndarray) or not Path(mask).expanduser().is_dir())
        self.rows = dict.fromkeys(indices, 0) if is_shared else _match(self.masks, images, indices)
        for index, row in self.rows.items():
            own = images.whole(index).shape[1:]
            self._check(row, own, None if full_size else size, images.item_name(index))
            if not self.hidden(index, (own[0], own[1]) if full_size else size).any():
                problem = f"the mask {self.masks.item_name(row)} marks no pixel"
                if np.ptp(self.masks.whole(row)):
                    raise UserError(f"{problem} of the part that the model sees; add --full-size")
                if is_shared:
                    raise UserError(f"{problem}; {ADVICE}")
                log.warning("%s, so %s stays as it is", problem, images.item_name(index))

    def hidden(self, index: int, size: Size) -> np.ndarray:
        """Return the pixels to fill, bool [H, W], in the picture `index`, which has this size."""
        if self.half:
            rows, columns = np.indices(size)
            first = rows < size[0] // 2 if self.half in ("top", "bottom") else columns < size[1] // 2
            return np.asarray(first if self.half in ("top", "left") else ~first)
        row = self.rows[index]
        (values,) = self.masks.whole(row)
        if values.shape == size:
            return _stretched(values) > 0.5
        # Resizing mixes what the hole showed into the pixels on its edge, so those are filled too.
        return _stretched(self.masks.load_batch(np.array([row]))["images"][0, 0]) > 0.1

    def _check(self, row: int, own: tuple[int, ...], model_size: Size | None, picture: str) -> None:
        """Refuse a mask that has neither its picture's `own` size nor the model's, or that was painted wrongly."""
        values, name = _stretched(self.masks.whole(row)[0]), f"the mask {self.masks.item_name(row)}"
        if values.shape not in (own, model_size):
            sizes = f"is {values.shape[0]}×{values.shape[1]}, but {picture} is {own[0]}×{own[1]}"
            raise UserError(f"{name} {sizes} (height × width); pictures of several sizes need a folder of masks")
        if np.mean(np.abs(values - 0.5) < 0.25) > MAX_GREY_SHARE:
            raise UserError(f"{name} is largely grey; {ADVICE}")
        if (share := np.mean(values > 0.5)) > MAX_HIDDEN_SHARE:
            raise UserError(f"{name} marks {share:.1%} of the pixels, and transparency counts as white; {ADVICE}")


def _stretched(values: np.ndarray) -> np.ndarray:
    """Stretch a mask from [-1, 1] to reach 0 and 1, since masks of 0 and 1 are as common as those of 0 and 255."""
    span = np.ptp(values)
    return np.asarray((values - values.min()) / span if span else values > -1, np.float32)


def _match(masks: ImageSet, images: ImageSet, indices: Sequence[int]) -> dict[int, int]:
    """Return the row of each picture's mask. Files match by name without the extension, and arrays by position."""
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
