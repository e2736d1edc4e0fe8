"""The picture to split, with what a result keeps of its file: resolution, colour profile and transparency."""

import io
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms
from scipy import ndimage

from layered_flux.designs.boxes import window
from layered_flux.designs.design import Design
from layered_flux.designs.pictures import GREY, check_size, on_grey, read_rgba
from trainkeel.io import reading
from trainkeel.vision.formats import open_picture, orientation_of, picture_header

log = logging.getLogger(__name__)
MIN_DPI, MAX_DPI = 2, 30_000  # Files without a resolution often state 0 or 1. The maximum is PSD's.
COVERED = 8  # Where a layer's alpha is above this, the picture does not show how transparent the background is.
FRINGE, MAX_FRINGE_ALPHA = 3, 32  # A layer's soft edge may reach this many pixels further, with at most this alpha.
MIN_CONTRAST = 40  # A colour closer than this to the backdrop in all channels is hard to tell from it.
MAX_LOST_OUTLINE = 0.05  # The fraction of a picture's outline that may have such a colour.


@dataclass(frozen=True, eq=False)
class InputImage:
    """An upright picture, uint8 [H, W, 4], whose values are in the colour space of `profile`, or else in sRGB."""

    pixels: np.ndarray
    dpi: tuple[float, float] | None
    profile: bytes | None

    @cached_property
    def flat(self) -> np.ndarray:
        """The picture on grey, [H, W, 3]. A diffusion model is given this."""
        return np.ascontiguousarray(on_grey(self.pixels))

    @cached_property
    def contrasted(self) -> np.ndarray:
        """The picture on grey, or on white or black if its outline would vanish on grey, [H, W, 3]."""
        solid = (self.pixels[..., 3] > 127).view(np.uint8)
        outline = self.pixels[solid > cv2.erode(solid, np.ones((3, 3), np.uint8))][:, :3].astype(np.int16)
        lost = {level: np.count_nonzero(np.abs(outline - level).max(1) < MIN_CONTRAST) for level in (GREY, 255, 0)}
        if lost[GREY] <= MAX_LOST_OUTLINE * len(outline):
            return self.flat
        level = min(lost, key=lost.__getitem__)
        picture = Image.fromarray(self.pixels)
        backdrop = Image.new("RGBA", picture.size, (level, level, level))
        return np.array(Image.alpha_composite(backdrop, picture).convert("RGB"))


def read_input_image(path: Path) -> InputImage:
    """Read a picture. With an RGB profile it keeps its own values, since sRGB would clip a wider gamut."""
    with reading(path, "an image"), path.open("rb") as file:
        image = open_picture(file, str(path))
        check_size(image.size, path)
        _log_losses(image, path)
        dpi, profile = _dpi(image), _rgb_profile(image, path)
        if profile:
            del image.info["icc_profile"]
        return InputImage(read_rgba(image), dpi, profile)


def with_transparency(design: Design, image: InputImage) -> Design:
    """Remove from the design the backdrop on which a transparent picture was split."""
    if image.pixels[..., 3].min() == 255:
        return design
    background = _background(design, image.pixels)
    hidden, layers = np.zeros(design.size[::-1], bool), []
    for layer in reversed(design.layers):
        place, pixels = window(layer.box), layer.pixels.copy()
        picture = image.pixels[place]
        # No layer, hidden or not, can be more opaque than the whole picture.
        pixels[..., 3] = np.minimum(pixels[..., 3], picture[..., 3])
        # A soft edge with nothing behind it has the picture's own colour.
        alone = (pixels[..., 3] > 0) & (picture[..., 3] < 255) & (background[place][..., 3] == 0) & ~hidden[place]
        pixels[alone, :3] = picture[alone, :3]
        hidden[place] |= pixels[..., 3] > COVERED
        layers.append(replace(layer, pixels=pixels))
    return replace(design, background=background, layers=tuple(reversed(layers)))


def _background(design: Design, picture: np.ndarray) -> np.ndarray:
    """Return the design's background, as transparent as the picture is around the layers."""
    covered = np.zeros(picture.shape[:2], bool)
    for layer in design.layers:
        covered[window(layer.box)] |= layer.pixels[..., 3] > COVERED
    # The faint fringe of a layer is not background. Copied inwards, it would form rays beneath the layer.
    near = cv2.dilate(covered.view(np.uint8), np.ones((2 * FRINGE + 1,) * 2, np.uint8)).view(bool)
    if near.all():
        near = covered
    if near.all():
        return np.dstack([design.background[..., :3], np.full(near.shape, picture[..., 3].min())])
    nearest = tuple(ndimage.distance_transform_edt(near, return_distances=False, return_indices=True))
    background: np.ndarray = picture[nearest]
    solid = background[..., 3] == 255
    background[solid] = design.background[solid]
    # Pixels that no layer took stay in the background, however near to a layer they are.
    missed = ~covered & ~solid & (picture[..., 3] > MAX_FRINGE_ALPHA)
    background[missed] = picture[missed]
    return background


def _log_losses(image: Image.Image, path: Path) -> None:
    """Warn about the properties of the file that its layers cannot keep."""
    if image.mode == "CMYK":
        log.warning("%s is in CMYK; its layers are in sRGB", path)
    if picture_header(image, str(path)).deep:
        log.warning("%s has more than 8 bits a channel; its layers have 8", path)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # An MPO's further frames are only previews.
        log.warning("%s has several frames or pages; only the first is split", path)


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    across, down = (float(value) for value in image.info.get("dpi", (0, 0)))
    if not all(MIN_DPI <= value <= MAX_DPI for value in (across, down)):
        return None
    # PNG stores whole pixels per metre, so 300 dpi is read as 299.9994.
    across, down = (float(round(x)) if abs(x - round(x)) < 0.02 else x for x in (across, down))
    # The EXIF orientations from 5 up exchange the two axes.
    return (down, across) if orientation_of(image) >= 5 else (across, down)


def _rgb_profile(image: Image.Image, path: Path) -> bytes | None:
    """Return the picture's ICC profile if both the profile and the picture are RGB, and otherwise None."""
    profile: bytes | None = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "P", "PA"):
        return None
    try:
        space = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.xcolor_space
    except OSError:
        log.warning("%s has a damaged colour profile, and is taken as sRGB", path)
        return None
    return profile if space.strip() == "RGB" else None
