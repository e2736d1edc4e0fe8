"""Open what the user named as batches of pixels, cached statistics, or both."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainkeel.errors import UserError
from trainkeel.io.arrays import open_npz
from trainkeel.io.atomic import refuse_url
from trainkeel.ranks import Ranks
from trainkeel.torch import Batches
from trainkeel.vision.data.config import DataConfig
from trainkeel.vision.data.crops import Size
from trainkeel.vision.data.image_set import ImageSet
from trainkeel.vision.data.splits import open_images
from trainkeel.vision.fidelity.feature_networks import to_uint8
from trainkeel.vision.fidelity.statistics import FeatureStatistics, read_statistics
from trainkeel.vision.formats.header import Header

SAMPLES = "arr_0"  # The name of the images in an .npz file of samples.


class MixedSizes(UserError):
    """The images of a source differ in size, and none was asked for."""


@dataclass(frozen=True)
class Source:
    """A checked input of a comparison, whose features have not been computed yet."""

    name: str
    size: Size | None
    count: int = 0
    # Given a batch size and the ranks, this yields this rank's uint8 [B, C, H, W]. It is None without images.
    batches: Callable[[int, Ranks], Iterator[Tensor]] | None = None
    statistics: FeatureStatistics | None = None


def open_source(source: object, network: str, image_size: int | Size | None) -> Source:
    """Check a source, without computing features. An `ImageSet` keeps its own size."""
    if isinstance(source, ImageSet):
        return _of_set(source)
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if isinstance(source, str | os.PathLike):
        path = Path(refuse_url(source)).expanduser()
        if path.suffix.lower() == ".npz":
            return _open_npz(path, network, size)
    if isinstance(source, np.ndarray | Tensor) and "float" in str(source.dtype) and (source < 0).any():
        raise UserError("an array of images has negative values; trainkeel.vision.to_pixels makes pixels of [-1, 1]")
    return _of_set(_open_images(source, size))


def open_pair(a: object, b: object, network: str, image_size: int | None) -> tuple[Source, Source]:
    """Open both inputs of a comparison. One whose images differ in size takes the size of the other."""
    try:
        first = open_source(a, network, image_size)
    except MixedSizes:
        second = open_source(b, network, None)
        return open_source(a, network, second.size), second
    try:
        return first, open_source(b, network, image_size)
    except MixedSizes:
        return first, open_source(b, network, first.size)


def require_pictures(name: str, channels: int) -> None:
    """Refuse images that are neither grey nor RGB."""
    if channels not in (1, 3):
        raise UserError(f"{name}: a feature network needs grey or RGB images, not {channels} channels")


def require_two(name: str, count: int) -> None:
    """Refuse a set that is too small to have a covariance."""
    if count < 2:
        raise UserError(f"{name}: FID needs at least 2 images, got {count}")


def _open_images(source: object, size: Size | None) -> ImageSet:
    try:
        # The range is fixed, since one that is measured on each set would hide a difference in brightness.
        return open_images(source, DataConfig(image_size=size or "auto", intensity_range=(0, 255)), classes=())
    except UserError as error:
        message = str(error).replace("data.image_size", "--image-size").removeprefix("source=")
        kind = MixedSizes if "differ in size" in message else UserError
        raise kind(message) from error


def _of_set(images: ImageSet) -> Source:
    require_pictures(images.name, images.shape[0])
    require_two(images.name, len(images))

    def batches(batch_size: int, ranks: Ranks) -> Iterator[Tensor]:
        workers = 0 if images.in_memory else min(8, os.cpu_count() or 1)
        for batch in Batches(images, batch_size * ranks.size, workers=workers, ranks=ranks).in_order():
            yield to_uint8(batch["images"])

    return Source(images.name, (images.shape[1], images.shape[2]), len(images), batches)


def _open_npz(path: Path, network: str, size: Size | None) -> Source:
    """Open an .npz file that holds statistics, images, or both."""
    statistics = read_statistics(path, network)
    with open_npz(path) as npz:
        has_samples = SAMPLES in npz
    if statistics is None:
        return _of_samples(path, size) if has_samples else _of_set(_open_images(path, size))
    source = _of_samples(path, None) if has_samples else Source(str(path), statistics.image_size)
    if size and source.size and size != source.size:
        sizes = ["×".join(map(str, sides)) for sides in (source.size, size)]
        raise UserError(f"{path} holds statistics of {sizes[0]} images, which cannot be cropped to {sizes[1]}")
    return replace(source, statistics=statistics)


def _of_samples(path: Path, size: Size | None) -> Source:
    """Open an .npz file of samples, which is streamed so that it need not fit in memory."""
    with open_npz(path) as npz:
        shape, _, dtype = npz.header(SAMPLES)
    if dtype != np.uint8:
        raise UserError(f"{path}: {SAMPLES} holds {dtype}, but samples are uint8 [n, H, W, 1 or 3]")
    if len(shape) != 4 or shape[3] not in (1, 3) or 0 in shape:
        return _of_set(_open_images(path, size))  # This reads other layouts, or says what is wrong.
    Header.checked(shape[1:], dtype, str(path))
    require_two(str(path), shape[0])

    def batches(batch_size: int, ranks: Ranks) -> Iterator[Tensor]:
        with open_npz(path) as npz:
            for turn, rows in enumerate(_regrouped(npz.chunks(SAMPLES), batch_size)):
                if turn % ranks.size == ranks.rank:
                    yield _cropped(rows, size)

    return Source(str(path), size or (shape[1], shape[2]), shape[0], batches)


def _regrouped(chunks: Iterator[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """Yield the rows of `chunks` again, `count` at a time."""
    rest: list[np.ndarray] = []
    for chunk in chunks:
        rows = np.concatenate([*rest, chunk])
        whole = len(rows) // count * count
        yield from (rows[start : start + count] for start in range(0, whole, count))
        rest = [rows[whole:]] if whole < len(rows) else []
    yield from rest


def _cropped(rows: np.ndarray, size: Size | None) -> Tensor:
    """Turn pixels [B, H, W, C] into uint8 [B, C, H, W], centre-cropped to `size` if one is given."""
    if size in (None, rows.shape[1:3]):
        return torch.from_numpy(rows).permute(0, 3, 1, 2).contiguous()
    return to_uint8(torch.from_numpy(_open_images(rows, size).load_batch(np.arange(len(rows)))["images"]))
