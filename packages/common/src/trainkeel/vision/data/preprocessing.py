"""Turn stored values into a model's input, and settle what each `auto` of the config means for a source."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainkeel.errors import UserError
from trainkeel.vision.data.config import EIGHT_BIT, MAX_SIDE, DataConfig
from trainkeel.vision.data.crops import Size
from trainkeel.vision.formats.pictures import on_eight_bit_scale
from trainkeel.vision.sources.arrays import ArrayStore
from trainkeel.vision.sources.store import Store, Survey, spread

logger = logging.getLogger(__name__)

MEASURED_VALUES = 2**28  # The range of a larger source is measured on evenly spaced images.
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601


@dataclass(frozen=True)
class Preprocessing:
    """The size, channels and intensity range that every image of a set is brought to."""

    size: Size
    channels: int
    intensity_range: tuple[float, float]
    as_pictures: bool  # Whether 16-bit and float images are first brought to the scale of 8-bit ones.

    def prepare(self, image: np.ndarray, name: str) -> np.ndarray:
        """Make a stored image [H, W, C] ready for resizing. uint8 stays so; other types become normalised float32."""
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
        """Map stored values to float32, with the ends of the intensity range at -1 and 1."""
        low, high = self.intensity_range
        # In float32, a narrow range far from zero would lose its digits before the offset is taken away.
        result: np.ndarray = values.astype("float32" if values.dtype == np.uint8 else "float64", order="C")
        result -= low
        result /= (high - low) / 2
        result -= 1
        return result.clip(-1, 1, out=result).astype(np.float32, copy=False)


def choose_preprocessing(config: DataConfig, store: Store, survey: Survey, rows: np.ndarray) -> Preprocessing:
    """Resolve the config's `auto` keys for `store`. An intensity range is measured on its `rows`."""
    size = _size(config, store, survey)
    limits, as_pictures = _intensities(config, store, survey, rows)
    first_with: dict[int, int] = {}  # The first image with each number of channels.
    for header, group in survey.items():
        has_alpha = as_pictures and header.deep and header.channels in (2, 4)
        first_with.setdefault(header.channels - 1 if has_alpha else header.channels, group.first)
    channels = max(first_with) if config.channels == "auto" else config.channels
    # Only ordinary pictures are converted between grey and RGB. Scientific data must have the right channels.
    ordinary = limits == EIGHT_BIT or not any(header.deep for header in survey)
    convertible = ordinary and {channels, *first_with} <= {1, 3}
    other = next((count for count in first_with if count != channels), None)
    if other and not convertible:
        expected = f"data.channels={channels}"
        if channels in first_with:
            expected = f"{store.where(first_with[channels])} has {channels}"
        raise UserError(f"{store.where(first_with[other])} has {other} channel(s), but {expected}")
    if channels == 1 and 3 in first_with:
        logger.info("colour images such as %s become grey, since data.channels=1", store.where(first_with[3]))
    return Preprocessing(size, channels, limits, as_pictures)


def check_finite(images: np.ndarray, name: Callable[[int], str]) -> None:
    """Refuse a batch [B, H, W, C] with NaN or infinity. `name` names an image by its position in the batch."""
    if images.dtype.kind != "f":
        return
    finite = np.isfinite(images).all(axis=(1, 2, 3))
    if not finite.all():
        raise UserError(f"{name(int(finite.argmin()))} holds NaN or infinity; replace such values or remove the image")


def _size(config: DataConfig, store: Store, survey: Survey) -> Size:
    """Return the configured size, or else the one that all images share."""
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
    """Return the intensity range, and whether 16-bit and float images are scaled like ordinary pictures."""
    given = config.intensity_range
    limits = EIGHT_BIT if given == "auto" else (float(given[0]), float(given[1]))
    deep = sum(group.count for header, group in survey.items() if header.deep)
    eight_bit = sum(group.count for header, group in survey.items() if not header.deep)
    if given == "auto" and deep > eight_bit > 0:
        example = store.where(next(group.first for header, group in survey.items() if not header.deep))
        raise UserError(
            f"{example} has 8 bits, unlike {deep} 16-bit or float images;"
            " remove it, or set data.intensity_range=[0,255] to read all as ordinary pictures"
        )
    if limits == EIGHT_BIT and eight_bit:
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
    overlap = min(high, limits[1]) - max(low, limits[0])
    if overlap < 0.02 * max(high - low, limits[1] - limits[0]):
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
    """Return the smallest and the largest value in the images at `rows`."""
    values = max(header.height * header.width * header.channels for header in survey)
    rows = spread(rows, max(32, MEASURED_VALUES // values))
    step = max(1, 2**20 // values) if isinstance(store, ArrayStore) else 1

    def extremes(start: int) -> tuple[float, float]:
        part = rows[start : start + step]
        images = store.images[part] if isinstance(store, ArrayStore) else store.read(int(part[0]))[None]
        check_finite(images, lambda place: store.where(int(part[place])))
        return float(images.min()), float(images.max())

    lows, highs = zip(*store.map(extremes, range(0, len(rows), step)), strict=True)
    return min(lows), max(highs)
