"""Separating clip art from a plain disc behind it. The networks tend to take the two for one emblem."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import least_squares

from layered_flux.designs.boxes import Box
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.image_ops import denoised_edges, largest_channel
from layered_flux.posters.masks import connected_to, dilate, erode, sample_pixels


class Backing(NamedTuple):
    """A disc behind clip art: its box, and the mask [H, W] of its visible part."""

    box: Box
    shown: np.ndarray


def find_backing(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray, compressed: bool) -> Backing | None:
    """Return the plain disc that forms a part of a matte's outline and has clip art on it, or None."""
    solid = coverage > 127
    reach = 3 + min(solid.shape) // 80  # About how far off the coverage may be.
    core = erode(solid, reach)
    rim = ~erode(core, 3)
    smooth = connected_to(erode((denoised_edges(picture, compressed) <= 2) & visible, 2) & core, rim)
    if not 0.03 * solid.sum() < smooth.sum() < 0.75 * solid.sum():
        return None
    # The art has smooth areas at its rim too, but the disc's largest piece lies along more of it.
    labels = np.asarray(cv2.connectedComponents(smooth.view(np.uint8))[1], np.int32)
    piece = labels == np.bincount(labels[smooth & rim]).argmax()
    gradient = fit_gradient(picture, smooth) or fit_gradient(picture, piece)
    if gradient is None:
        return None
    # The art's shadow may fall on the disc, so a darker shade of its colour counts too.
    drawn = gradient.draw(*solid.shape).astype(np.float32)
    light = (picture.sum(-1, keepdims=True) / (drawn.sum(-1, keepdims=True) + 1)).clip(0.5, 1)
    matches = largest_channel(np.abs(picture - drawn * light)) <= (14 if compressed else 5)
    shown = connected_to(matches & visible & dilate(solid, reach), smooth)
    box = _fit_circle(dilate(shown, 1) & ~shown & ~core & ~dilate(~visible, 2))
    has_art = np.count_nonzero(solid & ~dilate(shown, 3) & visible) > 0.15 * np.count_nonzero(solid)
    return Backing(box, shown) if box and has_art else None


def _fit_circle(outline: np.ndarray) -> Box | None:
    """Return the box of the circle on which at least half of a mask's pixels lie, or None if there is none."""
    rows, columns = sample_pixels(outline, 600)
    if len(rows) < 60:
        return None
    points = np.stack([columns, rows], 1)
    circle = np.append(np.array(outline.shape[::-1]) / 2, 0.4 * min(outline.shape))  # The centre and the radius.
    for scale in (0.05 * circle[2], 1.5):  # A tolerant fit comes first, then a strict one.
        circle = least_squares(lambda x: np.hypot(*(points - x[:2]).T) - x[2], circle, loss="cauchy", f_scale=scale).x
    centre, radius = circle[:2], circle[2]
    on_circle = np.abs(np.hypot(*(points - centre).T) - radius) < 1.5 + 0.003 * radius
    sectors = np.unique(np.arctan2(*(points - centre)[on_circle].T) // (np.pi / 18))  # Of 10° each.
    if on_circle.mean() < 0.5 or len(sectors) < 10 or radius > 0.55 * max(outline.shape):
        return None
    x0, y0, x1, y1 = np.rint(np.append(centre - radius, centre + radius + 1)).astype(int).tolist()
    return x0, y0, x1, y1


def without_backing(coverage: np.ndarray, backing: Backing) -> np.ndarray:
    """Return the coverage of the clip art alone."""
    art = (coverage > 127) & ~backing.shown
    # An opening removes the disc's soft edge. Thin parts of the art stay if they lie well inside the outline.
    art &= dilate(erode(art, 3), 4) | erode(coverage > 127, 5)
    return np.asarray(np.minimum(coverage, cv2.GaussianBlur(art * np.uint8(255), (0, 0), 0.6)))
