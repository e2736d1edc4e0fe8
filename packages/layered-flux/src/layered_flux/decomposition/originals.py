"""The picture to split, with what a result keeps of its file: resolution, colour profile and transparency."""

import io
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms
from scipy import ndimage

from layered_flux.boxes import window
from layered_flux.design import Design
from layered_flux.pictures import check_size, on_grey, read_rgba
from trainkeel.reading import reading
from trainkeel.vision.pictures import open_picture, orientation_of, picture_header

log = logging.getLogger(__name__)
MIN_DPI, MAX_DPI = 2, 30_000  # Files without a resolution often say 0 or 1. The most is PSD's.
COVERED = 8  # Under an alpha above this, the picture does not tell how transparent the background is.


@dataclass(frozen=True, eq=False)
class Original:
    """An upright picture, uint8 [H, W, 4], whose values are in the colour space of `profile`, or else in sRGB."""

    pixels: np.ndarray
    dpi: tuple[float, float] | None
    profile: bytes | None

    @cached_property
    def flat(self) -> np.ndarray:
        """What a model is given, [H, W, 3]."""
        return np.ascontiguousarray(on_grey(self.pixels))


def read_original(path: Path) -> Original:
    """Read a picture. With an RGB profile it keeps its own values, since sRGB would clip a wider gamut."""
    with reading(path, "an image"), path.open("rb") as file:
        image = open_picture(file, str(path))
        check_size(image.size, path)
        _log_losses(image, path)
        dpi, profile = _dpi(image), _rgb_profile(image, path)
        if profile:
            del image.info["icc_profile"]
        return Original(read_rgba(image), dpi, profile)


def with_transparency(design: Design, original: Original) -> Design:
    """Return the design with a background that is transparent where the picture is, in place of the grey."""
    if original.pixels[..., 3].min() == 255:
        return design
    covered = np.zeros(original.pixels.shape[:2], bool)
    for layer in design.layers:
        covered[window(layer.box)] |= layer.pixels[..., 3] > COVERED
    if covered.all():
        return design
    # Under a layer, the background is as transparent as at the nearest pixel that shows it.
    nearest = tuple(ndimage.distance_transform_edt(covered, return_distances=False, return_indices=True))
    background = original.pixels[nearest]
    solid = background[..., 3] == 255
    background[solid] = design.background[solid]
    return replace(design, background=background)


def _log_losses(image: Image.Image, path: Path) -> None:
    if image.mode == "CMYK":
        log.warning("%s is in CMYK; its layers are in sRGB", path)
    if picture_header(image, str(path)).deep:
        log.warning("%s has more than 8 bits a channel; its layers have 8", path)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # A camera's MPO only adds previews.
        log.warning("%s has several frames or pages; only the first is split", path)


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    across, down = (float(value) for value in image.info.get("dpi", (0, 0)))
    if not all(MIN_DPI <= value <= MAX_DPI for value in (across, down)):
        return None
    # PNG counts whole pixels to a metre, so 300 comes back as 299.9994.
    across, down = (float(round(x)) if abs(x - round(x)) < 0.02 else x for x in (across, down))
    return (down, across) if orientation_of(image) >= 5 else (across, down)


def _rgb_profile(image: Image.Image, path: Path) -> bytes | None:
    """Return the picture's ICC profile, if it is for RGB values and the picture holds those."""
    profile: bytes | None = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "P", "PA"):
        return None
    try:
        space = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.xcolor_space
    except OSError:
        log.warning("%s has a damaged colour profile, and is taken as sRGB", path)
        return None
    return profile if space.strip() == "RGB" else None
