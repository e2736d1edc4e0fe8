"""Boxes are (x0, y0, x1, y1) in pixels from the top left corner. The far edges are exclusive."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

from trainkeel.errors import UserError

Box = tuple[int, int, int, int]
Size = tuple[int, int]  # Width, height.
# One box for each slot: the whole picture, the background, and then the layers from the bottom.
Slots = Sequence[Sequence[float] | None]
N = TypeVar("N", int, float)
FIRST_LAYER = 2  # The slot of the lowest layer.


def snap(box: Sequence[float], size: Size, grid: int) -> Box:
    """Return the smallest box on the grid that covers `box`, clamped to the canvas. It has at least one cell."""
    if min(size) <= 0 or size[0] % grid or size[1] % grid:
        raise UserError(f"the canvas is {size[0]}×{size[1]}; its sides must be positive multiples of {grid}")
    x0, y0, x1, y1 = _four(box)
    if x1 < x0 or y1 < y0:
        raise UserError(f"the box {list(box)} is reversed; give two corners, not a width and a height")
    left, right = _snap_side(x0, x1, size[0], grid)
    top, bottom = _snap_side(y0, y1, size[1], grid)
    return left, top, right, bottom


def _snap_side(near: float, far: float, length: int, grid: int) -> tuple[int, int]:
    start = min(max(math.floor(near / grid) * grid, 0), length - grid)
    return start, min(max(math.ceil(far / grid) * grid, start + grid), length)


def rescale(box: Sequence[float], source: Size, target: Size) -> Box:
    """Return the pixels that a box touches after its canvas is resized from `source` to `target`."""
    return snap([value * target[i % 2] / source[i % 2] for i, value in enumerate(box)], target, 1)


def checked_box(box: Any, size: Size | None, where: str) -> tuple[float, float, float, float]:
    """Return a user's box after checking that it has an area and, if `size` is given, touches that canvas."""
    four = hasattr(box, "__len__") and not isinstance(box, str | dict) and len(box) == 4
    if not four or not all(isinstance(v, Real) and not isinstance(v, bool) and abs(float(v)) < 2**31 for v in box):
        raise UserError(f"{where}: expected four numbers [x0, y0, x1, y1], got {str(box)[:60]}")
    x0, y0, x1, y1 = box
    if x1 <= x0 or y1 <= y0:
        raise UserError(f"{where}: {list(box)} is empty or reversed; give two corners, not a width and a height")
    if size and (x1 <= 0 or y1 <= 0 or x0 >= size[0] or y0 >= size[1]):
        raise UserError(f"{where}: {list(box)} lies outside the picture of {size[0]}×{size[1]}")
    if size and min(size) > 1 and max(box) <= 1 and (x1 - x0 < 1 or y1 - y0 < 1):
        raise UserError(f"{where}: {list(box)} looks like shares of the picture; give pixels")
    return x0, y0, x1, y1


def window(box: Box, within: Box = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """Return the rows and columns of a box, to index [H, W, ...] of the canvas or of the box `within`."""
    x, y = within[:2]
    return slice(box[1] - y, box[3] - y), slice(box[0] - x, box[2] - x)


def overlap(a: Box, b: Box) -> Box | None:
    """Return the box that two boxes share, or None if they share no pixel."""
    box = max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])
    return box if box[0] < box[2] and box[1] < box[3] else None


def union(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that covers all of these."""
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def scale_box_xyxy(box: Sequence[float], source_size: int, target_size: int) -> Box:
    """Scale a box from one square canvas to another.

    Args:
        box: (x0, y0, x1, y1) on the source canvas.
        source_size: The side of the source canvas.
        target_size: The side of the target canvas.

    Returns:
        The box with each value scaled, rounded down and clamped to the target.

    Raises:
        UserError: If a size is not positive, or the box does not have four values.

    Example:
        >>> scale_box_xyxy((10, 20, 101, 2000), 1024, 512)
        (5, 10, 50, 512)
    """
    if source_size <= 0 or target_size <= 0:
        raise UserError(f"sizes must be positive, got {source_size} and {target_size}")
    x0, y0, x1, y1 = (min(max(int(value * target_size // source_size), 0), target_size) for value in _four(box))
    return x0, y0, x1, y1


def xywh_to_xyxy(box: Sequence[N]) -> tuple[N, N, N, N]:
    """Convert a box from a corner and a size to two corners.

    Args:
        box: (x, y, width, height).

    Returns:
        (x0, y0, x1, y1).

    Raises:
        UserError: If the box does not have four values.
    """
    x, y, width, height = _four(box)
    return x, y, x + width, y + height


def xyxy_to_xywh(box: Sequence[N]) -> tuple[N, N, N, N]:
    """Convert a box from two corners to a corner and a size.

    Args:
        box: (x0, y0, x1, y1).

    Returns:
        (x, y, width, height).

    Raises:
        UserError: If the box does not have four values.
    """
    x0, y0, x1, y1 = _four(box)
    return x0, y0, x1 - x0, y1 - y0


def _four(box: Sequence[N]) -> Sequence[N]:
    if len(box) != 4:
        raise UserError(f"a box has four values, not {len(box)}: {list(box)}")
    return box
