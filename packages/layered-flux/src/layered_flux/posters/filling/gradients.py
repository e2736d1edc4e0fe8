"""Fitting the fills that design programs offer: a flat colour, and linear and radial gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from layered_flux.posters.masks import sample
from layered_flux.posters.views import largest_channel

Field = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From x and y, in longer sides, to a value for each.
SAMPLES, STOPS = 1500, 13
MOST_NOISE = 3.0  # Of 255: what JPEG adds to a smooth area.


class Gradient(NamedTuple):
    """Colours as a function of one coordinate, which is linear between evenly spaced stops.

    Attributes:
        noise: The error, of 255, that 80% of the known pixels stay below.
    """

    coordinate: Field
    stops: np.ndarray  # [S]
    colours: np.ndarray  # [S, 3]
    noise: float

    def draw(self, height: int, width: int) -> np.ndarray:
        """uint8 [height, width, 3]."""
        if len(self.stops) == 1:
            return np.repeat(np.tile(self.colours.round().astype(np.uint8), (1, width, 1)), height, 0)
        x, y = (np.arange(length, dtype=np.float32) / max(height, width) for length in (width, height))
        along = (self.coordinate(x, y[:, None]) - self.stops[0]) / (self.stops[-1] - self.stops[0])
        # The table reaches past both ends, since a hidden part may lie beyond all that is known.
        table = _basis(np.linspace(-0.5, 1.5, 4096), len(self.stops)) @ self.colours
        rows = ((along + 0.5) * (4095 / 2) + 0.5).clip(0, 4095).astype(np.uint16)
        return np.asarray(table.round().clip(0, 255).astype(np.uint8).take(rows, 0))


def _basis(along: np.ndarray, stops: int) -> np.ndarray:
    """[N, stops]: each point's weights of the two stops around it, for `along` from 0 to 1, extrapolated beyond."""
    position = along * (stops - 1)
    left = np.floor(position).clip(0, stops - 2).astype(int)
    basis, rows = np.zeros((len(along), stops)), np.arange(len(along))
    basis[rows, left], basis[rows, left + 1] = left + 1 - position, position - left
    return basis


class _Samples:
    def __init__(self, picture: np.ndarray, known: np.ndarray) -> None:
        rows, columns = sample(known, SAMPLES)
        self.x, self.y = columns / max(known.shape), rows / max(known.shape)
        self.colours = picture[rows, columns].astype(float)
        self.weight = np.ones((len(rows), 1))

    def solve(self, coordinate: Field, stops: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the stops, their best colours, and what is left of each sample."""
        along = coordinate(self.x, self.y)
        low, high = along.min(), along.max() + 1e-6
        basis = _basis((along - low) / (high - low), stops)
        bend = np.diff(np.eye(stops), 2, axis=0)  # A stop without samples continues its neighbours.
        gram = basis.T @ (basis * self.weight) + 0.3 * bend.T @ bend + 1e-9 * np.eye(stops)
        colours = np.linalg.solve(gram, basis.T @ (self.colours * self.weight))
        return np.linspace(low, high, stops), colours, self.colours - basis @ colours

    def fit(self, family: Callable[[np.ndarray], Field], start: np.ndarray, stops: int) -> Gradient:
        """Search the family's parameters, and let outliers count less in each round."""
        self.weight = np.ones_like(self.weight)

        def errors(parameters: np.ndarray) -> np.ndarray:
            return np.asarray(self.solve(family(parameters), stops)[2] * np.sqrt(self.weight)).ravel()

        for _ in range(3):
            start = least_squares(errors, start, max_nfev=5, method="trf").x
            positions, colours, left = self.solve(family(start), stops)
            size = largest_channel(np.abs(left))
            self.weight = 1 / (1 + (size[:, None] / (2 * np.median(size) + 0.5)) ** 4)
        return Gradient(family(start), positions, colours, float(np.quantile(size, 0.8)))


def _linear(parameters: np.ndarray) -> Field:
    cos, sin = float(np.cos(parameters[0])), float(np.sin(parameters[0]))
    return lambda x, y: x * cos + y * sin


def _radial(parameters: np.ndarray) -> Field:
    across, down, stretch = float(parameters[0]), float(parameters[1]), float(np.exp(parameters[2].clip(-3, 3)))
    return lambda x, y: np.hypot(x - across, (y - down) * stretch)


def _candidates(samples: _Samples) -> Iterator[Gradient]:
    colour = np.median(samples.colours, 0)
    left = samples.colours - colour
    yield Gradient(np.add, np.zeros(1), colour[None], float(np.quantile(largest_channel(np.abs(left)), 0.8)))
    if len(left) < 100:
        return
    x, y = samples.x, samples.y
    shade = left @ np.linalg.eigh(left.T @ left)[1][:, -1]  # Along the direction in which the colours vary most.
    terms = np.stack([x**i * y**j for i in range(5) for j in range(5 - i)], 1)
    if np.median(np.abs(shade - terms @ np.linalg.lstsq(terms, shade)[0])) > 3 * MOST_NOISE:
        return  # It is not even smooth.
    slope = np.linalg.lstsq(np.stack([x, y, x**0], 1), shade)[0]
    for stops in (2, STOPS):
        yield samples.fit(_linear, np.arctan2(slope[1:2], slope[:1]), stops)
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
    return best if best is not None and best.noise <= MOST_NOISE else None
