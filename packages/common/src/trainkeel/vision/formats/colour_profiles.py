"""Convert pictures from their own ICC colour profile to sRGB."""

import io
import logging
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms

logger = logging.getLogger(__name__)

BAND_PIXELS = 2**20  # A 16-bit picture is converted in bands of rows, since each step makes a float copy.


@lru_cache(maxsize=16)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, for pictures of Pillow's `mode`.

    It is None for a profile that is sRGB already, is damaged or is made for another mode. Viewers ignore those.
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith(("sRGB IEC", "sRGB built-in")):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def in_srgb(values: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Return grey or RGB values [H, W, C] in sRGB, in their own type. A second or fourth channel stays as it is."""
    colours = 1 if values.shape[2] < 3 else 3
    mode = "L" if colours == 1 else "RGB"
    transform = srgb_transform(profile, mode) if profile and values.shape[2] <= 4 else None
    if transform is None:
        return values
    if values.dtype.kind != "u" or values.dtype.itemsize > 2:  # Other types have no value that stands for white.
        _warn_of_unused_profile(values.dtype.name)
        return values
    convert = _eight_bits if values.dtype == np.uint8 else _sixteen_bits
    result = values.copy()
    rows = max(1, BAND_PIXELS // values.shape[1])
    for top in range(0, len(values), rows):
        result[top : top + rows, :, :colours] = convert(values[top : top + rows, :, :colours], transform)
    return result


def _eight_bits(values: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    return np.atleast_3d(np.asarray(transform.apply(picture).convert(picture.mode)))


def _sixteen_bits(values: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Interpolate between the nearest 8-bit colours (tetrahedrally), since Pillow converts only those."""
    _log_precision()
    below, remainders = np.divmod(values, 257)  # 257 levels of 16 bits lie between two of 8 bits.
    result = np.zeros(values.shape, np.int32)
    covered = np.zeros((*values.shape[:2], 1), np.int32)
    # The sorted remainders cut 0..257 into spans. Each span's length is the weight of one corner of the tetrahedron.
    for limit in (*np.split(np.sort(remainders), values.shape[2], axis=2), np.full_like(covered, 257)):
        corner = (below + (remainders > covered)).astype(np.uint8)
        result += (limit - covered) * _eight_bits(corner, transform)
        covered = limit.astype(np.int32)
    return result


@cache
def _log_precision() -> None:
    logger.info("16-bit images with a colour profile are converted to sRGB, to within half an 8-bit level")


@cache
def _warn_of_unused_profile(kind: str) -> None:
    logger.warning("the colour profiles of %s images are not applied; their values are read as stored", kind)
