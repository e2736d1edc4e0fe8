"""Telling whether a picture has been through JPEG, which may have been before it was saved as a PNG."""

import numpy as np

from layered_flux.posters.masks import grown
from layered_flux.posters.views import local_range


def is_compressed(picture: np.ndarray) -> bool:
    """Whether uint8 [H, W, 3] has ringing. Without it, many pixels right beside a sharp edge are perfectly flat."""
    steps = local_range(picture, 3)
    beside = steps[grown(steps > 60, 2) & ~grown(steps > 60, 1)]
    return bool(len(beside) and np.mean(beside <= 1) < 0.2)
