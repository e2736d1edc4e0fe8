"""Completing a background or a layer, by the first inpainting method that explains its known pixels."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.posters.filling.blending import blend_holes, roughness, snap_to_flat_colours
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.filling.patterns import continue_rays, continue_repeats
from layered_flux.posters.image_ops import colour_distance, local_range
from layered_flux.posters.masks import connected_to, dilate, sample_pixels
from trainkeel.errors import UserError

EXACT = 3  # A fill with at most this error, in levels, is exact enough for difference matting against it.
# An inpainter takes a picture uint8 [H, W, 3] and the bool mask [H, W] of its holes, and returns the filled picture.
Inpainter = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Fill(NamedTuple):
    """A completed picture.

    Attributes:
        colours: uint8 [H, W, 3].
        error: About how far off each pixel may be, of 255; uint8 [H, W].
        is_plain: Whether one flat colour or gradient describes it, so that its colours also hold past its outline.
    """

    colours: np.ndarray
    error: np.ndarray
    is_plain: bool = False


def complete(
    picture: np.ndarray,
    known: np.ndarray,
    wanted: np.ndarray,
    suspect: np.ndarray,
    compressed: bool,
    patterns: bool = True,
    inpainter: Inpainter | None = None,
) -> Fill:
    """Return a picture with its holes filled, and an estimate of each pixel's error.

    The rules are tried in this order: a flat colour or a gradient, a repeating pattern, and rays. If none fits, the
    holes are blended or given to the inpainter.

    Args:
        picture: uint8 [H, W, 3].
        known: The pixels whose colours are known. The masks are bool [H, W].
        wanted: The pixels to fill in. Those that are neither known nor wanted get any colour.
        suspect: Known pixels beside an upper layer, which may hold a missed part of it, its shadow or JPEG's ringing.
            If a rule explains the rest of the picture, they are drawn by that rule too.
        compressed: Whether the picture has been through JPEG.
        patterns: Whether to look for repeats and rays.
        inpainter: Fills what no rule explains, in place of a smooth blend.
    """
    if not known.any():
        colour = np.median(picture[sample_pixels(wanted, 2000)], 0) if wanted.any() else np.zeros(3)
        return Fill(np.tile(colour.astype(np.uint8), (*known.shape, 1)), np.full(known.shape, 255, np.uint8))
    trusted = known & ~suspect
    if np.count_nonzero(trusted) < 0.1 * np.count_nonzero(known):
        trusted = known
    tolerance = 24 if compressed else 6
    if gradient := fit_gradient(picture, trusted):
        drawn = gradient.draw(*known.shape)
        error = np.full(known.shape, round(gradient.noise), np.uint8)
        stays = _unexplained(picture, known, trusted, drawn, tolerance + 2 * error)
        if stays is not None:
            # An exact gradient is redrawn whole. A rough one may be a texture, which must not be smoothed away.
            stays |= trusted & (gradient.noise > (2.1 if compressed else 0.7))
            return Fill(cv2.copyTo(picture, stays.view(np.uint8), drawn), error, is_plain=True)
    holes = wanted & ~known
    if not holes.any():
        return Fill(blend_holes(picture, known), np.zeros(known.shape, np.uint8))
    if patterns and (fill := _pattern(picture, known, trusted, holes, tolerance)):
        return fill
    if gradient:  # Objects such as confetti are scattered over the gradient. Only the gradient continues into a hole.
        colours = cv2.copyTo(picture, known.view(np.uint8), gradient.draw(*known.shape))
        snap_to_flat_colours(picture, known, wanted, colours)
        return Fill(colours, np.maximum(roughness(picture, known) // 2, EXACT + 1))
    colours = blend_holes(picture, known)
    if inpainter is not None:
        colours[holes] = _inpainted(inpainter, colours, holes)[holes]
    else:
        snap_to_flat_colours(picture, known, wanted, colours)
    return Fill(colours, roughness(picture, known))


def _unexplained(
    picture: np.ndarray, known: np.ndarray, trusted: np.ndarray, drawn: np.ndarray, tolerance: np.ndarray
) -> np.ndarray | None:
    """Return the mask of the known pixels to keep because a rule's drawing differs, or None if too many differ."""
    differs = known & (colour_distance(picture, drawn) > tolerance)
    if np.count_nonzero(differs & trusted) > 0.01 * np.count_nonzero(trusted):
        return None
    # An object that extends beyond the suspect zone is no trace of an upper layer, so it stays in the picture.
    return np.asarray(dilate(connected_to(differs, differs & trusted), 1) & known)


def _pattern(
    picture: np.ndarray, known: np.ndarray, trusted: np.ndarray, holes: np.ndarray, tolerance: int
) -> Fill | None:
    """Return the fill that continues a repeating pattern or rays, or None if the picture has neither."""
    drawn = continue_repeats(picture, trusted, holes | known)
    if drawn is None:
        drawn = continue_rays(picture, trusted)
    if drawn is None:
        return None
    checked = known & ~trusted
    noise = np.quantile(colour_distance(picture, drawn)[checked], 0.6) if checked.any() else 0
    # A repeat is rarely a whole number of pixels, so the copy's edges may be a little off.
    error = cv2.convertScaleAbs(local_range(drawn, 3), alpha=0.3, beta=float(noise))
    stays = trusted if noise < tolerance else known
    return Fill(cv2.copyTo(picture, stays.view(np.uint8), drawn), error)


def _inpainted(inpainter: Inpainter, picture: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Call the user's inpainter on copies of the arrays, and return its checked result."""
    result = np.asarray(inpainter(picture.copy(), holes.copy()))
    if result.shape != picture.shape or result.dtype != np.uint8:
        found = f"{result.dtype} {list(result.shape)}"
        raise UserError(f"the inpainter must return uint8 pixels {list(picture.shape)}, not {found}")
    return result
