"""Generate layered designs, each as a function of a seed and an index."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps

from layered_flux.config import SynthConfig
from layered_flux.designs.boxes import Box, Size
from layered_flux.designs.design import Design, Layer
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import on_grey, opaque, resized, size_of
from layered_flux.formats.digests import digest_of
from layered_flux.formats.files import DesignFiles
from layered_flux.synthesis import shapes
from layered_flux.synthesis.assets import FONTS, open_assets
from layered_flux.synthesis.poster.layout import draw_poster, restage
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed

CELLS = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")
ACCEPTED_OVERLAP = 0.1  # The fraction of a new layer that may overlap others. Remixed layers try for none.
POSTER_SIDE = 1024
RESTAGED = 0.14  # The fraction of posters that are one of `synth.designs` in other colours.


class DesignGenerator:
    """A sequence of synthetic designs. Its length is `config.count`, but any index gives a design.

    Args:
        config: The style, and the folders of pictures and fonts to draw from.
        size: The side of the canvas for the style `shapes`, unless `config.size` is set.

    Raises:
        UserError: If a folder cannot be read, a key has no effect, or the designs would be empty.

    Example:
        >>> designs = DesignGenerator(SynthConfig(count=10), size=48)
        >>> len(designs), designs[3].image.shape
        (10, (48, 48, 3))
    """

    def __init__(self, config: SynthConfig, size: int = 32) -> None:
        self.config, self.name, self.count = config, "generated", config.count
        self.side = config.size or (POSTER_SIDE if config.style == "poster" else size)
        if config.elements[1] == 0 and config.art:
            raise UserError("synth.art has no effect while synth.elements is [0, 0]")
        if config.elements[1] == 0 and not (config.designs or config.photos or config.text == 1):
            raise UserError("synth.elements is [0, 0], so designs would be empty; set it, or synth.designs")
        if config.fonts and not config.text and config.style == "shapes":
            raise UserError("synth.fonts has no effect while synth.text is 0")
        folders = {key: getattr(config, key) for key in ("art", "backgrounds", "photos", "fonts")}
        self.assets = {
            key: open_assets(folder, f"synth.{key}", FONTS if key == "fonts" else ())
            for key, folder in folders.items()
            if folder
        }
        self.designs = DesignFiles.below(config.designs, "synth.designs") if config.designs else None

    def split(self, fraction: float, count: int) -> tuple["DesignGenerator", "DesignGenerator"]:
        """Split the generator's files, to make held-out designs that share none with the training designs.

        Args:
            fraction: The fraction of each folder's files to hold out.
            count: The length of the held-out generator.

        Returns:
            The generator for training, and the held-out one.
        """
        train, held = copy.copy(self), copy.copy(self)
        halves = {key: assets.split(fraction) for key, assets in self.assets.items()}
        train.assets, held.assets = ({key: pair[side] for key, pair in halves.items()} for side in (0, 1))
        if self.designs:
            train.designs, held.designs = self.designs.split(fraction)
        held.name, held.count = "generated, held out", count
        return train, held

    @property
    def recipe(self) -> str:
        """A digest of everything that decides the design at an index."""
        # Keys at their defaults are left out, so that a key added by a later version does not change the digest.
        values, defaults = asdict(self.config), asdict(type(self.config)())
        settings = {key: x for key, x in values.items() if isinstance(x, int | float | tuple) and x != defaults[key]}
        settings |= {"size": self.side, "count": 0}
        if self.config.style == "poster":
            settings["poster"] = True
        files = {key: assets.digests for key, assets in self.assets.items()}
        return digest_of(self.name, sorted(settings.items()), files, self.designs and self.designs.fingerprint)

    @property
    def fingerprint(self) -> str:
        """A digest of the recipe and the length, which identifies the whole sequence."""
        return digest_of(self.recipe, self.count)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Design]:
        return map(self.__getitem__, range(self.count))

    def __getitem__(self, index: int) -> Design:
        rng = np.random.default_rng(derive_seed(self.config.seed, self.name, index))
        design = self._poster(rng) if self.config.style == "poster" else self._shapes(rng)
        return replace(design, name=f"sample_{index:06d}")

    def _shapes(self, rng: Generator) -> Design:
        """Draw a design of the style `shapes`: a photo, elements and text, each placed at random."""
        config = self.config
        background, description, layers = self._remix(rng, self.designs) if self.designs else self._background(rng)
        size, pieces = size_of(background), []
        if "photos" in self.assets and rng.random() < config.photo:
            pieces.append(self._covering(rng, "photos", self._size(rng, config.photo_sides, size)))
        for _ in range(rng.integers(config.elements[0], config.elements[1] + 1)):
            room = self._size(rng, config.sides, size)
            pieces.append(self._art(rng, room[0], size) if "art" in self.assets else shapes.shape(rng, room))
        if rng.random() < config.text:
            font = self.assets["fonts"].pick(rng) if "fonts" in self.assets else None
            words = shapes.text(rng, self._size(rng, config.text_sides, size)[0], max(size[1] // 2, 1), font)
            pieces.insert(rng.integers(len(pieces) // 2, len(pieces) + 1), words)
        for pixels, name in pieces:
            piece = Layer.at(pixels, 0, 0, name).tightened()
            if piece:
                layers.append(self._placed(rng, piece, layers, size, ACCEPTED_OVERLAP))
        return Design(background, tuple(layers), _caption(description, layers, size), description)

    def _poster(self, rng: Generator) -> Design:
        if self.designs and rng.random() < RESTAGED:
            design = restage(rng, self.assets, self.designs[int(rng.integers(len(self.designs)))])
        else:
            design = draw_poster(rng, self.assets, self.side)
        return replace(design, caption=_caption("", design.layers, design.size))

    def _background(self, rng: Generator) -> tuple[np.ndarray, str, list[Layer]]:
        """Return a new background, its description and, unlike `_remix`, no layers."""
        if "backgrounds" not in self.assets:
            return *shapes.gradient(rng, self.side), []
        pixels, name = self._covering(rng, "backgrounds", (self.side, self.side))
        return pixels, f"A background of {name}.", []

    def _covering(self, rng: Generator, key: str, size: Size) -> tuple[np.ndarray, str]:
        """Return a random opaque crop of this size from a picture in the folder `key`, and its name."""
        pixels, name = self.assets[key].picture(rng, self.side)
        cut = ImageOps.fit(Image.fromarray(on_grey(pixels)), size, centering=(rng.random(), rng.random()))
        return opaque(np.asarray(cut)), name

    def _art(self, rng: Generator, side: int, canvas: Size) -> tuple[np.ndarray, str]:
        """Return a piece of art whose longer side is at most `side`, mirrored half of the time, and its name."""
        pixels, name = self.assets["art"].picture(rng, self.side)
        pixels = np.ascontiguousarray(pixels[:, ::-1]) if rng.random() < 0.5 else pixels
        return resized(pixels, Frame(size_of(pixels), min(side, *canvas), 1).scaled), name

    def _remix(self, rng: Generator, designs: DesignFiles) -> tuple[np.ndarray, str, list[Layer]]:
        """Take one design, drop 1 to 4 of its layers, and add up to 2 layers from each of 1 to 4 other designs.

        Returns:
            The background, its description and the layers.
        """

        def draw(index: int) -> Design:
            design = designs[index]
            return Frame(design.size, self.side, 1).design(design)

        first, *others = rng.choice(len(designs), min(len(designs), 1 + int(rng.integers(1, 5))), replace=False)
        base = draw(first)
        kept = rng.permutation(len(base.layers))[: max(1, len(base.layers) - rng.integers(1, 5))]
        layers = [base.layers[i] for i in sorted(kept)]
        for other in map(draw, others):
            for i in rng.permutation(len(other.layers))[: rng.integers(3)]:
                layer = other.layers[i]
                if max(np.divide(size_of(layer.pixels), base.size)) > 1:  # Its own canvas had another aspect ratio.
                    fitting = Frame(size_of(layer.pixels), min(base.size), 1).scaled
                    layer = Layer.at(resized(layer.pixels, fitting), 0, 0, layer.name)
                layers.append(self._placed(rng, layer, layers, base.size, 0))
        return base.background, base.background_caption, layers

    @staticmethod
    def _size(rng: Generator, sides: tuple[float, float], canvas: Size) -> Size:
        """Draw a width and a height, each within the range `sides` as a fraction of the canvas."""
        low, high = sides
        width, height = (rng.integers(max(1, round(low * n)), max(1, round(high * n)) + 1) for n in canvas)
        return int(width), int(height)

    def _placed(self, rng: Generator, layer: Layer, below: Sequence[Layer], canvas: Size, accepted: float) -> Layer:
        x, y = place(rng, size_of(layer.pixels), [other.box for other in below], canvas, self.config.tries, accepted)
        return replace(layer, box=(x, y, x + layer.pixels.shape[1], y + layer.pixels.shape[0]))


def place(rng: Generator, size: Size, taken: Sequence[Box], canvas: Size, tries: int, accepted: float) -> Size:
    """Choose a top left corner for a layer of this size, out of `tries` random ones.

    The first corner wins at which at most the fraction `accepted` of the layer overlaps the `taken` boxes. If there is
    none, the one with the least overlap wins.
    """
    corners = rng.integers(np.subtract(canvas, size) + 1, size=(tries, 2))
    best = 0
    if tries > 1 and taken:
        boxes, near = np.array(taken), corners[:, None]
        shared = (np.minimum(near + size, boxes[:, 2:]) - np.maximum(near, boxes[:, :2])).clip(0)
        overlap = shared.prod(-1).sum(-1) / (size[0] * size[1])
        best = int(np.where(overlap <= accepted, -1, overlap).argmin())
    return int(corners[best, 0]), int(corners[best, 1])


def _caption(background: str, layers: Sequence[Layer], size: Size) -> str:
    """Join the background's first sentence with each layer's cell in a 3×3 grid and its name."""
    sentences = [background.partition(". ")[0].rstrip(".")] if background else []
    for layer in layers:
        centres = ((layer.box[axis] + layer.box[axis + 2]) / 2 / size[axis] for axis in (0, 1))
        column, row = ((centre >= 0.33) + (centre >= 0.67) for centre in centres)
        sentences.append(f"{CELLS[3 * row + column].capitalize()}: {layer.name.rstrip('.') or 'an element'}")
    return " ".join(f"{sentence}." for sentence in sentences)
