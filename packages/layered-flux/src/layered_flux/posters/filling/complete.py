"""Choosing the fill for a background or for a layer."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.posters.filling.blending import roughness, snap_to_flat_colours, spread
from layered_flux.posters.filling.gradients import fit_gradient
from layered_flux.posters.filling.patterns import continue_rays, continue_repeats
from layered_flux.posters.masks import connected_to, grown, sample
from layered_flux.posters.views import largest_channel, local_range
from trainkeel.errors import UserError

EXACT = 3  # A fill whose error, of 255, is at most this tells what differs from it.
Inpainter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From uint8 [H, W, 3] and the bool mask of its holes.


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
    """Fill in a picture.

    Args:
        picture: uint8 [H, W, 3].
        known: The pixels that show it. The masks are bool [H, W].
        wanted: The pixels to fill in. Those that are neither known nor wanted get any colour.
        suspect: Known pixels beside an upper layer, which may hold a missed part of it, its shadow or JPEG's ringing.
            If a rule explains the rest of the picture, they are drawn by that rule too.
        compressed: Whether the picture has been through JPEG.
        patterns: Whether to look for repeats and rays.
        inpainter: Fills what no rule explains, in place of a smooth blend.
    """
    if not known.any():
        colour = np.median(picture[sample(wanted, 2000)], 0) if wanted.any() else np.zeros(3)
        return Fill(np.tile(colour.astype(np.uint8), (*known.shape, 1)), np.full(known.shape, 255, np.uint8))
    trusted = known & ~suspect
    if np.count_nonzero(trusted) < 0.1 * np.count_nonzero(known):
        trusted = known
    tolerance = 24 if compressed else 6
    if gradient := fit_gradient(picture, trusted):
        drawn, error = gradient.draw(*known.shape), np.full(known.shape, round(gradient.noise), np.uint8)
        stays = _unexplained(picture, known, trusted, drawn, tolerance + 2 * error)
        if stays is not None:
            # An exact gradient is redrawn whole. A rough one may be a texture, which must not be smoothed away.
            stays |= trusted & (gradient.noise > (2.1 if compressed else 0.7))
            return Fill(cv2.copyTo(picture, stays.view(np.uint8), drawn), error, True)
    holes = wanted & ~known
    if not holes.any():
        return Fill(spread(picture, known), np.zeros(known.shape, np.uint8))
    if patterns and (fill := _pattern(picture, known, trusted, holes, tolerance)):
        return fill
    if gradient:  # Scattered things lie on it, such as confetti. They end at a hole, and the gradient goes on.
        colours = cv2.copyTo(picture, known.view(np.uint8), gradient.draw(*known.shape))
        snap_to_flat_colours(picture, known, wanted, colours)
        return Fill(colours, np.maximum(roughness(picture, known) // 2, EXACT + 1))
    colours = spread(picture, known)
    if inpainter is not None:
        colours[holes] = _inpainted(inpainter, colours, holes)[holes]
    else:
        snap_to_flat_colours(picture, known, wanted, colours)
    return Fill(colours, roughness(picture, known))


def _unexplained(
    picture: np.ndarray, known: np.ndarray, trusted: np.ndarray, drawn: np.ndarray, tolerance: np.ndarray
) -> np.ndarray | None:
    """Return the known pixels that must stay although a rule has `drawn` others, or None if there are too many."""
    differs = known & (largest_channel(cv2.absdiff(picture, drawn)) > tolerance)
    if np.count_nonzero(differs & trusted) > 0.01 * np.count_nonzero(trusted):
        return None
    # Whatever reaches in from outside the suspect zone has no box of its own.
    return np.asarray(grown(connected_to(differs, differs & trusted), 1) & known)


def _pattern(
    picture: np.ndarray, known: np.ndarray, trusted: np.ndarray, holes: np.ndarray, tolerance: int
) -> Fill | None:
    drawn = continue_repeats(picture, trusted, holes | known)
    if (drawn := continue_rays(picture, trusted) if drawn is None else drawn) is None:
        return None
    checked = known & ~trusted
    noise = np.quantile(largest_channel(cv2.absdiff(picture, drawn))[checked], 0.6) if checked.any() else 0
    # A repeat is rarely a whole number of pixels, so the copy's edges may be a little off.
    edges = local_range(drawn, 3)
    error = cv2.convertScaleAbs(edges, alpha=0.3, beta=float(noise))
    stays = trusted if noise < tolerance else known
    return Fill(cv2.copyTo(picture, stays.view(np.uint8), drawn), error)


def _inpainted(inpainter: Inpainter, picture: np.ndarray, holes: np.ndarray) -> np.ndarray:
    result = np.asarray(inpainter(picture.copy(), holes.copy()))
    if result.shape != picture.shape or result.dtype != np.uint8:
        found = f"{result.dtype} {list(result.shape)}"
        raise UserError(f"the inpainter must return uint8 pixels {list(picture.shape)}, not {found}")
    return result
