"""Random colours, gradients and patterns. Pictures are uint8 [H, W, 3], and colours are float [3] up to 255."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from layered_flux.designs.boxes import Size

LUMA = np.array([0.3, 0.59, 0.11])


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def random_colour(rng: Generator) -> np.ndarray:
    """Return a colour as designers use them: often nearly white or nearly black, else vivid, pale or deep."""
    saturation, value = [
        (rng.uniform(0, 0.12) * rng.integers(2), min(1.0, rng.uniform(0.9, 1.08))),
        (rng.uniform(0, 0.7), max(0.0, rng.uniform(-0.08, 0.25))),
        (rng.uniform(0.55, 1), rng.uniform(0.7, 1)),
        (rng.uniform(0.1, 0.45), rng.uniform(0.8, 1)),
        (rng.uniform(0.3, 1), rng.uniform(0.2, 0.65)),
        (rng.random(), rng.random()),
    ][rng.integers(6)]
    return np.array([round(255 * x) for x in colorsys.hsv_to_rgb(rng.random(), saturation, value)], float)


def shade_of(rng: Generator, colour: np.ndarray) -> np.ndarray:
    """Return a related colour: the given one, mixed with white, black or any other."""
    other = [np.zeros(3), np.full(3, 255.0), random_colour(rng)][rng.integers(3)]
    return np.asarray(colour + (other - colour) * rng.uniform(0.08, 0.6))


class Palette:
    """The few colours of one poster, so that different layers often share one."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.colours = [random_colour(rng) for _ in range(rng.integers(3, 7))]

    def pick(self) -> np.ndarray:
        """Return one of the palette's colours at random."""
        return self.colours[self.rng.integers(len(self.colours))]

    def against(self, behind: np.ndarray, contrast: float) -> np.ndarray:
        """Return a colour that differs from `behind` by at least `contrast`, mostly in brightness."""
        for attempt in range(30):
            colour = self.pick() if attempt < 6 else random_colour(self.rng)
            if abs((colour - behind) @ LUMA) + 0.2 * np.abs(colour - behind).max() >= contrast:
                return colour
        return np.full(3, 255.0 * (behind @ LUMA < 128))


def flat(colour: np.ndarray, size: Size) -> np.ndarray:
    """Return a picture in one colour."""
    row = np.tile(colour.astype(np.uint8), (1, size[0], 1))
    return np.repeat(row, size[1], 0)


def blend(weight: np.ndarray, colours: list[np.ndarray]) -> np.ndarray:
    """Return the picture that maps uint8 weights [H, W] to colours, through evenly spaced stops."""
    stops = np.linspace(0, 255, len(colours))
    table = np.stack([np.interp(np.arange(256), stops, channel) for channel in np.transpose(colours)], -1)
    return cv2.applyColorMap(weight, table.round().astype(np.uint8)[:, None])


def _axes(size: Size, angle: float, origin: tuple[float, float] = (0, 0)) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's coordinates [H, W] along two axes that are rotated by `angle` about `origin`."""
    x = np.arange(size[0], dtype=np.float32) - np.float32(origin[0])
    y = np.arange(size[1], dtype=np.float32)[:, None] - np.float32(origin[1])
    cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def _angle(rng: Generator) -> float:
    """Return a random angle, which is usually a multiple of 45°."""
    return float(rng.integers(8) * np.pi / 4 if rng.random() < 0.7 else rng.uniform(0, 2 * np.pi))


def gradient(rng: Generator, colour: np.ndarray, size: Size) -> np.ndarray:
    """Return a linear or radial gradient from `colour`, with two or three stops."""
    colours = [colour, shade_of(rng, colour) if rng.random() < 0.75 else random_colour(rng)]
    if rng.random() < 0.25:
        colours.append(shade_of(rng, colours[rng.integers(2)]))
    small = min(size[0], 64), min(size[1], 64)
    along, across = _axes(small, _angle(rng), (small[0] * rng.uniform(0.2, 0.8), small[1] * rng.uniform(0.2, 0.8)))
    ramp = np.hypot(along, across) if rng.random() < 0.3 else along
    ramp = (ramp - ramp.min()) / max(float(np.ptp(ramp)), 1e-6)
    return blend(cv2.convertScaleAbs(cv2.resize(ramp, size), alpha=255), colours)


def pattern(rng: Generator, colour: np.ndarray, size: Size) -> np.ndarray:
    """Return stripes, waves, dots, checks, a grid, rays, rings, zigzags or scattered spots on `colour`."""
    period = log_uniform(rng, 10, 110)
    origin = size[0] * rng.uniform(0.1, 0.9), size[1] * rng.uniform(0.1, 0.9)
    u, v = _axes(size, _angle(rng), origin)
    width = period * rng.uniform(0.06, 0.3)

    def to_line(position: np.ndarray) -> np.ndarray:
        """Return the distance to the nearest multiple of the period."""
        return np.asarray(np.abs(position - period * np.rint(position / period)))

    # Each case gives the signed distance in pixels to the edge of the motif, which makes the edge smooth.
    match rng.integers(9):
        case 0:  # Stripes.
            inside = width - to_line(u)
        case 1:  # Waves.
            inside = width / 2 - to_line(u + period * rng.uniform(0.1, 0.4) * np.sin(v * rng.uniform(3, 7) / period))
        case 2:  # Dots.
            inside = width - np.hypot(to_line(u), to_line(v))
        case 3:  # Checks.
            inside = np.sin(u * (np.pi / period)) * np.sin(v * (np.pi / period)) * period
        case 4:  # A grid.
            inside = width / 4 - np.minimum(to_line(u), to_line(v))
        case 5:  # Rays.
            rays = int(rng.integers(6, 24))
            inside = np.sin(np.arctan2(u, v) * rays) * np.hypot(u, v) / rays
        case 6:  # Rings or zigzags.
            inside = width - to_line(np.hypot(u, v) if rng.random() < 0.5 else u + to_line(v))
        case _:
            return _spots(rng, colour, size)
    other = shade_of(rng, colour) if rng.random() < 0.85 else random_colour(rng)
    return blend(cv2.convertScaleAbs((inside + 0.5).clip(0, 1), alpha=255), [colour, other])


def _spots(rng: Generator, colour: np.ndarray, size: Size) -> np.ndarray:
    """Return discs of random sizes, scattered over `colour`."""
    picture, radius = flat(colour, size), log_uniform(rng, 2, 14)
    colours = [shade_of(rng, colour).tolist() for _ in range(rng.integers(1, 4))]
    for x, y, scale, which in rng.random((rng.integers(30, 200), 4)):
        centre, chosen = (int(x * size[0]), int(y * size[1])), colours[int(which * len(colours))]
        cv2.circle(picture, centre, int(radius * (0.5 + scale)), chosen, -1, cv2.LINE_AA)
    return picture


def clouds(rng: Generator, size: Size) -> np.ndarray:
    """Return coloured fractal noise, which stands in for a photograph where there are none."""
    small = min(size[0], 256), min(size[1], 256)
    field, roughness = np.zeros(small[::-1], np.float32), rng.uniform(0.45, 0.85)
    for octave in range(6):
        noise = rng.standard_normal((3 << octave, 3 << octave), np.float32)
        field += roughness**octave * cv2.resize(noise, small, interpolation=cv2.INTER_CUBIC)
    weight = cv2.convertScaleAbs((field * 50 + 128).clip(0, 255))
    return blend(cv2.resize(weight, size), [random_colour(rng) for _ in range(rng.integers(3, 7))])
