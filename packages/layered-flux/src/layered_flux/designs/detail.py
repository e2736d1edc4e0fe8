"""Sharpen layers that a model made at a lower resolution, using the full-size picture that they came from."""

from dataclasses import replace

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, Size, overlap, window
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.pictures import on_grey, opaque, to_bytes

# Alpha is left almost alone where the squared colour difference between a layer and its backdrop is far below this.
DAMPING = 0.02
# The model is trusted fully below the first error and not at all above the second. An error is the largest channel
# difference, from 0 to 1, between its composite and the picture at the model's resolution.
SMALL_ERROR, LARGE_ERROR = 0.1, 0.2
BAND = 256  # The number of rows sharpened at a time, so that a large picture is never held in floats.


def with_detail(design: Design, image: np.ndarray, seen: Size) -> Design:
    """Add to the design the detail of `image` that was too fine for a model which saw it at the size `seen`.

    Hidden parts stay as they are. So do the places where the model was wrong at its own resolution, because making the
    composite match there would only copy what one layer lacks into another.
    """
    small = [cv2.resize(x, seen, interpolation=cv2.INTER_AREA) for x in (image, on_grey(design.merged))]
    error = np.abs(small[0].astype(np.int16) - small[1]).max(-1) / 255
    trust = cv2.erode(to_bytes((LARGE_ERROR - error) / (LARGE_ERROR - SMALL_ERROR)), np.ones((3, 3), np.uint8))
    trust = cv2.resize(trust, design.size, interpolation=cv2.INTER_LINEAR)
    background = opaque(on_grey(design.background))
    layers = tuple(replace(layer, pixels=layer.pixels.copy()) for layer in design.layers)
    width, height = design.size
    for top in range(0, height, BAND):
        band = 0, top, width, min(top + BAND, height)
        _sharpen(background[window(band)], layers, band, image[window(band)], trust[window(band)])
    return replace(design, background=background, layers=layers)


def _sharpen(base: np.ndarray, layers: tuple[Layer, ...], band: Box, image: np.ndarray, trust: np.ndarray) -> None:
    """Change one band of the background and the layers in place, by the least that moves them towards `image`."""
    background = base[..., :3] / np.float32(255)
    stack, parts = background.copy(), []
    for layer in layers:
        if box := overlap(layer.box, band):
            pixels, place = layer.pixels[window(box, layer.box)], window(box, band)
            rgba = pixels / np.float32(255)
            parts.append((pixels, rgba[..., :3], rgba[..., 3:], place, stack[place].copy()))
            stack[place] += rgba[..., 3:] * (rgba[..., :3] - stack[place])
    error = (image / np.float32(255) - stack) * (trust[..., None] / np.float32(255))

    # First adjust the soft edges, from the top layer down. Each alpha is a least-squares fit, as in matting with known
    # colours.
    uncovered, weights = np.ones_like(error[..., :1]), []
    squares = np.zeros_like(uncovered)
    for _, colour, alpha, place, below in reversed(parts):
        slope = uncovered[place] * (colour - below)
        step = (slope * error[place]).sum(-1, keepdims=True) / (np.square(slope).sum(-1, keepdims=True) + DAMPING)
        step = np.where((alpha > 0.01) & (alpha < 0.99), step.clip(-alpha, 1 - alpha), 0)
        alpha += step
        error[place] -= step * slope
        weights.append(uncovered[place] * alpha)
        squares[place] += np.square(weights[-1])
        uncovered[place] *= 1 - alpha

    # Then spread the remaining error over the colours, in proportion to each layer's share of the pixel.
    error /= squares + np.square(uncovered)
    for (pixels, colour, alpha, place, _), weight in zip(parts, reversed(weights), strict=True):
        pixels[:] = to_bytes(np.dstack([colour + weight * error[place], alpha]))
    base[..., :3] = to_bytes(background + uncovered * error)
