"""Decode TIFF files.

tifffile finds the images and reads 16-bit, float and many-channel data with their stored values, using imagecodecs
for compression. Ordinary 8-bit pictures go to Pillow. This module decides which axes are images and which channels.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainkeel.errors import UserError, import_extra
from trainkeel.io.arrays import MAX_ARRAY_BYTES
from trainkeel.vision.formats.colour_profiles import in_srgb
from trainkeel.vision.formats.header import MORE_BITS, MORE_FRAMES, Header, channels_first, channels_last, is_one_image
from trainkeel.vision.formats.pictures import ORIENTATION, open_picture, picture_values, upright

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # Photometric interpretations. Higher ones are palettes, CMYK and others.
ICC_PROFILE = 34675  # The TIFF tag.


class Tiff:
    """One series of an open TIFF file, which is one image or a stack of images of one shape.

    The axes have tifffile's letters: Y, X, S (samples of a pixel), C (channels), Z, T, and I or Q (unnamed).

    Args:
        series: tifffile's series.
        file: The open file, for Pillow.
        name: What messages call the file.
        channels: The configured number of channels, if any.
        alone: Whether this is the file's only series that holds images.
    """

    def __init__(self, series: Any, file: IO[bytes], name: str, channels: int | None, alone: bool = True) -> None:
        self.series = series
        self.file = file
        self.name = name
        self.channels = channels
        self.alone = alone
        self.page = series.keyframe
        orientation = self.page.tags.valueof(ORIENTATION, 1)
        if not isinstance(orientation, int) or not isinstance(self.page.photometric, int) or series.dtype is None:
            raise UserError(f"{name} cannot be read as an image: its orientation, colours or number type are invalid")
        self.orientation = int(orientation)
        kept = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 or axis in "YX"]
        self.axes = "".join(axis for axis, _ in kept)
        self.shape = tuple(size for _, size in kept)

    def header(self) -> Header:
        """Describe the series as one image, and refuse a stack."""
        if self._is_picture():
            grey = self.page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO)
            shape, dtype = (self.page.imagelength, self.page.imagewidth, 1 if grey else 3), np.dtype(np.uint8)
        elif len(self.shape) > 3 or self.axes[0] in "ZT":
            raise UserError(
                f"{self.name} is a stack of shape {self.shape} ({self.axes}), not one image;"
                " save its planes as files, or name this file itself as the source"
            )
        else:
            shape, dtype = self._channels_last(np.broadcast_to(0, self.shape)).shape, self.series.dtype
        header = Header.checked(shape, dtype, self.name)._replace(left_out=self._left_out())
        # The orientations from 5 on swap the axes.
        return header._replace(height=header.width, width=header.height) if self.orientation >= 5 else header

    def image(self) -> np.ndarray:
        """Decode the series as one image [H, W, C]."""
        self.header()
        if self._is_picture():
            return next(self._pictures())
        return self._as_displayed(self._channels_last(self._values()))

    def images(self) -> np.ndarray | list[np.ndarray]:
        """Return every image of the series, each [H, W, C]. A stack that needs no change stays one array."""
        if self.page.photometric > RGB:
            self.header()
            return list(self._pictures())
        stack = self.stack()
        if stack is None:
            return [self.image()]
        if stack.ndim not in (3, 4):
            raise UserError(f"{self.name} has the shape {self.shape} ({self.axes}), which is no stack of images")
        named_first = self.axes.endswith(("CYX", "SYX"))
        named_last = self.axes.endswith(("YXS", "YXC"))
        if stack.ndim == 3:
            stack = stack[..., None]
        elif named_first or (not named_last and channels_first(stack.shape[1:], self.channels, self.name)):
            stack = stack.transpose(0, 2, 3, 1)
        if self.orientation == 1 and ICC_PROFILE not in self.page.tags:
            return stack
        return [self._as_displayed(image) for image in stack]

    def first_frame(self) -> np.ndarray:
        """Return what a viewer shows, [H, W, C]: the first page, and only its first channel unless it is RGB."""
        if self._is_picture():
            return self.image()
        Header.checked((self.page.imagelength, self.page.imagewidth, 1), self.series.dtype, self.name)
        colour = self.page.photometric == RGB and "S" in self.axes
        shown = "YXS" if colour else "YX"
        values = self._values()[tuple(slice(None) if axis in shown else 0 for axis in self.axes)]
        if colour and self.axes.index("S") < self.axes.index("Y"):
            values = values.transpose(1, 2, 0)
        return self._as_displayed(np.atleast_3d(values))

    def is_stack(self) -> bool:
        """Return whether the series holds several images."""
        if self.axes[0] in "IQ" and self.page.photometric <= RGB:
            return not is_one_image(self.shape, self.channels)
        return self.axes[0] not in "YSC"

    def stack(self) -> np.ndarray | None:
        """Return the stored values [N, ...] of a series of several grey or RGB images, else None."""
        if not self.is_stack() or self.page.photometric > RGB:
            return None
        leading = len(self.axes) - len(self.axes.lstrip("ZTIQ"))
        if self.axes.startswith("QQ") and len(self.shape) == 4:
            leading = 1  # Saved from an array: the other unnamed axis holds the channels.
        return self._values().reshape(-1, *self.shape[max(leading, 1) :])

    def _left_out(self) -> str:
        """Say what `image` drops of the file."""
        if not self.alone or (self._is_picture() and self.axes.strip("YXS")):
            return MORE_FRAMES
        return MORE_BITS if self._is_picture() and self.series.dtype.itemsize > 1 else ""

    def _pictures(self) -> Iterator[np.ndarray]:
        """Decode the pages with Pillow, which knows palettes, CMYK and transparency."""
        picture = open_picture(self.file, self.name)
        for page in self.series:
            picture.seek(page.index)
            yield picture_values(picture)

    def _as_displayed(self, values: np.ndarray) -> np.ndarray:
        """Turn [H, W, C] upright and, if the channels are grey or the colours of RGB, convert them to sRGB."""
        if values.shape[2] == 1 or (self.page.photometric == RGB and "S" in self.axes):
            values = in_srgb(values, self.page.tags.valueof(ICC_PROFILE))
        return upright(values, self.orientation)

    def _is_picture(self) -> bool:
        """Return whether the series is an ordinary picture for Pillow, and not data whose values must be kept."""
        photometric, samples = self.page.photometric, self.page.samplesperpixel
        if photometric > RGB:
            return True
        if self.series.dtype not in (np.uint8, np.bool_) or "C" in self.axes or self.axes == "QYX":
            return False
        colours = 3 if photometric == RGB else 1
        return bool(samples == colours or (samples == colours + 1 and any(self.page.extrasamples)))

    def _channels_last(self, values: np.ndarray) -> np.ndarray:
        if self.axes in ("CYX", "SYX", "IYX"):
            return values.transpose(1, 2, 0)
        if self.axes in ("YXS", "YXC"):
            return values
        return channels_last(values, self.channels, self.name)

    def _values(self) -> np.ndarray:
        """Decode the whole series, in the shape `self.shape` and with black at zero."""
        if math.prod(self.shape) * self.series.dtype.itemsize > MAX_ARRAY_BYTES:
            raise UserError(f"{self.name} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes once decoded")
        # tifffile would fill the missing planes with zeros.
        if self.series.kind == "ome" and (missing := sum(page is None for page in self.series)):
            raise UserError(
                f"{self.name} lacks {missing} of the planes that its OME metadata lists;"
                " put the other files of its set beside it, or save the planes that it has as a plain TIFF"
            )
        values = np.asarray(self.series.asarray(maxworkers=1)).reshape(self.shape)
        return ~values if self.page.photometric == WHITE_IS_ZERO and values.dtype.kind in "bu" else values


@contextmanager
def open_tiff(file: IO[bytes], name: str, channels: int | None = None) -> Iterator[Tiff]:
    """Open the first series that holds images, for a file that stands for one image."""
    library = import_extra("tifffile", "common", "vision")
    file.seek(0)
    with library.TiffFile(file, name="image.tif") as tiff:
        # Each file of an OME set describes the whole set, which its folder would then hold many times over.
        if len(set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))) < 2:
            yield _image_series(tiff, file, name, channels)[0]
            return
    file.seek(0)
    with library.TiffFile(file, name="image.tif", is_ome=False) as tiff:
        yield _image_series(tiff, file, name, channels)[0]


@contextmanager
def open_all_series(path: Path, channels: int | None) -> Iterator[list[Tiff]]:
    """Open every series that holds images. Those of an OME set may continue in the files beside this one."""
    with path.open("rb") as file, import_extra("tifffile", "common", "vision").TiffFile(path) as tiff:
        yield _image_series(tiff, file, str(path), channels)


def _image_series(tiff: Any, file: IO[bytes], name: str, channels: int | None) -> list[Tiff]:
    """Return the file's series without its thumbnails and masks, or else its first."""
    if not tiff.series:
        raise UserError(f"{name} cannot be read as an image: the TIFF file has no pages")
    pages = [(series, series.keyframe) for series in tiff.series]
    found = [series for series, page in pages if not (page.is_reduced or page.is_mask or page.is_subifd)]
    return [Tiff(series, file, name, channels, alone=len(found) < 2) for series in found or tiff.series[:1]]
