"""TIFF files: pictures go to Pillow, while 16-bit, float and many-channel data keep their values."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import ImageSequence

from trainkeel.errors import UserError, import_extra
from trainkeel.npz import MAX_ARRAY_BYTES
from trainkeel.vision.layout import Header, channels_last, is_one_image
from trainkeel.vision.pictures import ORIENTATION, decode_picture, open_picture, upright

logger = logging.getLogger(__name__)

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # Photometric interpretations.


class Tiff:
    """The first series of an open file. Its axes are Y, X, S (samples), C (channels), Z, T, and I or Q (unnamed)."""

    def __init__(self, series: Any, file: IO[bytes], name: str, channels: int | None) -> None:
        self.series, self.file, self.name, self.channels = series, file, name, channels
        self.page = series.keyframe
        self.orientation = int(self.page.tags.valueof(ORIENTATION, 1))
        kept = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 or axis in "YX"]
        self.axes, self.shape = "".join(axis for axis, _ in kept), tuple(size for _, size in kept)

    def header(self) -> Header:
        if self._is_picture():
            grey = self.page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO)
            shape, dtype = (self.page.imagelength, self.page.imagewidth, 1 if grey else 3), np.dtype(np.uint8)
        elif len(self.shape) > 3 or self.axes[0] in "ZT":
            raise UserError(
                f"{self.name} is a stack of shape {self.shape} ({self.axes}), not one image;"
                " save its planes as files, or name this file itself as the source"
            )
        else:
            shape, dtype = self._last(np.broadcast_to(0, self.shape)).shape, self.series.dtype
        header = Header.checked(shape, dtype, self.name)
        return header._replace(height=header.width, width=header.height) if self.orientation >= 5 else header

    def image(self) -> np.ndarray:
        """[H, W, C]."""
        self.header()
        if self._is_picture():
            return decode_picture(self.file, self.name)
        return upright(self._last(self._values()), self.orientation)

    def first_frame(self) -> np.ndarray:
        """[H, W, C] as a viewer opens the file: the first page, and one channel unless it is in colour."""
        if self._is_picture():
            return self.image()
        Header.checked((self.page.imagelength, self.page.imagewidth, 1), self.series.dtype, self.name)
        colour = self.page.photometric == RGB and "S" in self.axes
        shown = "YXS" if colour else "YX"
        values = self._values()[tuple(slice(None) if axis in shown else 0 for axis in self.axes)]
        if colour and self.axes.index("S") < self.axes.index("Y"):
            values = values.transpose(1, 2, 0)
        return upright(np.atleast_3d(values), self.orientation)

    def stack(self) -> np.ndarray | None:
        """The images [N, ...] of a file that holds several, else None."""
        if self.axes[0] in "YSC" or self.page.photometric > RGB:
            return None
        if self.axes[0] in "IQ" and is_one_image(self.shape, self.channels):
            return None
        leading = len(self.axes) - len(self.axes.lstrip("ZTIQ"))
        if self.axes.startswith("QQ") and len(self.shape) == 4:
            leading = 1  # Saved from an array: the other unnamed axis holds the channels.
        return self._values().reshape(-1, *self.shape[max(leading, 1) :])

    def _is_picture(self) -> bool:
        photometric, samples = self.page.photometric, self.page.samplesperpixel
        if photometric > RGB:
            return True
        if self.series.dtype not in (np.uint8, np.bool_) or "C" in self.axes or self.axes == "QYX":
            return False
        colours = 3 if photometric == RGB else 1
        return bool(samples == colours or (samples == colours + 1 and any(self.page.extrasamples)))

    def _last(self, values: np.ndarray) -> np.ndarray:
        if self.axes in ("CYX", "SYX", "IYX"):
            return values.transpose(1, 2, 0)
        if self.axes in ("YXS", "YXC"):
            return values
        return channels_last(values, self.channels, self.name)

    def _values(self) -> np.ndarray:
        if math.prod(self.shape) * self.series.dtype.itemsize > MAX_ARRAY_BYTES:
            raise UserError(f"{self.name} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes once decoded")
        try:
            values = self.series.asarray(maxworkers=1)
        except (ValueError, ImportError, NotImplementedError) as error:
            if "imagecodecs" not in str(error):
                raise
            values = self._values_by_pillow()
        values = np.asarray(values).reshape(self.shape)
        return ~values if self.page.photometric == WHITE_IS_ZERO and values.dtype.kind in "bu" else values

    def _values_by_pillow(self) -> np.ndarray:
        """Without the optional imagecodecs, tifffile lacks LZW, the most common compression."""
        if (
            self.orientation != 1
            or self.page.photometric == WHITE_IS_ZERO
            or (self.axes[-1] == "X" and "S" in self.axes)
        ):
            raise UserError(f"{self.name}: this kind of compressed TIFF needs a decoder; run: pip install imagecodecs")
        frames = ImageSequence.Iterator(open_picture(self.file, self.name))
        values = np.stack([np.asarray(frames[index]) for index in range(len(self.series))])
        if values.dtype == np.uint8 and self.series.dtype == np.uint16:
            _warn_of_lost_bits()
            return np.asarray(values * np.uint16(257))
        return values.astype(self.series.dtype)


@contextmanager
def open_tiff(file: IO[bytes], name: str, channels: int | None = None) -> Iterator[Tiff]:
    file.seek(0)
    with import_extra("tifffile", "common", "vision").TiffFile(file, name="image.tif") as tiff:
        if not tiff.series:
            raise UserError(f"{name} cannot be read as an image: the TIFF file has no pages")
        yield Tiff(tiff.series[0], file, name, channels)


@cache
def _warn_of_lost_bits() -> None:
    logger.warning("compressed 16-bit colour TIFFs are read at 8 bits; for all 16, run: pip install imagecodecs")
