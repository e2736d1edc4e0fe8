"""The outlines of panels, badges and frames, and their coverage as uint8 [H, W]."""

import cv2
import numpy as np
from numpy.random import Generator

from layered_flux.designs.boxes import Size
from layered_flux.synthesis.poster.paint import log_uniform

# A name that is listed several times is drawn that much more often.
PANELS = ("rectangle", "rectangle", "rounded", "rounded", "rounded", "ellipse", "slanted", "arch", "bubble", "blob")
LABELS = ("rectangle", "rounded", "rounded", "pill", "pill", "slanted", "banner", "arrow", "ellipse")
BADGES = ("ellipse", "ellipse", "ellipse", "star", "star", "scalloped", "polygon", "blob", "rounded")
FRAMES = ("rectangle", "rectangle", "rectangle", "rounded", "rounded", "ellipse", "arch", "polygon", "blob")
ALL = (*PANELS, *LABELS, *BADGES, "wave")
ANGLES = np.linspace(0, 2 * np.pi, 240, endpoint=False)


def outline(rng: Generator, names: tuple[str, ...], size: Size) -> np.ndarray:
    """Return the corners [N, 2] of a random one of the named shapes, in shares of its box."""
    width, height = size
    notch = min(0.3, rng.uniform(0.15, 0.6) * height / width)
    name = names[rng.integers(len(names))]
    points: np.ndarray | list[tuple[float, float]]
    match name:
        case "rectangle":
            points = [(0, 0), (1, 0), (1, 1), (0, 1)]
        case "rounded" | "pill" | "arch" | "bubble":
            points = _rounded(rng, name, size)
        case "slanted":
            points = [(notch, 0), (1, 0), (1 - notch * rng.integers(2), 1), (0, 1)]
        case "banner":
            points = [(0, 0), (1, 0), (1 - notch, 0.5), (1, 1), (0, 1), (notch * rng.integers(2), 0.5)]
        case "arrow":
            points = [(0, 0), (1 - notch, 0), (1, 0.5), (1 - notch, 1), (0, 1), (notch * rng.integers(-1, 2), 0.5)]
        case "wave":
            x = np.linspace(0, 1, 120)
            crest = rng.uniform(0.03, 0.25) * np.sin(x * rng.uniform(2, 16) + rng.uniform(0, 6))
            points = np.concatenate([np.stack([x, crest], 1), [(1, 1), (0, 1)]])
        case _:
            points = _polar(rng, name)
    corners = np.array(points, float)
    return np.asarray((corners - corners.min(0)) / np.ptp(corners, axis=0))


def _rounded(rng: Generator, name: str, size: Size) -> np.ndarray:
    """Return the points of a rectangle with round corners, or of an arch or a speech bubble made from one."""
    share = 0.5 if name in ("pill", "arch") else log_uniform(rng, 0.03, 0.35)
    corner = share * min(size) / np.array(size)
    circle = np.stack([np.cos(ANGLES + 0.01), np.sin(ANGLES + 0.01)], 1)
    # Each quarter of the circle, 60 points, moves to its own corner. The first two are the lower ones.
    points: np.ndarray = (circle > 0) * (1 - 2 * corner) + corner * (1 + circle)
    if name == "arch":
        return np.concatenate([points[120:], [(1, 1), (0, 1)]])
    if name == "bubble":
        return np.concatenate([points[:60], [(0.6, 1), (rng.uniform(0.3, 0.7), 1.2), (0.45, 1)], points[60:]])
    return points


def _polar(rng: Generator, name: str) -> np.ndarray:
    """Return the points of a shape whose radius is a function of the angle. An ellipse's radius is constant."""
    angles, radius = ANGLES, np.ones_like(ANGLES)
    if name in ("star", "polygon"):
        count = 2 * rng.integers(4, 22) if name == "star" else rng.integers(3, 9)
        angles = np.linspace(0, 2 * np.pi, count, endpoint=False) + rng.integers(4) * np.pi / 2
        depth = rng.uniform(0.08, 0.25 if count > 14 else 0.55) * (name == "star")
        radius = 1 - depth * (np.arange(count) % 2)
    elif name == "scalloped":
        radius = 1 + rng.uniform(0.04, 0.14) * np.abs(np.sin(angles * rng.integers(4, 12)))
    elif name == "blob":
        radius = radius + sum(rng.uniform(0, 0.35 / k) * np.sin(k * angles + rng.uniform(0, 6)) for k in (2, 3, 5))
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) * radius[:, None])


def coverage(corners: np.ndarray, size: Size, inset: float = 0) -> np.ndarray:
    """Return the coverage of an outline that fills a box of `size`, less `inset` pixels on each side."""
    factor = 4 if size[0] * size[1] < 60_000 else 2  # Supersampling smooths the edges.
    canvas = np.zeros((size[1] * factor, size[0] * factor), np.uint8)
    points = (corners * np.maximum(np.subtract(size, 2 * inset), 1) + inset) * factor - 0.5
    cv2.fillPoly(canvas, [np.rint(points * 16).astype(np.int32)], (255,), shift=4)
    return cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)


def beads(rng: Generator, corners: np.ndarray, size: Size) -> np.ndarray:
    """Return the coverage of small marks along an outline, as in a dotted border, or of one in each corner."""
    side = max(2, round(min(log_uniform(rng, 3, 22), min(size) / 4)))
    mark = coverage(outline(rng, ("rectangle", *BADGES), (side, side)), (side, side))
    room, canvas = np.subtract(size, side), np.zeros(size[::-1], np.uint8)
    if rng.random() < 0.25:
        places = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * room
    else:
        path = np.concatenate([corners, corners[:1]]) * room
        along = np.append(0, np.hypot(*np.diff(path, axis=0).T).cumsum())
        steps = np.arange(0, along[-1], side * rng.uniform(1.3, 4))
        places = np.stack([np.interp(steps, along, axis) for axis in path.T], 1)
    for x, y in places.astype(int):
        canvas[y : y + side, x : x + side] |= mark
    return canvas
