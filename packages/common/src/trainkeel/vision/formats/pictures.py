"""Decode ordinary pictures as a viewer shows them: upright, in sRGB and on white. Results are [H, W, 1 or 3]."""

from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from trainkeel.errors import UserError, import_extra
from trainkeel.vision.formats.colour_profiles import in_srgb, srgb_transform
from trainkeel.vision.formats.header import MORE_BITS, MORE_FRAMES, Header
from trainkeel.vision.formats.limits import MAX_PIXELS

# The formats are listed, so that no file reaches a plug-in of Pillow's that runs a program, as the one for EPS does.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "TGA")
ORIENTATION = 274  # The EXIF tag.
DRAFT_SIDE = 2048  # JPEGs with a shorter side are always decoded whole.


def open_picture(file: IO[bytes], name: str) -> Image.Image:
    """Open a picture with Pillow, without decoding it. Messages call the file `name`."""
    Image.init()
    file.seek(0)
    try:
        return Image.open(file, formats=[known for known in FORMATS if known in Image.OPEN])
    except UnidentifiedImageError:
        raise UserError(f"{name} cannot be read as an image: it is damaged, or in an unknown format") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None


def picture_header(image: Image.Image, name: str) -> Header:
    """Describe what `decode_picture` would return for an open picture, and refuse one that is too large."""
    width, height = image.size
    Header.checked((height, width, 1), np.dtype(np.uint8), name)  # This comes first, as `_is_grey` may decode.
    # Pillow decodes a whole PNG to look for EXIF data that its header does not announce.
    if (image.format != "PNG" or "exif" in image.info) and orientation_of(image) >= 5:
        width, height = height, width
    layout = _sixteen_bit_png_layout(image)
    grey = _is_grey(image) or layout == "LA"
    deep = layout is not None or _is_deep(image)
    return Header(height, width, 1 if grey else 3, deep, _left_out(image))


def decode_picture(file: IO[bytes], name: str, needed: int | None = None) -> np.ndarray:
    """Decode the first frame. If the caller shrinks it to `needed` pixels a side, a large JPEG is decoded smaller."""
    image = open_picture(file, name)
    picture_header(image, name)
    if layout := _sixteen_bit_png_layout(image):
        return _decode_sixteen_bit_png(file, image, layout)
    if needed and min(image.size) >= DRAFT_SIDE:
        image.draft(None, (4 * needed, 4 * needed))
    return picture_values(image)


def picture_values(image: Image.Image) -> np.ndarray:
    """Return an open picture's values [H, W, 1 or 3]. They are uint8, unless it is grey with more bits."""
    grey = _is_grey(image)
    image.load()
    orientation = orientation_of(image)
    profile = image.info.get("icc_profile")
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
    """Scale an image of any type to float32 in 0..255. A second or fourth channel is alpha, laid over white."""
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    # Unsigned types have a fixed white. For others it is guessed as 1 or 255, or else the values are stretched.
    low, high = float(levels.min()), float(levels.max())
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        low, high = 0, np.iinfo(values.dtype).max
    elif low >= 0 and high <= 255:
        low, high = (0, 1) if high <= 1 else (0, 255)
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
    """Return the picture's EXIF orientation, where 1 means upright."""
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
    """Say what decoding drops of the file, or return an empty string."""
    # A camera's JPEG (MPO) has further frames too, but they are previews or depth maps of the first.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        return MORE_FRAMES
    tiles = getattr(image, "tile", None)
    # The last argument of Pillow's PPM decoder is the file's largest value.
    if image.format == "PPM" and image.mode == "RGB" and tiles and tiles[0][0] != "raw" and tiles[0][3][-1] > 255:
        return MORE_BITS
    return ""


def _sixteen_bit_png_layout(image: Image.Image) -> str | None:
    """Return LA, RGB or RGBA for a PNG with several 16-bit channels, which Pillow would cut to 8 bits, else None."""
    tiles = getattr(image, "tile", None)
    rawmode = tiles[0][3] if image.format == "PNG" and tiles else ""
    return {"LA;16B": "LA", "RGB;16B": "RGB", "RGBA;16B": "RGBA"}.get(rawmode)


def _decode_sixteen_bit_png(file: IO[bytes], image: Image.Image, layout: str) -> np.ndarray:
    """Decode the pixels with imagecodecs, and apply the metadata that Pillow has read into `image`."""
    file.seek(0)
    values = import_extra("imagecodecs", "common", "vision").png_decode(file.read())
    # libpng turns a transparent colour into an alpha channel. That is cut off, since the next step handles the colour.
    values = _sixteen_bit_colours(values[..., : len(layout)], image)
    if layout != "RGB":
        values = _on_white(values, 65535).round().astype(np.uint16)
    return upright(values, orientation_of(image))
