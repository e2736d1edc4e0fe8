"""The built-in elements of the generator: gradients, flat shapes and words."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from layered_flux.designs.boxes import Size
from layered_flux.designs.pictures import opaque, to_bytes
from trainkeel.io import reading

SUPERSAMPLING = 2
# Each function tests whether the points (u, v), which run from -1 to 1 over the box, lie inside the shape. The number
# k, in [0, 1), sets its proportions.
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    "ellipse": lambda u, v, k: u * u + v * v <= 1,
    "ring": lambda u, v, k: (u * u + v * v <= 1) & (u * u + v * v >= (0.35 + 0.4 * k) ** 2),
    "diamond": lambda u, v, k: abs(u) + abs(v) <= 1,
    "triangle": lambda u, v, k: (2 * abs(u) <= v + 1) & (v <= 1),
    "cross": lambda u, v, k: (np.minimum(abs(u), abs(v)) <= 0.2 + 0.3 * k) & (np.maximum(abs(u), abs(v)) <= 1),
    "panel": lambda u, v, k: abs(u) ** (4 + 8 * k) + abs(v) ** (4 + 8 * k) <= 1,
}
COLOURS = {
    "black": (0, 0, 0),
    "grey": (128, 128, 128),
    "white": (255, 255, 255),
    "red": (210, 30, 30),
    "orange": (245, 140, 30),
    "yellow": (235, 225, 50),
    "green": (40, 170, 60),
    "turquoise": (50, 210, 210),
    "blue": (40, 70, 210),
    "purple": (130, 40, 170),
    "pink": (245, 130, 200),
    "brown": (115, 70, 30),
}
WORDS = (
    *("sale", "open", "new", "jazz", "night", "fresh", "market", "summer", "club", "live", "free", "today", "art"),
    *("fair", "coffee", "books", "yoga", "party", "welcome", "menu", "expo", "quiz", "vote", "run", "film", "week"),
)


def colour_name(colour: np.ndarray) -> str:
    """Return the name of the nearest of `COLOURS`."""
    return list(COLOURS)[int(np.square(np.array(list(COLOURS.values())) - colour).sum(1).argmin())]


def gradient(rng: Generator, side: int) -> tuple[np.ndarray, str]:
    """Draw a linear gradient between two random colours, and return its RGBA pixels and its description."""
    start, end = rng.random((2, 3))
    angle, steps = rng.uniform(0, 2 * np.pi), np.linspace(-0.5, 0.5, side)
    across, down = np.cos(angle), np.sin(angle)
    share = 0.5 + (steps * across + steps[:, None] * down) / (abs(across) + abs(down))
    pixels = opaque(to_bytes(start + share[..., None] * (end - start)))
    return pixels, f"A gradient from {colour_name(255 * start)} to {colour_name(255 * end)}."


def shape(rng: Generator, size: Size) -> tuple[np.ndarray, str]:
    """Draw an antialiased shape of one colour that fills `size` to within a pixel, and return it with its name."""
    name, colour = list(SHAPES)[rng.integers(len(SHAPES))], rng.integers(256, size=3)
    insets = rng.random((2, 2)) * min(1, min(size) / 4) * (rng.random() < 0.5)
    u, v = (
        ((np.arange(length * SUPERSAMPLING) + 0.5) / SUPERSAMPLING - near) * (2 / (length - near - far)) - 1
        for length, (near, far) in zip(size, insets, strict=True)
    )
    u, v = u[None], v[:, None]
    u, v = ((u, v), (u, -v), (v, u), (v, -u))[rng.integers(4) if rng.random() < 0.5 else 0]  # Most shapes stay upright.
    coverage = Image.fromarray(SHAPES[name](u, v, rng.random()) * np.uint8(255)).reduce(SUPERSAMPLING)
    return _tinted(coverage, colour), f"{colour_name(colour)} {name}"


def text(rng: Generator, width: int, limit: int, font_file: Path | None) -> tuple[np.ndarray, str]:
    """Draw one or two words or numbers, `width` wide but at most `limit` high, and return them with a name."""
    words = (WORDS[i] if i < len(WORDS) else str(rng.integers(1, 100)) for i in rng.integers(len(WORDS) + 4, size=2))
    line = " ".join(list(words)[: 1 + (rng.random() < 0.3)])
    line, colour = (line, line.title(), line.upper())[rng.integers(3)], rng.integers(256, size=3)
    font = _font(font_file, max(48, min(width, 400)))
    x0, y0, x1, y1 = map(round, font.getbbox(line))
    coverage = Image.new("L", (max(x1 - x0, 1), max(y1 - y0, 1)))
    ImageDraw.Draw(coverage).text((-x0, -y0), line, 255, font)
    scale = min(width / coverage.width, limit / coverage.height)
    size = max(1, round(coverage.width * scale)), max(1, round(coverage.height * scale))
    return _tinted(coverage.resize(size, Image.Resampling.HAMMING), colour), f'{colour_name(colour)} text "{line}"'


@lru_cache(maxsize=256)
def _font(file: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with reading(file, "a font"):
        return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def _tinted(coverage: Image.Image, colour: np.ndarray) -> np.ndarray:
    pixels = np.empty((coverage.height, coverage.width, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = colour, np.asarray(coverage)
    return pixels
