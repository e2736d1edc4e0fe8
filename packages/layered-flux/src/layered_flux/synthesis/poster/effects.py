"""Layer effects: outlines, drop shadows, fading and rotation. Layers are uint8 [H, W, 4], with straight alpha."""

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from layered_flux.synthesis.poster.paint import flat, log_uniform


def painted(colours: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Return a layer from its coverage [H, W] and one colour [3] or a picture [H, W, 3]."""
    picture = flat(colours, (coverage.shape[1], coverage.shape[0])) if colours.ndim == 1 else colours
    pixels = cv2.cvtColor(picture, cv2.COLOR_RGB2RGBA)
    pixels[..., 3] = coverage
    return pixels


def over(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Return one layer composited over another of the same size."""
    return np.asarray(Image.alpha_composite(Image.fromarray(bottom), Image.fromarray(top)))


def _padded(pixels: np.ndarray, margin: int) -> np.ndarray:
    return cv2.copyMakeBorder(pixels, margin, margin, margin, margin, cv2.BORDER_CONSTANT, value=(0, 0, 0, 0))


def stroked(pixels: np.ndarray, colour: np.ndarray, width: int) -> np.ndarray:
    """Return the layer with an outline around it, as on a sticker."""
    pixels = _padded(pixels, width + 1)
    brush = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * width + 1, 2 * width + 1))
    return over(pixels, painted(colour, cv2.dilate(pixels[..., 3], brush)))


def shadowed(rng: Generator, pixels: np.ndarray) -> np.ndarray:
    """Return the layer with a drop shadow, which is usually soft."""
    blur = log_uniform(rng, 1.2, 4 + 0.04 * min(pixels.shape[:2]))
    dx = blur * rng.uniform(-0.6, 1.2) * rng.integers(2)
    dy = blur * rng.uniform(0, 1.5)
    blur = blur if rng.random() < 0.88 else 0.4
    pixels = _padded(pixels, int(3 * blur + max(abs(dx), dy)) + 1)
    shifted = cv2.warpAffine(pixels[..., 3], np.array([[1, 0, dx], [0, 1, dy]]), pixels.shape[1::-1])
    shadow = cv2.convertScaleAbs(cv2.GaussianBlur(shifted, (0, 0), blur), alpha=rng.uniform(0.2, 0.75))
    return over(pixels, painted(rng.uniform(0, 30, 3) * (rng.random() < 0.3), shadow))


def faded(pixels: np.ndarray, opacity: float) -> np.ndarray:
    """Return the layer with its alpha multiplied by `opacity`."""
    return painted(pixels[..., :3], cv2.convertScaleAbs(pixels[..., 3], alpha=opacity))


def turned(pixels: np.ndarray, degrees: float) -> np.ndarray:
    """Return the layer rotated counterclockwise, on a canvas that is large enough for it."""
    return np.asarray(Image.fromarray(_padded(pixels, 1)).rotate(degrees, Image.Resampling.BILINEAR, expand=True))


def recoloured(rng: Generator, pixels: np.ndarray) -> np.ndarray:
    """Return a picture or a layer with its colour channels in a random order, to make the most of few assets."""
    order = [*rng.permutation(3), 3][: pixels.shape[2]]
    return cv2.transform(pixels, np.eye(len(order))[order])
