"""Fitting the fills that design programs offer: a flat colour, and linear and radial gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from layered_flux.posters.image_ops import colour_distance, largest_channel
from layered_flux.posters.masks import sample_pixels

# A field maps points to their position along a gradient. Their x and y are in units of the picture's longer side.
Field = Callable[[np.ndarray, np.ndarray], np.ndarray]
SAMPLES = 1500  # A gradient is fitted to at most this many pixels.
STOPS = 13  # The number of colour stops of a gradient that two stops do not describe.
MAX_NOISE = 3.0  # A fit may be off by this many levels, which is what JPEG adds to a smooth area.


class Gradient(NamedTuple):
    """Colours as a piecewise linear function of one coordinate, with evenly spaced stops.

    Attributes:
        noise: The error, in levels, that 80% of the known pixels stay below.
    """

    coordinate: Field
    stops: np.ndarray  # [S]
    colours: np.ndarray  # [S, 3]
    noise: float

    @property
    def is_flat(self) -> bool:
        return len(self.stops) == 1

    def distance_to(self, picture: np.ndarray) -> np.ndarray:
        """Return how far each pixel of a picture is from the gradient's colour there, uint8 [H, W]."""
        return colour_distance(picture, self.draw(*picture.shape[:2]))

    def draw(self, height: int, width: int) -> np.ndarray:
        """Return the gradient as a picture, uint8 [height, width, 3]."""
        if self.is_flat:
            return np.repeat(np.tile(self.colours.round().astype(np.uint8), (1, width, 1)), height, 0)
        x, y = (np.arange(length, dtype=np.float32) / max(height, width) for length in (width, height))
        along = (self.coordinate(x, y[:, None]) - self.stops[0]) / (self.stops[-1] - self.stops[0])
        # The lookup table reaches past both ends, since a hidden part may lie beyond all that is known.
        table = _basis(np.linspace(-0.5, 1.5, 4096), len(self.stops)) @ self.colours
        rows = ((along + 0.5) * (4095 / 2) + 0.5).clip(0, 4095).astype(np.uint16)
        return np.asarray(table.round().clip(0, 255).astype(np.uint8).take(rows, 0))


def _basis(along: np.ndarray, stops: int) -> np.ndarray:
    """Return the linear interpolation weights [N, stops] of positions from 0 to 1. Others are extrapolated."""
    position = along * (stops - 1)
    lower = np.floor(position).clip(0, stops - 2).astype(int)
    basis, rows = np.zeros((len(along), stops)), np.arange(len(along))
    basis[rows, lower] = lower + 1 - position
    basis[rows, lower + 1] = position - lower
    return basis


class _Samples:
    """A sample of a picture's known pixels, with a weight for each that a robust fit adjusts."""

    def __init__(self, picture: np.ndarray, known: np.ndarray) -> None:
        rows, columns = sample_pixels(known, SAMPLES)
        self.x, self.y = columns / max(known.shape), rows / max(known.shape)
        self.colours = picture[rows, columns].astype(float)
        self.weight = np.ones((len(rows), 1))

    def solve(self, coordinate: Field, stops: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the stops' positions [S], their least-squares colours [S, 3], and the residuals [N, 3]."""
        along = coordinate(self.x, self.y)
        low, high = along.min(), along.max() + 1e-6
        basis = _basis((along - low) / (high - low), stops)
        bend = np.diff(np.eye(stops), 2, axis=0)  # Penalising bends lets a stop without samples follow its neighbours.
        gram = basis.T @ (basis * self.weight) + 0.3 * bend.T @ bend + 1e-9 * np.eye(stops)
        colours = np.linalg.solve(gram, basis.T @ (self.colours * self.weight))
        return np.linspace(low, high, stops), colours, self.colours - basis @ colours

    def fit(self, family: Callable[[np.ndarray], Field], start: np.ndarray, stops: int) -> Gradient:
        """Return the best gradient of a family, by iteratively reweighted least squares from the parameters `start`."""
        self.weight = np.ones_like(self.weight)

        def errors(parameters: np.ndarray) -> np.ndarray:
            return np.asarray(self.solve(family(parameters), stops)[2] * np.sqrt(self.weight)).ravel()

        for _ in range(3):
            # A step that gains less than a thousandth of the cost is lost when the colours are rounded to bytes.
            start = least_squares(errors, start, ftol=1e-3, max_nfev=5, method="trf").x
            positions, colours, residuals = self.solve(family(start), stops)
            size = largest_channel(np.abs(residuals))
            self.weight = 1 / (1 + (size[:, None] / (2 * np.median(size) + 0.5)) ** 4)
        return Gradient(family(start), positions, colours, float(np.quantile(size, 0.8)))


def _linear(parameters: np.ndarray) -> Field:
    """Return the field of a linear gradient. Its one parameter is its angle."""
    cos, sin = float(np.cos(parameters[0])), float(np.sin(parameters[0]))
    return lambda x, y: x * cos + y * sin


def _radial(parameters: np.ndarray) -> Field:
    """Return the field of a radial gradient. Its parameters are its centre and the log of its aspect."""
    across, down, stretch = float(parameters[0]), float(parameters[1]), float(np.exp(parameters[2].clip(-3, 3)))
    return lambda x, y: np.hypot(x - across, (y - down) * stretch)


def _candidates(samples: _Samples) -> Iterator[Gradient]:
    """Yield ever more complex fits: a flat colour, linear gradients of two and of many stops, and a radial one."""
    colour = np.median(samples.colours, 0)
    residuals = samples.colours - colour
    yield Gradient(np.add, np.zeros(1), colour[None], float(np.quantile(largest_channel(np.abs(residuals)), 0.8)))
    if len(residuals) < 100:
        return
    x, y = samples.x, samples.y
    shade = residuals @ np.linalg.eigh(residuals.T @ residuals)[1][:, -1]  # The colours' first principal component.
    terms = np.stack([x**i * y**j for i in range(5) for j in range(5 - i)], 1)
    if np.median(np.abs(shade - terms @ np.linalg.lstsq(terms, shade)[0])) > 3 * MAX_NOISE:
        return  # Not even a quartic polynomial fits, so the slower fits below would fail.
    slope = np.linalg.lstsq(np.stack([x, y, x**0], 1), shade)[0]
    for stops in (2, STOPS):
        yield samples.fit(_linear, np.arctan2(slope[1:2], slope[:1]), stops)
    # The vertex of a fitted paraboloid is the first guess at the centre.
    bowl = np.linalg.lstsq(np.stack([x, y, x * x + y * y, x**0], 1), shade)[0]
    centre = (-bowl[:2] / (2 * bowl[2] + 1e-12)).clip(-1, 2)
    yield samples.fit(_radial, np.append(centre, 0.0), STOPS)


def fit_gradient(picture: np.ndarray, known: np.ndarray) -> Gradient | None:
    """Return the simplest fill that explains most of the `known` pixels of uint8 [H, W, 3], or None if none does."""
    best = None
    for candidate in _candidates(_Samples(picture, known)):
        if best is None or candidate.noise < 0.7 * best.noise:
            best = candidate
        if best.noise < 0.7:  # As good as rounding to bytes allows.
            break
    return best if best is not None and best.noise <= MAX_NOISE else None
