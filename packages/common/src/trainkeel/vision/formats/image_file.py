"""Read one image file of any format. The format is recognised by the file's content, not by its name."""

from pathlib import Path
from typing import IO

import numpy as np

from trainkeel.io.archives import reading
from trainkeel.io.arrays import npy_header
from trainkeel.io.atomic import PathLike
from trainkeel.vision.formats import tiff
from trainkeel.vision.formats.header import Header, channels_last, image_shape
from trainkeel.vision.formats.pictures import decode_picture, on_eight_bit_scale, open_picture, picture_header

NPY_MAGIC = b"\x93NUM"


def read_image(path: PathLike) -> np.ndarray:
    """Read a picture as a viewer shows it.

    That is its first frame, turned by its EXIF orientation, in sRGB, with transparency on white and with 16 bits scaled
    down to 8.

    Args:
        path: An image file or a .npy file.

    Returns:
        RGB pixels, uint8 [H, W, 3].

    Raises:
        UserError: The file is missing, damaged, too large or in an unknown format.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGBA", (3, 2), (255, 0, 0, 51)).save("faint.png")
        >>> pixels = read_image("faint.png")
        >>> pixels.shape, pixels[0, 0].tolist()
        ((2, 3, 3), [255, 204, 204])
    """
    name = str(path)
    with reading(name, "an image"), Path(path).open("rb") as file:
        if _magic(file) in tiff.MAGIC:
            with tiff.open_tiff(file, name) as opened:
                values = opened.first_frame()
        else:
            values = decode(file, name)
    if values.shape[2] > 4:
        values = values[..., :1]
    if values.dtype != np.uint8 or values.shape[2] in (2, 4):
        values = on_eight_bit_scale(values).round().astype(np.uint8)
    return np.broadcast_to(values, (*values.shape[:2], 3)).copy()


def read_header(file: IO[bytes], name: str, channels: int | None = None) -> Header:
    """Describe what `decode` would return, without decoding. `channels` settles an unclear order of axes."""
    magic = _magic(file)
    if magic == NPY_MAGIC:
        shape, _, dtype = npy_header(file, name)
        return Header.checked(image_shape(shape, channels, name), dtype, name)
    if magic in tiff.MAGIC:
        with tiff.open_tiff(file, name, channels) as opened:
            return opened.header()
    return picture_header(open_picture(file, name), name)


def decode(file: IO[bytes], name: str, channels: int | None = None, needed: int | None = None) -> np.ndarray:
    """Return the stored values [H, W, C] at full precision. `needed` is as in `decode_picture`."""
    magic = _magic(file)
    if magic == NPY_MAGIC:
        read_header(file, name, channels)
        file.seek(0)
        return channels_last(np.lib.format.read_array(file, allow_pickle=False), channels, name)
    if magic in tiff.MAGIC:
        with tiff.open_tiff(file, name, channels) as opened:
            return opened.image()
    return decode_picture(file, name, needed)


def _magic(file: IO[bytes]) -> bytes:
    magic = file.read(4)
    file.seek(0)
    return magic
