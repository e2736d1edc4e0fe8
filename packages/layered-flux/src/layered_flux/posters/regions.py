"""Finding what the finder misses: large plain areas, which it takes for background, and stray objects."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box
from layered_flux.posters.candidates import Candidate
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.image_ops import denoised_edges, local_range
from layered_flux.posters.masks import box_mask, dilate, erode

MIN_SHARE = 0.012  # A plain area must cover this share of the page to become a layer.
MAX_LEFTOVERS = 30  # More objects than this are taken for the background's pattern.


def plain_regions(picture: np.ndarray, hidden: np.ndarray, compressed: bool) -> list[Candidate]:
    """Return the plain, compact areas of a picture that are not its background. `hidden` masks inpainted layers."""
    is_smooth = (denoised_edges(picture, compressed) <= (6 if compressed else 4)) & ~hidden
    components = cv2.connectedComponentsWithStats(is_smooth.view(np.uint8), connectivity=4)
    labels, areas = np.asarray(components[1], np.int32), components[2][:, cv2.CC_STAT_AREA]
    height, width = hidden.shape
    found = []
    for label in np.flatnonzero(areas[1:] > MIN_SHARE * hidden.size) + 1:
        region = labels == label
        gradient = fit_gradient(picture, region)
        if gradient is None or gradient.noise > (2 if compressed else 1):
            continue
        matches = gradient.distance_to(picture) <= (4 if compressed else 2)
        if gradient.is_flat:  # Other layers may cut a panel into pieces. Its colour tells which belong to it.
            is_piece = np.bincount(labels[matches], minlength=len(areas)) > 0.9 * areas
            region |= erode(is_piece[labels] & is_smooth, 3)
        outline = cv2.convexHull(cv2.findNonZero(region.view(np.uint8)))
        hull = cv2.fillConvexPoly(np.zeros(hidden.shape, np.uint8), outline, (1,)).view(bool)
        x, y, across, down = cv2.boundingRect(outline)
        is_compact = np.mean((matches | hidden)[hull]) > 0.85 and hull.sum() > 0.45 * across * down
        sides_touched = (x <= 2) + (y <= 2) + (x + across >= width - 2) + (y + down >= height - 2)
        # Of two areas that share the page, the smaller is taken for the band, and a flat one before a gradient.
        max_band_share = 0.55 if gradient.is_flat else 0.4
        max_share = 0.95 if sides_touched < 2 else max_band_share
        if is_compact and sides_touched < 4 and hull.mean() < max_share:
            box = max(x - 1, 0), max(y - 1, 0), min(x + across + 1, width), min(y + down + 1, height)
            found.append(Candidate(box, "shape", score=1.0, height=-sides_touched - float(hull.mean())))
    return found


def _page_border(hidden: np.ndarray) -> np.ndarray:
    """Return the mask of the visible pixels in a strip along the page's edges."""
    height, width = hidden.shape
    return np.asarray(~box_mask(hidden.shape, (0, 0, width, height), -2 - min(height, width) // 30) & ~hidden)


def looks_like_a_photograph(picture: np.ndarray) -> bool:
    """Return whether a picture has few flat pixels, both overall and along its border, and no gradient there."""
    border = _page_border(np.zeros(picture.shape[:2], bool))
    edges = local_range(picture, 5)
    return bool(
        np.mean(edges[border] <= 1) < 0.3 and np.mean(edges <= 1) < 0.3 and fit_gradient(picture, border) is None
    )


def leftovers(picture: np.ndarray, hidden: np.ndarray, compressed: bool) -> list[Box]:
    """Return the boxes of the objects that still stand out from the background, or none if that is not plain."""
    border = _page_border(hidden)
    gradient = fit_gradient(picture, border) if border.any() else None
    if gradient is None:
        return []
    tolerance = (24 if compressed else 6) + 2 * gradient.noise
    stands_out = (gradient.distance_to(picture) > tolerance) & ~dilate(hidden, 2)
    gap = 1 + max(hidden.shape) // 200  # Pieces this close together are one object.
    count, labels = cv2.connectedComponents(dilate(stands_out, gap).view(np.uint8))
    labels *= stands_out
    if count > 2 * MAX_LEFTOVERS or np.mean(stands_out[border]) > 0.1:
        return []
    edges = local_range(picture, 5)
    areas, boxes = np.bincount(labels.ravel(), minlength=count), []
    for label in np.flatnonzero(areas[1:] > 40) + 1:
        component = labels == label
        x, y, width, height = cv2.boundingRect(component.view(np.uint8))
        outline = component & ~erode(component | dilate(hidden, 3), 1)
        if not outline.any() or np.median(edges[outline]) <= 5:
            continue  # Without an edge it is no object, but the background departing from its gradient.
        # What mostly surrounds a layer that was found is that layer's rim or shadow.
        is_halo = np.mean(hidden[y : y + height, x : x + width]) > max(0.3, areas[label] / (width * height))
        if not is_halo and min(width, height) > 3:
            boxes.append((x, y, x + width, y + height))
    return boxes if len(boxes) <= MAX_LEFTOVERS else []
