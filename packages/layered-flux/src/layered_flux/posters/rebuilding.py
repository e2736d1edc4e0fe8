"""The second pass, from the bottom up: each layer is finished against the completed layers behind it."""

import cv2
import numpy as np

from layered_flux.designs.boxes import window
from layered_flux.designs.design import Layer
from layered_flux.posters.filling.complete import Fill, Inpainter
from layered_flux.posters.masks import dilate
from layered_flux.posters.opaque_layers import Body
from layered_flux.posters.peeling import FAINT, Peeled
from layered_flux.posters.shading import Shading, scaled

EDGE_ERROR = 30  # The stack's assumed error along a layer's outline, since the outline may be slightly misplaced.


class Rebuilder:
    """The composite of the background and the finished layers, onto which layers are put one by one.

    Attributes:
        stack: The composite, uint8 [H, W, 3].
        error: How far off each of its pixels may be, uint8 [H, W].
    """

    def __init__(self, background: Fill, inpainter: Inpainter | None) -> None:
        self.stack, self.error = background.colours.copy(), background.error
        self.inpainter = inpainter

    def add(self, peeled: Peeled) -> Layer:
        """Finish a layer, composite it onto the stack, and return it. It covers `peeled.region`."""
        place = window(peeled.region)
        back, error = self.stack[place], self.error[place]
        if peeled.translucency is not None:
            alpha = cv2.convertScaleAbs(peeled.coverage, alpha=peeled.translucency.opacity)
            colours = np.broadcast_to(peeled.translucency.colour.round().astype(np.uint8), back.shape)
            fill = Fill(np.ascontiguousarray(colours), cv2.multiply(error, 255 - alpha, scale=1 / 255))
        else:
            shading = Shading(peeled, back, error)
            if not peeled.is_primitive:
                peeled.coverage[shading.is_shade] = 0
            shadow = shading.shadow(peeled.coverage)
            shaded = back if shadow is None else scaled(back, 255 - shadow)
            alpha, fill = Body(peeled, shaded, error, dilate(shading.is_shade, 1), self.inpainter).solve()
            if shadow is not None:  # The layer is its body composited over its black shadow.
                body = alpha
                alpha = 255 - cv2.multiply(255 - body, 255 - shadow, scale=1 / 255)
                fill = fill._replace(colours=scaled(fill.colours, cv2.divide(body, alpha, scale=255)))
        back[:] = cv2.add(scaled(fill.colours, alpha), scaled(back, 255 - alpha))
        covered = alpha > (0 if peeled.translucency else 200)
        error[covered] = fill.error[covered]
        error[dilate(covered, 1) & dilate(~covered, 1)] = EDGE_ERROR
        pixels = cv2.cvtColor(fill.colours, cv2.COLOR_RGB2RGBA)
        pixels[..., 3] = alpha
        pixels = cv2.bitwise_and(pixels, pixels, mask=alpha)
        return Layer(pixels, peeled.region, kind=peeled.kind, doubt=_doubt(peeled, alpha))


def _doubt(peeled: Peeled, alpha: np.ndarray) -> str:
    """Return why the layer was hard to make out, or an empty string."""
    covered = alpha > FAINT
    if not covered.any():
        return "nothing was found in its box"
    if np.mean(peeled.visible[covered]) < 0.25:
        return "most of it is hidden, and was guessed"
    min_quality = 0.45 if peeled.kind == "text" else 0.6  # Thin strokes never get a high IoU.
    return "its outline is uncertain" if peeled.quality < min_quality else ""
