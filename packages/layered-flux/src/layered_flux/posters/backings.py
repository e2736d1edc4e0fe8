"""Clip art on a plain disc. The networks tend to take the two for one emblem."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.designs.boxes import Box
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.masks import connected_to, grown, sample, shrunk
from layered_flux.posters.views import largest_channel, local_range


class Backing(NamedTuple):
    """A disc behind clip art: its box, and the mask [H, W] of where it shows."""

    box: Box
    shown: np.ndarray


def find_backing(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray, compressed: bool) -> Backing | None:
    """Return the disc in one colour or gradient that a part of some clip art's outline belongs to, if there is one."""
    solid = coverage > 127
    smooth = cv2.blur(picture, (3, 3)) if compressed else picture
    steps = local_range(smooth, 3)
    reach = 3 + min(solid.shape) // 80  # About how far off the coverage may be.
    core = shrunk(solid, reach)
    calm = connected_to(shrunk((steps <= 2) & visible, 2) & core, ~shrunk(core, 3))
    if not 0.03 * solid.sum() < calm.sum() < 0.75 * solid.sum():
        return None
    # The art has calm areas at its rim too, but the disc's largest piece lies along more of it.
    labels = np.asarray(cv2.connectedComponents(calm.view(np.uint8))[1], np.int32)
    piece = labels == np.bincount(labels[calm & ~shrunk(core, 3)]).argmax()
    if (gradient := fit_gradient(picture, calm) or fit_gradient(picture, piece)) is None:
        return None
    # The art's shadow may fall on the disc, so a darker shade of its colour counts too.
    drawn = gradient.draw(*solid.shape).astype(np.float32)
    light = (picture.sum(-1, keepdims=True) / (drawn.sum(-1, keepdims=True) + 1)).clip(0.5, 1)
    matches = largest_channel(np.abs(picture - drawn * light)) <= (14 if compressed else 5)
    shown = connected_to(matches & visible & grown(solid, reach), calm)
    rows, columns = sample(grown(shown, 1) & ~shown & ~core & ~grown(~visible, 2), 600)
    if len(rows) < 60:
        return None
    points = np.stack([columns, rows], 1)
    start = np.append(np.array(solid.shape[::-1]) / 2, 0.4 * min(solid.shape))
    for scale in (0.05 * start[2], 1.5):
        start = least_squares(lambda x: np.hypot(*(points - x[:2]).T) - x[2], start, loss="cauchy", f_scale=scale).x
    centre, radius = start[:2], start[2]
    on_circle = np.abs(np.hypot(*(points - centre).T) - radius) < 1.5 + 0.003 * radius
    directions = np.unique(np.arctan2(*(points - centre)[on_circle].T) // (np.pi / 18))
    if on_circle.mean() < 0.5 or len(directions) < 10 or radius > 0.55 * max(solid.shape):
        return None
    x0, y0, x1, y1 = np.rint(np.append(centre - radius, centre + radius + 1)).astype(int).tolist()
    is_covered = np.count_nonzero(solid & ~grown(shown, 3) & visible) > 0.15 * np.count_nonzero(solid)
    return Backing((x0, y0, x1, y1), shown) if is_covered else None


def without_backing(coverage: np.ndarray, backing: Backing) -> np.ndarray:
    """Return the coverage of the clip art alone."""
    art = (coverage > 127) & ~backing.shown
    art = grown(shrunk(art, 3), 4) & art | (art & shrunk(coverage > 127, 5))  # The disc's soft edge is no part of it.
    return np.asarray(np.minimum(coverage, cv2.GaussianBlur(art * np.uint8(255), (0, 0), 0.6)))
