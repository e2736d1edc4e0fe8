"""Areas and overlaps of boxes (x0, y0, x1, y1), singly or in arrays."""

import numpy as np
from numpy.typing import ArrayLike


def box_area(boxes: ArrayLike) -> np.ndarray:
    """Return the area of boxes [..., 4]. A reversed box has none."""
    boxes = np.asarray(boxes)
    return np.asarray((boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0))


def shared_area(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Return the area in which boxes [..., 4] overlap, with broadcasting."""
    return box_area(np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1))


def box_iou(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Return the intersection over union of boxes [..., 4], with broadcasting."""
    shared = shared_area(a, b)
    return np.asarray(shared / (box_area(a) + box_area(b) - shared).clip(1e-6))
