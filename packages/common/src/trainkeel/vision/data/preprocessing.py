"""How stored values become a model's input, and what each `auto` of the config means for a source."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.config import EIGHT_BIT, MAX_SIDE, DataConfig
from trainkeel.vision.data.crops import Size
from trainkeel.vision.formats.header import Header
from trainkeel.vision.formats.pictures import on_eight_bit_scale
from trainkeel.vision.sources.arrays import ArrayStore
from trainkeel.vision.sources.store import Store, Survey, spread

logger = logging.getLogger(__name__)

MEASURED_VALUES = 2**28  # Of more, evenly spaced images are measured.
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    channels: int
    intensity_range: tuple[float, float]
    as_pictures: bool  # Whether 16-bit and float images are first brought to the scale of 8-bit ones.

    def prepare(self, image: np.ndarray, name: str) -> np.ndarray:
        """A stored image, ready to be resized: uint8 as it was, or anything else normalised, in float32."""
        if image.dtype == np.bool_:
            image = image * np.uint8(255)
        if image.dtype != np.uint8:
            check_finite(image[None], lambda _: name)
            image = self.normalise(on_eight_bit_scale(image) if self.as_pictures else image)
        if (image.shape[2], self.channels) == (3, 1):
            grey = image @ LUMA
            return np.asarray(grey.round().astype(np.uint8) if image.dtype == np.uint8 else grey)
        if image.shape[2] != self.channels and (image.shape[2], self.channels) != (1, 3):
            raise UserError(f"{name} has {image.shape[2]} channel(s), but data.channels={self.channels}")
        return image  # Grey becomes RGB last, which spares resizing it three times.

    def normalise(self, values: np.ndarray) -> np.ndarray:
        """Stored values as float32, with the intensity range at -1 and 1."""
        low, high = self.intensity_range
        # In float32, a narrow range far from zero would lose its digits before the offset is taken away.
        result: np.ndarray = values.astype("float32" if values.dtype == np.uint8 else "float64", order="C")
        result -= low
        result /= (high - low) / 2
        result -= 1
        return result.clip(-1, 1, out=result).astype(np.float32, copy=False)


def resolve(config: DataConfig, store: Store, survey: Survey, rows: np.ndarray) -> Preprocessing:
    """The recipe for `store`. An intensity range is measured on its `rows`."""
    size = _size(config, store, survey)
    limits, as_pictures = _intensities(config, store, survey, rows)
    counts: dict[int, int] = {}  # The first image with each number of channels.
    for header, group in survey.items():
        alpha = as_pictures and header.deep and header.channels in (2, 4)
        counts.setdefault(header.channels - alpha, group.first)
    channels = max(counts) if config.channels == "auto" else config.channels
    pictures = (limits == EIGHT_BIT or not any(header.deep for header in survey)) and {channels, *counts} <= {1, 3}
    if not pictures and (other := next((count for count in counts if count != channels), None)):
        expected = f"data.channels={channels}"
        if channels in counts:
            expected = f"{store.where(counts[channels])} has {channels}"
        raise UserError(f"{store.where(counts[other])} has {other} channel(s), but {expected}")
    if channels == 1 and 3 in counts:
        logger.info("colour images such as %s become grey, since data.channels=1", store.where(counts[3]))
    return Preprocessing(size, channels, limits, as_pictures)


def check_finite(images: np.ndarray, name: Callable[[int], str]) -> None:
    """Refuse a batch [B, H, W, C] with NaN or infinity; `name` is given the place of the first such image."""
    if images.dtype.kind == "f" and not (finite := np.isfinite(images).all(axis=(1, 2, 3))).all():
        raise UserError(f"{name(int(finite.argmin()))} holds NaN or infinity; replace such values or remove the image")


def _size(config: DataConfig, store: Store, survey: Survey) -> Size:
    if config.image_size != "auto":
        return config.image_size if isinstance(config.image_size, tuple) else (config.image_size, config.image_size)
    sizes: dict[Size, int] = {}
    for header, group in survey.items():
        sizes.setdefault((header.height, header.width), group.first)
    if len(sizes) > 1:
        examples = ", ".join(f"{store.item_name(row)} is {h}×{w}" for (h, w), row in list(sizes.items())[:2])
        raise UserError(f"{store.name}: the images differ in size ({examples}); set data.image_size")
    (size,) = sizes
    if max(size) > MAX_SIDE:
        raise UserError(f"{store.name}: {size[0]}×{size[1]} is above the limit of {MAX_SIDE}; set data.image_size")
    return size


def _intensities(
    config: DataConfig, store: Store, survey: Survey, rows: np.ndarray
) -> tuple[tuple[float, float], bool]:
    """The intensity range, and whether deep images are read as pictures."""
    given = config.intensity_range
    limits = EIGHT_BIT if given == "auto" else (float(given[0]), float(given[1]))
    deep = sum(group.count for header, group in survey.items() if header.deep)
    shallow = sum(group.count for header, group in survey.items() if not header.deep)
    if deep and shallow and given == "auto" and deep > shallow:
        example = store.where(next(group.first for header, group in survey.items() if not header.deep))
        raise UserError(
            f"{example} has 8 bits, unlike {deep} 16-bit or float images;"
            " remove it, or set data.intensity_range=[0,255] to read all as ordinary pictures"
        )
    if limits == EIGHT_BIT and shallow:
        if deep:
            logger.info("%s: %d 16-bit or float image(s) are scaled to match the 8-bit ones", store.name, deep)
        return limits, deep > 0
    low, high = _measure(store, survey, rows)
    if given == "auto":
        logger.info("%s: the values run from %g to %g, which becomes data.intensity_range", store.name, low, high)
        return (low, high if high > low else low + max(1.0, abs(low))), False
    if limits == EIGHT_BIT and low >= 0:
        dtype = store.read(int(rows[0])).dtype
        if (dtype.kind == "f" and high <= 1) or ((dtype.kind, dtype.itemsize) == ("u", 2) and high > 255):
            logger.info("%s: the %s values are scaled to data.intensity_range=[0,255]", store.name, dtype.name)
            return limits, True
    if min(high, limits[1]) - max(low, limits[0]) < 0.02 * max(high - low, limits[1] - limits[0]):
        logger.warning(
            "%s: the values run from %g to %g, far from data.intensity_range=[%g,%g]", store.name, low, high, *limits
        )
    elif low < limits[0] or high > limits[1]:
        logger.info(
            "%s: the values run from %g to %g and are clipped to data.intensity_range=[%g,%g]",
            *(store.name, low, high, *limits),
        )
    return limits, False


def _measure(store: Store, survey: Survey, rows: np.ndarray) -> tuple[float, float]:
    values = max(map(_values, survey))
    rows = spread(rows, max(32, MEASURED_VALUES // values))
    step = max(1, 2**20 // values) if isinstance(store, ArrayStore) else 1

    def extremes(start: int) -> tuple[float, float]:
        part = rows[start : start + step]
        images = store.images[part] if isinstance(store, ArrayStore) else store.read(int(part[0]))[None]
        check_finite(images, lambda place: store.where(int(part[place])))
        return float(images.min()), float(images.max())

    lows, highs = zip(*store.map(extremes, range(0, len(rows), step)), strict=True)
    return min(lows), max(highs)


def _values(header: Header) -> int:
    return header.height * header.width * header.channels
