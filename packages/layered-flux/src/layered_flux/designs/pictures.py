"""Read, convert and write pictures as uint8 arrays [H, W, 3 or 4] with straight alpha."""

import base64
import io
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from layered_flux.designs.boxes import Size
from trainkeel.errors import UserError
from trainkeel.io import PathLike, reading
from trainkeel.vision.formats import on_eight_bit_scale, open_picture, orientation_of, picture_values, upright

Picture = PathLike | Image.Image | np.ndarray
GREY = 128  # The colour that the models see behind transparency.
MAX_PIXELS = 2**26
MAX_SIDE = 30_000  # This is the limit of the PSD format.


def check_size(size: Size, name: object) -> None:
    if min(size) < 1 or max(size) > MAX_SIDE or size[0] * size[1] > MAX_PIXELS:
        raise UserError(f"{name} is {size[0]}×{size[1]}; the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side")


def size_of(pixels: np.ndarray) -> Size:
    """Return the width and height of an array [H, W, ...]."""
    return pixels.shape[1], pixels.shape[0]


def read_rgba(picture: Picture) -> np.ndarray:
    """Read a file, a Pillow image or a uint8 array in any colour mode as upright sRGB, uint8 [H, W, 4]."""
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.ndim < 2 or picture.shape[2:] not in ((), (2,), (3,), (4,)):
            raise UserError(f"expected uint8 pixels [H, W] or [H, W, 2 to 4], got {picture.dtype} {picture.shape}")
        picture = Image.fromarray(picture)
    if isinstance(picture, Image.Image):
        return _rgba(picture, "the image")
    with reading(picture, "an image"), Path(picture).open("rb") as file:
        return decode_rgba(file, str(picture))


def decode_rgba(file: IO[bytes], name: str) -> np.ndarray:
    """Read an open file as `read_rgba` does. Messages call it `name`."""
    with reading(name, "an image"):
        return _rgba(open_picture(file, name), name)


def _rgba(image: Image.Image, name: str) -> np.ndarray:
    check_size(image.size, name)
    if image.mode in ("RGB", "RGBA") and not image.info.get("icc_profile"):  # The usual case needs no conversion.
        image.load()  # Pillow rotates a TIFF as it loads it, and then drops the orientation.
        return np.array(upright(np.asarray(image.convert("RGBA")), orientation_of(image)), order="C")
    alpha = None
    # Split off the alpha, because the core's decoder would composite the picture on white.
    if image.has_transparency_data and not image.mode.startswith("I"):
        rgba = image.convert("RGBA")
        image = rgba.convert("L" if image.mode in ("L", "LA") else "RGB")
        image.info.pop("transparency", None)
        alpha = upright(np.asarray(rgba.getchannel("A")), orientation_of(image))
    values = picture_values(image)
    pixels = np.empty((*values.shape[:2], 4), np.uint8)
    pixels[..., :3] = values if values.dtype == np.uint8 else on_eight_bit_scale(values).round()
    pixels[..., 3] = 255 if alpha is None else alpha
    return pixels


def on_grey(pixels: np.ndarray) -> np.ndarray:
    """Composite pixels [..., 3 or 4] on grey, giving [..., 3]."""
    if pixels.shape[-1] == 3 or pixels[..., 3].min() == 255:
        return pixels[..., :3]
    alpha = pixels[..., 3:].astype(np.uint16)
    return np.asarray((pixels[..., :3] * alpha + GREY * (255 - alpha) + 127) // 255, np.uint8)


def opaque(pixels: np.ndarray) -> np.ndarray:
    """Add an opaque alpha channel to pixels [H, W, 3]."""
    return np.array(Image.fromarray(pixels).convert("RGBA"))


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Round values in [0, 1] to uint8."""
    return np.asarray(values.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def resized(pixels: np.ndarray, size: Size, region: tuple[float, float, float, float] | None = None) -> np.ndarray:
    """Resize the picture, or a region of it. Colours are weighted by their alpha."""
    if region is None and size == size_of(pixels):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS, region))


def write_png(
    path: Path | IO[bytes], pixels: np.ndarray, dpi: tuple[float, float] | None = None, profile: bytes | None = None
) -> None:
    """Write a PNG file, tagged with the resolution and the ICC profile if they are given."""
    Image.fromarray(pixels).save(path, "PNG", compress_level=3, dpi=dpi, icc_profile=profile)


def png_bytes(pixels: np.ndarray, dpi: tuple[float, float] | None = None, profile: bytes | None = None) -> bytes:
    """Return the content of the file that `write_png` writes."""
    file = io.BytesIO()
    write_png(file, pixels, dpi, profile)
    return file.getvalue()


def data_url(content: bytes, kind: str = "png") -> str:
    """Return a picture's file as text that a page or an SVG file can embed."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def in_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Return RGBA pixels whose values are in the colour space of `profile`, converted to sRGB."""
    if profile is None:
        return pixels
    image = Image.fromarray(pixels)
    image.info["icc_profile"] = profile
    return read_rgba(image)
