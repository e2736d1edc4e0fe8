"""Correcting the network's coverage by what is known of each kind of layer. All maps are [H, W]."""

import cv2
import numpy as np

from layered_flux.designs.boxes import Box
from layered_flux.designs.pictures import size_of
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.image_ops import local_range
from layered_flux.posters.masks import box_mask, connected_to, dilate, erode


def _holes(solid: np.ndarray) -> np.ndarray:
    """Return the mask of the areas that a mask encloses."""
    outside = np.ones_like(solid)
    outside[1:-1, 1:-1] = False
    return np.asarray(~solid & ~connected_to(~solid, outside, 4))


def shows_outline(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray, share: float = 0.3) -> bool:
    """Return whether the picture has an edge along `share` of a matte's visible outline. A mostly hidden one passes."""
    solid = coverage > 127
    outline = solid & ~erode(solid, 1)
    shown = outline & erode(visible, 3)
    if np.count_nonzero(shown) < 0.4 * np.count_nonzero(outline) or not shown.any():
        return True
    return bool(np.mean(local_range(picture, 5)[shown] > 5) > share)


def has_crisp_outline(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray) -> bool:
    """Return whether the picture changes far more across a matte's outline than just inside it, as at a real panel."""
    solid = coverage > 127
    reach = 3 + max(solid.shape) // 200  # About how far off a coarse coverage may be.
    edge_strength = local_range(picture, 2 * reach + 1)
    clear = erode(visible, 2) & box_mask(solid.shape, (0, 0, *size_of(picture)), -reach)
    outline, inside = (erode(solid, depth) & ~erode(solid, depth + 1) & clear for depth in (0, 2 * reach + 1))
    if np.count_nonzero(outline) < 20 or np.count_nonzero(inside) < 20:
        return True
    return bool(np.quantile(edge_strength[outline], 0.35) > 5 + 1.5 * np.quantile(edge_strength[inside], 0.35))


def is_plain_shape(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray) -> bool:
    """Return whether a coverage is compact, and one colour or gradient fills nearly all of it."""
    solid = coverage > 127
    core = erode(solid, 3) & visible
    if np.count_nonzero(core) < 100:
        return False
    if np.count_nonzero(solid) < 0.75 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(solid.view(np.uint8)))):
        return False
    gradient = fit_gradient(picture, core)
    return gradient is not None and bool(np.mean(gradient.distance_to(picture)[core] < 20) > 0.96)


def enclosed_objects(picture: np.ndarray, visible: np.ndarray, box: Box) -> np.ndarray:
    """Return the coverage of all objects that have a closed outline and lie wholly within a box."""
    edges = (local_range(cv2.blur(picture, (2, 2)), 2) > 10) & erode(visible, 2)
    edges &= ~connected_to(edges, edges & (~box_mask(edges.shape, box, 3) | dilate(~visible, 3)))
    return np.asarray(erode(edges | _holes(edges), 1) * np.uint8(255))


def close_holes(coverage: np.ndarray, visible: np.ndarray | None = None) -> None:
    """Fill the holes of a coverage in place. Given `visible`, fill only those that are wholly hidden."""
    holes = _holes(coverage > 127)
    if visible is not None:
        holes &= ~connected_to(holes, holes & erode(visible, 2), 4)
    coverage[dilate(holes, 1)] = 255


def fill_outlined_letters(coverage: np.ndarray) -> None:
    """If a text's coverage is only the letters' outlines, fill the letters in place, but not their counters.

    Such letters are filled with the background's colour, so the network misses their insides. A counter is the hole in
    a letter such as O.
    """
    contours, hierarchy = cv2.findContours((coverage > 127).view(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_NONE)
    # By their depth of nesting, the contours are outer outlines, the letters in them, inner outlines, and counters.
    levels: list[list[np.ndarray]] = [[], [], [], []]
    for index, contour in enumerate(contours):
        depth, parent = 0, hierarchy[0, index, 3]
        while parent >= 0:
            depth, parent = depth + 1, hierarchy[0, parent, 3]
        levels[min(depth, 3)].append(contour)
    # The counters of ordinary letters are convex, and their rims are far shorter than the letters' own.
    letters = [x for x in levels[1] if cv2.contourArea(x) < 0.85 * cv2.contourArea(cv2.convexHull(x))]
    if len(letters) < 3 or sum(map(len, letters)) < 0.5 * sum(map(len, levels[0])):
        return
    height = np.median([cv2.boundingRect(x)[3] for x in letters])
    if height < 12:  # Nobody outlines such small letters.
        return
    filled = np.zeros_like(coverage)
    for contour in levels[1]:
        # A low and round hole is a counter whose outline has run into the outer one.
        is_round = cv2.contourArea(contour) > 0.85 * cv2.contourArea(cv2.convexHull(contour))
        if cv2.boundingRect(contour)[3] > (0.55 if is_round else 0.15) * height:
            cv2.drawContours(filled, [contour], -1, (255,), cv2.FILLED)
    cv2.drawContours(filled, levels[2], -1, (0,), cv2.FILLED)
    coverage[dilate(filled > 0, 1) & ((filled > 0) | (coverage > 127))] = 255


def follow_colour(coverage: np.ndarray, picture: np.ndarray, visible: np.ndarray, box: Box, compressed: bool) -> None:
    """If a shape has one colour or gradient, trim and extend its coverage in place to where the picture has that."""
    solid = coverage > 127
    core = erode(solid, 2) & visible
    gradient = fit_gradient(picture, core) if np.count_nonzero(core) >= 200 else None
    if gradient is None:
        return
    difference = gradient.distance_to(picture)
    matches = visible & (difference <= 2 + 2 * gradient.noise + 6 * compressed)
    if np.mean(matches[core]) < 0.85:
        return
    # A border in another colour goes all the way round, and must stay.
    rim = solid & ~erode(solid, 4) & erode(solid, 1) & visible
    if rim.any() and np.mean(matches[rim]) > 0.6:
        foreign = visible & ~dilate(matches, 3 if compressed else 1) & (difference > 20)
        coverage[connected_to(foreign, foreign & ~solid)] = 0
    # The shape is extended only if its colour is rare outside the box. Otherwise it would leak into the background.
    inside = box_mask(solid.shape, box, 3)
    if np.count_nonzero(matches & ~inside) <= 0.01 * np.count_nonzero(visible & ~inside):
        coverage[erode(connected_to(matches, matches & core), 1) & inside] = 255
