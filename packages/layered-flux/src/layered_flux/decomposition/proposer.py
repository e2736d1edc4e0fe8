"""Propose boxes from a picture's colours, without a model."""

import numpy as np
from scipy import ndimage

from layered_flux.designs.background_plane import border, distance, fit_plane
from layered_flux.designs.boxes import Box, rescale
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import Picture, on_grey, read_rgba, size_of

SIDE = 512  # Larger pictures are scaled down to this side first.


def propose_boxes(image: Picture, tolerance: float = 0.08, gap: float = 0.02, smallest: float = 0.0005) -> list[Box]:
    """Find a box around each region that stands out from a plain or graded background.

    The background is a plane fitted to the colours of the border. Things that touch or overlap share a box.

    Args:
        image: A file, a Pillow image or uint8 pixels.
        tolerance: How far a background pixel may be from the plane in any channel, on a scale of 0 to 1.
        gap: Regions closer than this fraction of the longer side are joined, as letters are into a word.
        smallest: Regions with less than this fraction of the pixels are dropped.

    Returns:
        The boxes (x0, y0, x1, y1), largest first.

    Raises:
        UserError: If the image cannot be read.

    Example:
        >>> image = np.full((40, 60, 3), 255, np.uint8)
        >>> image[10:20, 5:30] = 0
        >>> propose_boxes(image)
        [(5, 10, 30, 20)]
    """
    flat = on_grey(read_rgba(image))
    frame = Frame(size_of(flat), min(SIDE, max(size_of(flat))), 1)
    small = frame.picture(flat)
    edge = border(small)
    plane = np.median(small[edge], 0) / np.float32(255)
    for _ in range(4):  # Refit without the outliers, so that objects crossing the border do not tilt the plane.
        off = distance(small, plane)
        known = edge & (off <= max(tolerance, np.quantile(off[edge], 0.6)))
        plane = fit_plane(small, known)
    front = distance(small, plane) > tolerance
    joined = ndimage.maximum_filter(front, max(1, round(gap * max(frame.scaled))))
    labels = ndimage.label(joined, np.ones((3, 3)))[0] * front
    areas = np.bincount(labels.ravel())[1:]
    boxes = [
        rescale((columns.start, rows.start, columns.stop, rows.stop), frame.scaled, frame.size)
        for (rows, columns), area in zip(ndimage.find_objects(labels), areas, strict=True)
        if area >= max(smallest * front.size, 2)
    ]
    return sorted(boxes, key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))
