"""Detecting JPEG artefacts from the pixels, since a PNG file may have been a JPEG before."""

import numpy as np

from layered_flux.posters.image_ops import local_range
from layered_flux.posters.masks import dilate


def is_compressed(picture: np.ndarray) -> bool:
    """Return whether a picture has JPEG ringing. Without it, many pixels beside a sharp edge are perfectly flat."""
    edges = local_range(picture, 3)
    is_sharp = edges > 60
    beside = edges[dilate(is_sharp, 2) & ~dilate(is_sharp, 1)]
    return bool(len(beside) and np.mean(beside <= 1) < 0.2)
