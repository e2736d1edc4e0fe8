"""Smooth interpolation from scattered pixels, by the push-pull algorithm (Gortler et al., 1996)."""

import cv2
import numpy as np


def push_pull(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Interpolate the known pixels of a picture over the unknown ones.

    Args:
        values: float32 [H, W, 3].
        weight: How well each pixel is known, from 0 to 1, [H, W]. Pixels with a weight of 1 keep their values.

    Returns:
        float32 [H, W, 3]. It is zero if nothing is known.
    """
    weight = weight.astype(np.float32, copy=False)
    weighted = cv2.cvtColor(values, cv2.COLOR_RGB2RGBA) * weight[..., None]
    return cv2.cvtColor(_filled(weighted), cv2.COLOR_RGBA2RGB)


def _filled(weighted: np.ndarray) -> np.ndarray:
    """Return premultiplied RGBA [H, W, 4] with each pixel's missing weight made up from the next coarser level."""
    height, width = weighted.shape[:2]
    if max(height, width) == 1:
        return np.asarray(weighted / max(weighted[0, 0, 3], 1e-20))
    coarse: np.ndarray = cv2.pyrDown(weighted, borderType=cv2.BORDER_REPLICATE)
    # A cell counts as known once half of it is, so that near pixels outweigh far ones.
    coarse *= (1 / np.maximum(coarse[..., 3], 0.5))[..., None]
    below = cv2.pyrUp(_filled(coarse))[:height, :width]
    return np.asarray(weighted + (1 - weighted[..., 3])[..., None] * below)
