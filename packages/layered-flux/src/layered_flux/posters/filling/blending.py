"""Inpainting a picture that follows no rule, such as a photograph or a drawing."""

import cv2
import numpy as np

from layered_flux.designs.pictures import size_of
from layered_flux.posters.image_ops import largest_channel, local_range, resize
from layered_flux.posters.masks import dilate, erode, sample_pixels
from layered_flux.posters.pyramid import push_pull

MAX_PIXELS = 2_000_000  # A blend has no detail, so a larger picture is blended at this size and then enlarged.
MAX_HOLES = 60  # Only the largest holes are snapped to flat colours.


def blend_holes(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return a picture with its `known` pixels interpolated smoothly over all the others."""
    if known.size <= MAX_PIXELS:
        return cv2.convertScaleAbs(push_pull(values.astype(np.float32), known))
    scale = (MAX_PIXELS / known.size) ** 0.5
    size = max(1, int(known.shape[1] * scale)), max(1, int(known.shape[0] * scale))
    pixels = cv2.cvtColor(values, cv2.COLOR_RGB2RGBA)
    small = resize(cv2.bitwise_and(pixels, pixels, mask=known.view(np.uint8)), size).astype(np.float32)
    colours = small[..., :3] * (255 / np.maximum(small[..., 3:], 1))
    filled = resize(cv2.convertScaleAbs(push_pull(colours, small[..., 3] > 40)), size_of(values))
    return cv2.copyTo(values, known.view(np.uint8), filled)


def roughness(picture: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return how much the known pixels near each place vary, uint8 [H, W]. That is about the error of a blend there."""
    size = max(1, known.shape[1] // 4), max(1, known.shape[0] // 4)
    inner = erode(known, 1)
    weight = cv2.blur(resize(inner.astype(np.float32), size), (3, 3))
    energy = cv2.blur(resize(np.square(local_range(picture, 3), dtype=np.float32) * inner, size), (3, 3))
    filled = push_pull(cv2.cvtColor(energy / np.maximum(weight, 1e-3), cv2.COLOR_GRAY2RGB), (weight * 3).clip(0, 1))
    return resize(cv2.convertScaleAbs(np.sqrt(filled[..., 0].clip(0))), size_of(picture))


def _palette(colours: np.ndarray) -> np.ndarray | None:
    """Return up to six flat colours [K, 3] that nine in ten of `colours` [N, 3] have, or None if there are no such."""
    palette: list[np.ndarray] = []
    remaining = colours.astype(np.int16)
    while len(remaining) > 0.1 * len(colours):
        codes = (remaining // 4) @ np.array([4096, 64, 1])  # Each colour's bin in a 64 × 64 × 64 histogram.
        colour = np.median(remaining[codes == np.bincount(codes).argmax()], 0)
        is_near = largest_channel(np.abs(remaining - colour)) <= 3
        if len(palette) == 6 or is_near.sum() < 0.03 * len(colours):
            return None
        palette.append(colour)
        remaining = remaining[~is_near]
    return np.array(palette, np.uint8)


def snap_to_flat_colours(picture: np.ndarray, known: np.ndarray, wanted: np.ndarray, filled: np.ndarray) -> None:
    """Redraw those holes of `filled` that lie among a few flat colours, so that edges stay sharp through them."""
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(dilate(wanted & ~known, 5).view(np.uint8))
    for label in np.argsort(-boxes[1:, cv2.CC_STAT_AREA])[:MAX_HOLES] + 1:
        x, y, width, height, _ = boxes[label]
        place = slice(y, y + height), slice(x, x + width)
        component = labels[place] == label
        ring, hole = component & known[place], component & ~known[place]
        palette = _palette(picture[place][sample_pixels(ring, 2000)]) if ring.any() else None
        if palette is None:
            continue
        distances = [largest_channel(np.abs(picture[place] - colour.astype(np.int16))) for colour in palette]
        # The erosion drops thin lines, which are not areas that continue under the hole.
        members = [erode((distance <= 3) & ring, 1) for distance in distances]
        if len(members) == 1:
            filled[place][hole] = palette[0]
            continue
        # Each colour's mask is interpolated into the hole, and each pixel takes the colour with the largest share.
        voters = np.any(members, 0)
        best, nearest = np.zeros((2, *hole.shape), np.uint8)
        for index, member in enumerate(members):
            share = blend_holes(cv2.cvtColor(member * np.uint8(255), cv2.COLOR_GRAY2RGB), voters)[..., 0]
            nearest[share > best] = index
            best = np.maximum(best, share)
        filled[place][hole] = cv2.GaussianBlur(palette[nearest], (0, 0), 0.5)[hole]
