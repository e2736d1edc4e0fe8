"""Finding what the finder misses: large plain areas, which it takes for background, and whatever is left on one."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.finding import Candidate
from layered_flux.posters.masks import box_mask, grown, shrunk
from layered_flux.posters.views import largest_channel, local_range

LEAST_SHARE = 0.012  # Of the page, for a plain area.
MOST_LEFTOVERS = 30  # More things than these are the background's pattern.


def plain_regions(picture: np.ndarray, hidden: np.ndarray, compressed: bool) -> list[Candidate]:
    """Return the plain, compact areas of uint8 [H, W, 3] that are not its background.

    Args:
        hidden: Where other layers were painted out, bool [H, W].
    """
    smooth = cv2.blur(picture, (3, 3)) if compressed else picture
    steps = local_range(smooth, 3)
    is_calm = (steps <= (6 if compressed else 4)) & ~hidden
    components = cv2.connectedComponentsWithStats(is_calm.view(np.uint8), connectivity=4)
    labels, stats = np.asarray(components[1], np.int32), components[2]
    height, width = hidden.shape
    found = []
    for label in np.flatnonzero(stats[1:, 4] > LEAST_SHARE * hidden.size) + 1:
        region = labels == label
        if (gradient := fit_gradient(picture, region)) is None or gradient.noise > (2 if compressed else 1):
            continue
        # Other layers may cut a panel into pieces. Its colour tells which belong to it.
        matches = largest_channel(cv2.absdiff(picture, gradient.draw(height, width))) <= 2 + 2 * compressed
        if len(gradient.stops) == 1:
            is_piece = np.bincount(labels[matches], minlength=len(stats)) > 0.9 * stats[:, 4]
            region |= shrunk(is_piece[labels] & is_calm, 3)
        outline = cv2.convexHull(cv2.findNonZero(region.view(np.uint8)))
        hull = cv2.fillConvexPoly(np.zeros(hidden.shape, np.uint8), outline, (1,)).view(bool)
        x, y, across, down = cv2.boundingRect(outline)
        is_compact = np.mean((matches | hidden)[hull]) > 0.85 and hull.sum() > 0.45 * across * down
        sides = (x <= 2) + (y <= 2) + (x + across >= width - 2) + (y + down >= height - 2)
        # Of two areas that share the page, the smaller is taken for the band, and a flat one before a gradient.
        most = 0.95 if sides < 2 else 0.55 if len(gradient.stops) == 1 else 0.4
        box = max(x - 1, 0), max(y - 1, 0), min(x + across + 1, width), min(y + down + 1, height)
        if is_compact and sides < 4 and hull.mean() < most:
            found.append(Candidate(box, "shape", 1.0, -sides - float(hull.mean())))
    return found


def _rim(hidden: np.ndarray) -> np.ndarray:
    """Return what shows of a strip along the page's edges."""
    height, width = hidden.shape
    return np.asarray(~box_mask(hidden.shape, (0, 0, width, height), -2 - min(height, width) // 30) & ~hidden)


def looks_like_a_photograph(picture: np.ndarray) -> bool:
    """Return whether uint8 [H, W, 3] has neither flat areas, nor a plain or patterned ground along its edges."""
    rim = _rim(np.zeros(picture.shape[:2], bool))
    steps = local_range(picture, 5)
    return bool(np.mean(steps[rim] <= 1) < 0.3 and np.mean(steps <= 1) < 0.3 and fit_gradient(picture, rim) is None)


def leftovers(picture: np.ndarray, hidden: np.ndarray, compressed: bool) -> list[Box]:
    """Return the boxes of the things that still stand out from a plain background, if uint8 [H, W, 3] has one."""
    rim = _rim(hidden)
    if not rim.any() or (gradient := fit_gradient(picture, rim)) is None:
        return []
    difference = largest_channel(cv2.absdiff(picture, gradient.draw(*hidden.shape)))
    stands_out = (difference > (24 if compressed else 6) + 2 * gradient.noise) & ~grown(hidden, 2)
    gap = 1 + max(hidden.shape) // 200
    count, labels = cv2.connectedComponents(grown(stands_out, gap).view(np.uint8))
    labels *= stands_out
    if count > 2 * MOST_LEFTOVERS or np.mean(stands_out[rim]) > 0.1:
        return []
    steps = local_range(picture, 5)
    areas, boxes = np.bincount(labels.ravel(), minlength=count), []
    for label in np.flatnonzero(areas[1:] > 40) + 1:
        island = labels == label
        x, y, width, height = cv2.boundingRect(island.view(np.uint8))
        outline = island & ~shrunk(island | grown(hidden, 3), 1)
        if not outline.any() or np.median(steps[outline]) <= 5:
            continue  # The background only departs from its gradient there.
        # What mostly surrounds a layer that was found is that layer's rim or shadow.
        is_rim = np.mean(hidden[y : y + height, x : x + width]) > max(0.3, areas[label] / (width * height))
        if not is_rim and min(width, height) > 3:
            boxes.append((x, y, x + width, y + height))
    return boxes if len(boxes) <= MOST_LEFTOVERS else []
