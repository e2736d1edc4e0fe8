"""Boxes for a picture that came without any."""

import numpy as np
from scipy import ndimage

from layered_flux.designs.background_plane import border, distance, fit_plane
from layered_flux.designs.boxes import Box, rescale
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import Picture, on_grey, read_rgba, size_of

SIDE = 512


def propose_boxes(image: Picture, tolerance: float = 0.08, gap: float = 0.02, smallest: float = 0.0005) -> list[Box]:
    """A box around each island that stands out from a plain or graded background; the largest comes first.

    The background is a plane through the border's colours. Things that touch or overlap share a box.

    Args:
        tolerance: How far from the plane a pixel of the background may be, in any channel, of 1.
        gap: Islands that are nearer than this share of the longer side are joined, as letters are into a word.
        smallest: Islands of less than this share of the pixels are dropped.
    """
    flat = on_grey(read_rgba(image))
    frame = Frame(size_of(flat), min(SIDE, max(size_of(flat))), 1)
    small = frame.picture(flat)
    edge = border(small)
    plane = np.median(small[edge], 0) / np.float32(255)
    for _ in range(4):  # Whatever crosses the border must not tilt the plane.
        off = distance(small, plane)
        known = edge & (off <= max(tolerance, np.quantile(off[edge], 0.6)))
        plane = fit_plane(small, known)
    front = distance(small, plane) > tolerance
    joined = ndimage.maximum_filter(front, max(1, round(gap * max(frame.scaled))))
    labels = ndimage.label(joined, np.ones((3, 3)))[0] * front
    areas = np.bincount(labels.ravel())[1:]
    boxes = [
        rescale((found[1].start, found[0].start, found[1].stop, found[0].stop), frame.scaled, frame.size)
        for found, area in zip(ndimage.find_objects(labels), areas, strict=True)
        if area >= max(smallest * front.size, 2)
    ]
    return sorted(boxes, key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))
