"""Sharpening layers that were made at a lower resolution, by the picture that they came from."""

from dataclasses import replace

import numpy as np

from layered_flux.boxes import window
from layered_flux.design import Design
from layered_flux.pictures import on_grey, opaque, to_bytes

DAMPING = 0.02  # A squared difference of colours. Much below it, a layer and what is behind it say nothing of alpha.


def with_detail(design: Design, image: np.ndarray) -> Design:
    """Change the layers as little as it takes for their stack to give `image`; hidden parts stay as they are."""
    background = on_grey(design.background) / np.float32(255)
    stack, layers, behind = background.copy(), [], []
    for layer in design.layers:
        rgba, place = layer.pixels / np.float32(255), window(layer.box)
        layers.append((rgba[..., :3], rgba[..., 3:], place))
        behind.append(stack[place].copy())
        stack[place] += rgba[..., 3:] * (rgba[..., :3] - stack[place])
    error = image / np.float32(255) - stack

    # First the soft edges move, from the top: each alpha by least squares, as in matting with known colours.
    uncovered, weights = np.ones_like(error[..., :1]), []
    squares = np.zeros_like(uncovered)
    for (colour, alpha, place), below in zip(layers[::-1], behind[::-1], strict=True):
        slope = uncovered[place] * (colour - below)
        step = (slope * error[place]).sum(-1, keepdims=True) / (np.square(slope).sum(-1, keepdims=True) + DAMPING)
        step = np.where((alpha > 0.01) & (alpha < 0.99), step.clip(-alpha, 1 - alpha), 0)
        alpha += step
        error[place] -= step * slope
        weights.append(uncovered[place] * alpha)
        squares[place] += np.square(weights[-1])
        uncovered[place] *= 1 - alpha

    # Then the colours take the rest, each by its share in the pixel.
    error /= squares + np.square(uncovered)
    sharpened = (
        replace(layer, pixels=to_bytes(np.dstack([colour + weight * error[place], alpha])))
        for layer, (colour, alpha, place), weight in zip(design.layers, layers, weights[::-1], strict=True)
    )
    return replace(design, background=opaque(to_bytes(background + uncovered * error)), layers=tuple(sharpened))
