"""Flagging the layers that do not reproduce the input picture, whichever model made them."""

from dataclasses import replace

import numpy as np

from layered_flux.designs.boxes import window
from layered_flux.designs.design import Design
from layered_flux.designs.pictures import on_grey

WRONG_LEVELS = 48  # A pixel is wrong if a channel is off by more. JPEG noise and soft edges stay below this.
WRONG_SHARE, MIN_WRONG_PIXELS = 0.03, 8  # A layer is flagged if its wrong visible pixels exceed both.
MISMATCH = "it does not add up to the picture"


def with_doubts(design: Design) -> Design:
    """Return the design with a doubt on each layer that is empty, or that differs from the picture where it shows."""
    stack = on_grey(design.merged)
    wrong, hidden = np.zeros((2, *design.image.shape[:2]), bool)
    for channel in range(3):  # One channel at a time saves memory at print sizes.
        wrong |= np.abs(stack[..., channel].astype(np.int16) - design.image[..., channel]) > WRONG_LEVELS
    layers = []
    for layer in reversed(design.layers):
        alpha, place = layer.pixels[..., 3], window(layer.box)
        shows = (alpha > 32) & ~hidden[place]
        hidden[place] |= alpha > 128
        doubt = ""
        if not alpha.any():
            doubt = "nothing was found in its box"
        elif np.count_nonzero(wrong[place] & shows) > max(WRONG_SHARE * np.count_nonzero(shows), MIN_WRONG_PIXELS):
            doubt = MISMATCH
        layers.append(replace(layer, doubt=layer.doubt or doubt))
    return replace(design, layers=tuple(reversed(layers)))
