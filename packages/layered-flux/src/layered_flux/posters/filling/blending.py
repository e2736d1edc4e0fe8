"""Filling holes in a picture that follows no rule, such as a photograph or a drawing."""

import cv2
import numpy as np

from layered_flux.designs.pictures import size_of
from layered_flux.posters.masks import grown, sample, shrunk
from layered_flux.posters.pyramid import push_pull
from layered_flux.posters.views import largest_channel, resize

MOST_PIXELS = 2_000_000  # A blend has no detail, so that of a larger picture is made at this size.


def spread(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Interpolate the `known` pixels of uint8 [H, W, 3] smoothly over all the others."""
    if known.size <= MOST_PIXELS:
        return cv2.convertScaleAbs(push_pull(values.astype(np.float32), known))
    scale = (MOST_PIXELS / known.size) ** 0.5
    size = max(1, int(known.shape[1] * scale)), max(1, int(known.shape[0] * scale))
    pixels = cv2.cvtColor(values, cv2.COLOR_RGB2RGBA)
    small = resize(cv2.bitwise_and(pixels, pixels, mask=known.view(np.uint8)), size).astype(np.float32)
    colours = small[..., :3] * (255 / np.maximum(small[..., 3:], 1))
    filled = resize(cv2.convertScaleAbs(push_pull(colours, small[..., 3] > 40)), size_of(values))
    return cv2.copyTo(values, known.view(np.uint8), filled)


def roughness(picture: np.ndarray, known: np.ndarray) -> np.ndarray:
    """How much the known pixels near each place vary, which is about how wrong a blend is there; uint8 [H, W]."""
    steps = cv2.morphologyEx(picture, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    size = max(1, known.shape[1] // 4), max(1, known.shape[0] // 4)
    weight = resize((~grown(~known, 1)).astype(np.float32), size)
    energy = resize(np.square(largest_channel(steps), dtype=np.float32) * ~grown(~known, 1), size)
    energy, weight = cv2.blur(energy, (3, 3)), cv2.blur(weight, (3, 3))
    filled = push_pull(cv2.cvtColor(energy / np.maximum(weight, 1e-3), cv2.COLOR_GRAY2RGB), (weight * 3).clip(0, 1))
    return resize(cv2.convertScaleAbs(np.sqrt(filled[..., 0].clip(0))), size_of(picture))


def _palette(colours: np.ndarray) -> np.ndarray | None:
    """Return the few flat colours [K, 3] that nine in ten of `colours` [N, 3] have, if there are such."""
    palette: list[np.ndarray] = []
    left = colours.astype(np.int16)
    while len(left) > 0.1 * len(colours):
        codes = (left // 4) @ np.array([4096, 64, 1])
        colour = np.median(left[codes == np.bincount(codes).argmax()], 0)
        is_near = largest_channel(np.abs(left - colour)) <= 3
        if len(palette) == 6 or is_near.sum() < 0.03 * len(colours):
            return None
        palette.append(colour)
        left = left[~is_near]
    return np.array(palette, np.uint8)


def snap_to_flat_colours(picture: np.ndarray, known: np.ndarray, wanted: np.ndarray, filled: np.ndarray) -> None:
    """Redraw those holes of `filled` that lie among a few flat colours, so that edges stay sharp through them."""
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(grown(wanted & ~known, 5).view(np.uint8))
    for label in np.argsort(-boxes[1:, 4])[:60] + 1:
        x, y, width, height, _ = boxes[label]
        place = slice(y, y + height), slice(x, x + width)
        ring, hole = (labels[place] == label) & known[place], (labels[place] == label) & ~known[place]
        if not ring.any() or (palette := _palette(picture[place][sample(ring, 2000)])) is None:
            continue
        distances = [largest_channel(np.abs(picture[place] - colour.astype(np.int16))) for colour in palette]
        # A thin line beside a hole is no area that goes on under it.
        members = [shrunk((distance <= 3) & ring, 1) for distance in distances]
        if len(members) == 1:
            filled[place][hole] = palette[0]
            continue
        voters, best, nearest = np.any(members, 0), np.zeros(hole.shape, np.uint8), np.zeros(hole.shape, np.uint8)
        for index, member in enumerate(members):
            share = spread(cv2.cvtColor(member * np.uint8(255), cv2.COLOR_GRAY2RGB), voters)[..., 0]
            nearest[share > best] = index
            best = np.maximum(best, share)
        filled[place][hole] = cv2.GaussianBlur(palette[nearest], (0, 0), 0.5)[hole]
