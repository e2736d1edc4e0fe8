"""A small poster, and a splitter that knows its true layers, for testing all that surrounds the real one."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import layered_flux as lf
from layered_flux.designs.design import trimmed
from layered_flux.posters.filling.complete import _inpainted

SIZE = 320, 240


def drawn(draw, kind, size=SIZE):
    """A layer with smooth edges. `draw` gets a pen for a canvas that is four times as large."""
    canvas = Image.new("RGBA", (4 * size[0], 4 * size[1]))
    draw(ImageDraw.Draw(canvas))
    return lf.Layer.at(np.asarray(canvas.resize(size, Image.Resampling.BOX)), 0, 0, kind=kind).tightened()


def words(text, place, size, colour, **more):
    return drawn(lambda pen: pen.text(place, text, colour, ImageFont.load_default(size), **more), "text")


def poster():
    layers = (
        drawn(lambda pen: pen.rectangle((80, 80, 1199, 439), (20, 40, 120)), "shape"),
        words("Jazz Night", (160, 140), 190, "white"),
        drawn(lambda pen: pen.ellipse((800, 560, 1119, 879), (220, 40, 30)), "shape"),
    )
    return lf.Design(np.full((SIZE[1], SIZE[0], 4), (250, 240, 220, 255), np.uint8), layers)


class KnowingSplitter:
    """Gives each box the poster's layer that lies in exactly that box, or else a clear one."""

    fingerprint, inpainter = "first", None

    def __init__(self):
        self.truth, self.images = poster(), []

    def find_boxes(self, pixels):
        return [(layer.box, layer.kind) for layer in self.truth.layers]

    def decompose(self, image, boxes=None, prompt="", *, names=None, kinds=None, seed=0):
        self.images.append(image)
        known, layers = {layer.box: layer for layer in self.truth.layers}, []
        for box, name, kind in zip(boxes, names, kinds, strict=True):
            clear = lf.Layer.at(np.zeros((2, 2, 4), np.uint8), *box[:2], kind="art", doubt="it is empty")
            layer = trimmed(known.get(tuple(box), clear))
            layers.append(replace(layer, name=name, kind=kind or layer.kind))
        background = self.truth.background.copy()
        if self.inpainter:  # It is called through the real splitter's check of its result.
            background[..., :3] = _inpainted(self.inpainter, image, np.ones(image.shape[:2], bool))
        return lf.Design(background, tuple(layers), prompt, flat=image)


def install(monkeypatch):
    """Make a `KnowingSplitter` the built-in one, and return it."""
    splitter = KnowingSplitter()

    def load_splitter(inpainter=None, device="cpu"):
        splitter.inpainter = inpainter
        return splitter

    monkeypatch.setattr("layered_flux.decomposition.engines.load_splitter", load_splitter)
    return splitter
