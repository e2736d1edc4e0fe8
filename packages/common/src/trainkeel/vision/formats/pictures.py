"""Ordinary pictures as a viewer shows them: upright, in sRGB and on white. Results are [H, W, 1 or 3]."""

from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from trainkeel.errors import UserError
from trainkeel.vision.data.config import MAX_PIXELS
from trainkeel.vision.formats.colour_profiles import in_srgb, srgb_transform
from trainkeel.vision.formats.header import MORE_BITS, MORE_FRAMES, Header

# Named, so that a file with a picture's extension never reaches a plug-in that runs a program (EPS).
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "TGA")
ORIENTATION = 274  # The EXIF tag.
DRAFT_SIDE = 2048  # JPEGs with a shorter side are always decoded whole.


def open_picture(file: IO[bytes], name: str) -> Image.Image:
    Image.init()
    file.seek(0)
    try:
        return Image.open(file, formats=[known for known in FORMATS if known in Image.OPEN])
    except UnidentifiedImageError:
        raise UserError(f"{name} cannot be read as an image: it is damaged, or in an unknown format") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None


def picture_header(image: Image.Image, name: str) -> Header:
    width, height = image.size
    Header.checked((height, width, 1), np.dtype(np.uint8), name)  # First, since asking for a palette decodes.
    # Pillow decodes a whole PNG to look for EXIF data that its header does not announce.
    if (image.format != "PNG" or "exif" in image.info) and orientation_of(image) >= 5:
        width, height = height, width
    rawmode = _wide_png_rawmode(image)
    grey = _is_grey(image) or rawmode == "LA;16B"
    deep = rawmode is not None or _is_deep(image)
    return Header(height, width, 1 if grey else 3, deep, _left_out(image))


def decode_picture(file: IO[bytes], name: str, needed: int | None = None) -> np.ndarray:
    """Decode the first frame. If the caller shrinks it to `needed` pixels a side, a large JPEG is decoded smaller."""
    image = open_picture(file, name)
    picture_header(image, name)
    if rawmode := _wide_png_rawmode(image):
        return upright(_wide_png(file, name, rawmode), orientation_of(image))
    if needed and min(image.size) >= DRAFT_SIDE:
        image.draft(None, (4 * needed, 4 * needed))
    return picture_values(image)


def picture_values(image: Image.Image) -> np.ndarray:
    """The values of an open image: uint8, or its own type if it has one channel of more bits."""
    grey = _is_grey(image)
    image.load()
    orientation, profile = orientation_of(image), image.info.get("icc_profile")
    if _is_deep(image):
        values = np.asarray(image)[..., None]
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            return upright(_sixteen_bit_colours(values.astype(np.uint16), image), orientation)
        return upright(in_srgb(values, profile), orientation)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "RGB"
    if image.mode not in (mode, "CMYK"):
        image = image.convert(mode)
    if profile and (transform := srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != mode:
        image = image.convert(mode)
    if alpha is not None:
        image = Image.composite(image, Image.new(mode, image.size, "white"), alpha)
    return upright(np.atleast_3d(np.asarray(image)), orientation)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to [H, W, C]."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values


def on_eight_bit_scale(values: np.ndarray) -> np.ndarray:
    """An image of any type as float32 in 0..255, with a second or fourth channel taken as alpha, on white."""
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(levels.min()), float(levels.max())
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        low, high = 0, np.iinfo(values.dtype).max
    elif low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    levels = (levels - low) * (255 / (high - low or 1))
    return _on_white(levels, 255) if levels.shape[2] in (2, 4) else levels


def _on_white(values: np.ndarray, white: int) -> np.ndarray:
    alpha = values[..., -1:] / np.float32(white)
    return np.asarray(values[..., :-1] * alpha + white * (1 - alpha))


def _sixteen_bit_colours(values: np.ndarray, image: Image.Image) -> np.ndarray:
    """Convert to sRGB, and whiten the one stored colour that a 16-bit PNG may declare transparent."""
    shown = in_srgb(values, image.info.get("icc_profile"))
    if (key := image.info.get("transparency")) is not None:
        shown[(values == key).all(axis=-1)] = 65535
    return shown


def orientation_of(image: Image.Image) -> int:
    with suppress(Exception):  # A viewer shows a photo whose EXIF data is damaged, too.
        return int(image.getexif().get(ORIENTATION, 1))
    return 1


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA") and image.format != "TIFF":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA") or _is_deep(image)


def _left_out(image: Image.Image) -> str:
    # A camera's JPEG (MPO) has further frames too, but they are previews or depth maps of the first.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        return MORE_FRAMES
    tiles = getattr(image, "tile", None)
    if image.format == "PPM" and image.mode == "RGB" and tiles and tiles[0][0] != "raw" and tiles[0][3][-1] > 255:
        return MORE_BITS
    return ""


def _wide_png_rawmode(image: Image.Image) -> str | None:
    """Pillow's name for the layout of a PNG with several 16-bit channels, which it would cut to 8 bits."""
    tiles = getattr(image, "tile", None)
    rawmode = tiles[0][3] if image.format == "PNG" and tiles else None
    return rawmode if rawmode in ("LA;16B", "RGB;16B", "RGBA;16B") else None


def _wide_png(file: IO[bytes], name: str, rawmode: str) -> np.ndarray:
    def unpacked_as(other: str) -> np.ndarray:
        image = open_picture(file, name)
        tile = vars(image)["tile"]
        tile[0] = tile[0]._replace(args=other) if hasattr(tile[0], "_replace") else (*tile[0][:3], other)
        return np.asarray(image).astype(np.uint16)

    if rawmode == "LA;16B":
        both = unpacked_as("RGBA")
        values = both[..., 0::2] << 8 | both[..., 1::2]
    else:  # Told that the bytes are in the other order, Pillow keeps the low ones.
        values = unpacked_as(rawmode) << 8 | unpacked_as(rawmode[:-1] + "L")
    values = _sixteen_bit_colours(values, open_picture(file, name))
    return values if rawmode == "RGB;16B" else _on_white(values, 65535).round().astype(np.uint16)
