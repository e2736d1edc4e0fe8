"""Finding the flat colours of a layer and the gradient of a background, and checking that they reproduce it."""

from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.svg.curves import Segment, polygon_of
from layered_flux.svg.outlines import trace
from layered_flux.svg.raster import coverage_of

# A drawing is compared with a layer's premultiplied RGBA in [0, 1]. Blurring the difference removes noise and the small
# errors along edges, so what is left shows a gradient, a shadow or a lost detail.
MAX_ERROR = 0.05  # The limit on the RMS difference.
MAX_BLURRED_ERROR = 0.02  # The limit on the RMS of the blurred difference.
MAX_LOCAL_ERROR = 0.2  # The limit on any pixel of the blurred difference.
TRACING_SLACK = 1.75  # Those limits are for the flat colours alone. With traced outlines they are this much wider.
BLUR = 1.5  # The blur's standard deviation, in pixels.
MAX_SOFT_SHARE = 0.02  # This share of a layer's pixels may be translucent although far from any outline.
MAX_EDGE_PIXELS = 500_000  # More would be a texture, for which paths are slower and larger than an image.
# A background's limits are in levels of 255. They are stricter, since a background covers the whole picture.
MAX_BACKGROUND_ERROR, MAX_LOCAL_BACKGROUND_ERROR = 2.5, 12
STOPS = (2, 3, 5, 9, 17)  # The numbers of a gradient's colour stops that are tried, in turn.
SAMPLES = 2**16  # Colours are estimated from about this many pixels.
TABLE_LENGTH = 2**14  # The length of the lookup table from which a gradient is rendered.


class Fill(NamedTuple):
    """Outlines that are filled with one colour, RGB in 0 to 255."""

    outlines: list[list[Segment]]
    colour: np.ndarray


class Drawing(NamedTuple):
    """A layer as vector paths.

    Attributes:
        fills: The filled outlines, from the bottom up.
        opacity: The opacity of all the fills as one group.
        error: The squared difference from the layer, summed over its pixels.
    """

    fills: list[Fill]
    opacity: float
    error: float


class Gradient(NamedTuple):
    """Evenly spaced colours [N, 3], in 0 to 255, from the point `start` to `end`. One colour is a flat fill."""

    colours: np.ndarray
    start: np.ndarray
    end: np.ndarray


def as_drawing(pixels: np.ndarray) -> Drawing | None:
    """Return paths that reproduce RGBA pixels with one flat colour or two, as in outlined text, or else None."""
    alpha = pixels[..., 3]
    if not alpha.any():
        return Drawing([], 1.0, 0.0)
    opacity = _opacity(alpha)
    coverage = (alpha / np.float32(255 * opacity)).clip(0, 1)
    wanted = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGBA2mRGBA) / np.float32(255)  # Premultiplied.
    for separate in (_one_colour, _two_colours):
        colours, coverages = separate(pixels, coverage)
        if not all(map(_has_crisp_edges, coverages)):  # It is a shadow or a gradient.
            return None
        # Tracing is the slow part, so first see whether perfect outlines would do.
        if _error(_painted(colours, coverages, opacity), wanted, 1) is not None:
            traced = [trace(part) for part in coverages]
            drawn = [coverage_of([polygon_of(outline) for outline in part], alpha.shape) for part in traced]
            error = _error(_painted(colours, drawn, opacity), wanted, TRACING_SLACK)
            return None if error is None else Drawing(list(map(Fill, traced, colours)), opacity, error)
    return None


def _opacity(alpha: np.ndarray) -> float:
    """Return the opacity of a layer's interior. Thin strokes have no interior, and are measured where strongest."""
    solid = alpha > alpha.max() // 2
    inside = alpha[cv2.erode(solid.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0]
    enough = len(inside) > 0.1 * np.count_nonzero(solid)
    level = float(np.median(inside) if enough else np.quantile(alpha[alpha > 0], 0.995))
    return 1.0 if level >= 250 else level / 255


def _has_crisp_edges(coverage: np.ndarray) -> bool:
    """Return whether a coverage is translucent only along its outlines, and those are short enough to trace."""
    inside, square = (coverage > 0.5).astype(np.uint8), np.ones((5, 5), np.uint8)
    near_edge = cv2.morphologyEx(inside, cv2.MORPH_GRADIENT, square) > 0
    # A hairline is faint too, but unlike a shadow it has clear pixels close by.
    soft = np.count_nonzero((cv2.erode(coverage, square) > 0.1) & (coverage < 0.8) & ~near_edge)
    return bool(soft <= MAX_SOFT_SHARE * inside.sum() and np.count_nonzero(near_edge) <= 4 * MAX_EDGE_PIXELS)


def _solid_colours(pixels: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Return a sample [N, 3] of the colours of the pixels that are fully covered."""
    places = np.flatnonzero(coverage >= 0.9 * coverage.max())
    rows, columns = np.divmod(places[:: 1 + len(places) // SAMPLES], coverage.shape[1])
    return np.asarray(pixels[rows, columns, :3], np.float32)


def _one_colour(pixels: np.ndarray, coverage: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the layer's median colour and its coverage, in the form of `_two_colours`."""
    return [np.median(_solid_colours(pixels, coverage), 0)], [coverage]


def _two_colours(pixels: np.ndarray, coverage: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return two colours and their coverages. The one along the layer's edge lies beneath, and fills all of it."""
    solid = _solid_colours(pixels, coverage)
    channel = solid[:, solid.std(0).argmax()]
    middle = np.mean(np.quantile(channel, [0.01, 0.99]))
    lower, upper = (np.median(solid[side], 0) for side in (channel <= middle, channel >= middle))
    # Each pixel is taken for a mix of the two colours, and this is the share of the upper one.
    share = ((pixels[..., :3] - lower) @ (upper - lower) / max(np.square(upper - lower).sum(), 1)).clip(0, 1)
    inside = np.pad(coverage > 0.5, 1).astype(np.uint8)
    rim = (inside > cv2.erode(inside, np.ones((3, 3), np.uint8)))[1:-1, 1:-1]
    if share[rim].sum() > rim.sum() / 2:
        lower, upper, share = upper, lower, 1 - share
    return [lower, upper], [coverage, coverage * share]


def _painted(colours: list[np.ndarray], coverages: list[np.ndarray], opacity: float) -> np.ndarray:
    """Return the composite of flat colours with these coverages, as premultiplied RGBA [H, W, 4] in [0, 1]."""
    shares: list[np.ndarray] = []  # How much of each colour shows in each pixel.
    for coverage in coverages:
        shares = [*(share * (1 - coverage) for share in shares), coverage]
    paints = np.array([np.append(colour / 255, 1) * opacity for colour in colours])
    return cv2.transform(np.dstack(shares), paints.T)


def _error(painted: np.ndarray, wanted: np.ndarray, slack: float) -> float | None:
    """Return the summed squared error of the worst channel, or None if it exceeds `slack` times any of the limits.

    `painted` is overwritten, to save memory.
    """
    # A faint layer is held to the same share of its own strength.
    strength = max(float(wanted[..., 3].max()), 0.25)
    near = cv2.dilate((wanted[..., 3] > 0.02 * strength).astype(np.uint8), np.ones((3, 3), np.uint8))
    values = 4 * max(int(np.count_nonzero(near)), 1)
    difference = np.subtract(painted, wanted, out=painted)
    if cv2.norm(difference) / np.sqrt(values) > MAX_ERROR * slack * strength:
        return None
    error = float(np.einsum("hwc,hwc->c", difference, difference).max())
    blurred = cv2.GaussianBlur(difference, (0, 0), BLUR, dst=difference)
    is_even = cv2.norm(blurred) / np.sqrt(values) <= MAX_BLURRED_ERROR * slack * strength
    return error if is_even and cv2.norm(blurred, cv2.NORM_INF) <= MAX_LOCAL_ERROR * slack * strength else None


def as_gradient(pixels: np.ndarray) -> Gradient | None:
    """Return the flat colour or the linear gradient that reproduces an opaque RGBA background, or else None."""
    if pixels[..., 3].min() < 255:
        return None
    height, width = pixels.shape[:2]
    stride = 1 + int(np.sqrt(height * width / SAMPLES))
    rows, columns = np.mgrid[:height:stride, :width:stride].reshape(2, -1)
    places, colours = np.stack([columns, rows], 1) + 0.5, pixels[rows, columns, :3].astype(float)
    flat = Gradient(np.median(colours, 0)[None], np.zeros(2), np.ones(2))
    if np.abs(colours - flat.colours).mean() < 0.5 and _reproduces(flat, pixels):
        return flat

    # The colours change fastest along the gradient.
    slopes = np.linalg.lstsq(places - places.mean(0), colours - colours.mean(0), rcond=None)[0]
    direction = np.linalg.svd(slopes)[0][:, 0]
    reach = np.array([[0, 0], [width, 0], [0, height], [width, height]]) @ direction
    times = (places @ direction - reach.min()) / np.ptp(reach)
    for count in STOPS:
        weights = (1 - np.abs(times[:, None] * (count - 1) - np.arange(count))).clip(0)  # Of each stop, [N, count].
        stops = np.linalg.lstsq(weights, colours, rcond=None)[0].clip(0, 255).round()
        error = np.sqrt(np.square(weights @ stops - colours).mean())
        if error <= (MAX_BACKGROUND_ERROR if count == STOPS[-1] else 1):
            gradient = Gradient(stops, direction * reach.min(), direction * reach.max())
            if np.ptp(stops, axis=0).max() <= 2 and _reproduces(flat, pixels):  # Only noise made it differ.
                return flat
            return gradient if _reproduces(gradient, pixels) else None
    return None


def _reproduces(gradient: Gradient, pixels: np.ndarray) -> bool:
    """Return whether a gradient reproduces a background's pixels within the limits."""
    height, width = pixels.shape[:2]
    axis = (gradient.end - gradient.start) / np.square(gradient.end - gradient.start).sum()
    across = ((np.arange(width) + 0.5 - gradient.start[0]) * axis[0]).astype(np.float32)
    down = ((np.arange(height) + 0.5 - gradient.start[1]) * axis[1]).astype(np.float32)
    # Looking a colour up in a table is many times quicker than interpolating it for each pixel.
    entries = ((across + down[:, None]).clip(0, 1) * (TABLE_LENGTH - 1) + 0.5).astype(np.uint16)
    times, offsets = np.linspace(0, 1, TABLE_LENGTH), np.linspace(0, 1, len(gradient.colours))
    for channel in range(3):
        table = np.interp(times, offsets, gradient.colours[:, channel]).astype(np.float32)
        difference = table[entries] - pixels[..., channel]
        if cv2.norm(difference) / np.sqrt(difference.size) > MAX_BACKGROUND_ERROR:
            return False
        if cv2.norm(cv2.GaussianBlur(difference, (0, 0), BLUR), cv2.NORM_INF) > MAX_LOCAL_BACKGROUND_ERROR:
            return False
    return True
