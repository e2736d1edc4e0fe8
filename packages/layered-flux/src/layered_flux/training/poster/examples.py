"""Training examples from a layered design: one of its page for the finder, and one of any layer for matting."""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from layered_flux.designs.boxes import Box, overlap, rescale, snap
from layered_flux.designs.design import KINDS, Design, Layer
from layered_flux.designs.pictures import on_grey, size_of
from layered_flux.posters.networks import CELL
from layered_flux.posters.views import (
    MAX_ZOOM,
    PAGE_SIZES,
    Crop,
    crop_of,
    cues_of,
    cut,
    largest_channel,
    moved,
    nearest_size,
    region_around,
    resize,
)

Example = dict[str, np.ndarray]
MOST_LAYERS = 48  # Of a page. The finder is taught the topmost ones.
PATCH, PATCHES = 48, 2  # The side and the number of the windows that the fine stage is trained on.
UNKNOWN = -100  # The kind that `cross_entropy` ignores.
# How often a layer of each kind is drawn for matting. Clip art is the hardest, and text the commonest.
ATTENTION = {"text": 0.6, "shape": 1.0, "art": 2.4, "photo": 1.4, "": 1.5}
SQUARE = np.ones((3, 3), np.uint8)


class Matte(NamedTuple):
    """A layer's alpha, taken apart into what the network predicts. The maps are uint8 [H, W] in the layer's box."""

    coverage: np.ndarray
    shadow: np.ndarray
    opacity: float
    body: Box  # The box without the shadow.


def matte_of(layer: Layer) -> Matte:
    """Tell a layer's body from its shadow, which is whatever is dark, half clear and smooth."""
    alpha = np.ascontiguousarray(layer.pixels[..., 3])
    opacity, shadow = max(int(alpha.max()), 1) / 255, np.zeros_like(alpha)
    coverage = cv2.convertScaleAbs(alpha, alpha=1 / opacity)
    if opacity > 0.95:
        is_dim = (alpha > 0) & (alpha < 205) & (largest_channel(layer.pixels) < 45)
        is_dim &= cv2.morphologyEx(alpha, cv2.MORPH_GRADIENT, SQUARE) < 100
        core = cv2.morphologyEx(is_dim.view(np.uint8), cv2.MORPH_OPEN, SQUARE)
        if 0.01 * alpha.size < cv2.countNonZero(core) < 8 * np.count_nonzero(alpha > 240):
            reach = cv2.dilate(alpha * core, SQUARE, iterations=3)
            shadow = np.where(is_dim & (reach > 0), alpha, np.minimum(reach, alpha))
            coverage = cv2.divide(alpha - shadow, 255 - shadow, scale=255)
    x, y, width, height = cv2.boundingRect((coverage > 80).view(np.uint8))
    x, y = x + layer.box[0], y + layer.box[1]
    return Matte(coverage, shadow, opacity, (x, y, x + width, y + height) if width else layer.box)


def _kind(layer: Layer) -> int:
    return KINDS.index(layer.kind) if layer.kind else UNKNOWN


class Lesson:
    """A design, with what its examples share."""

    def __init__(self, design: Design) -> None:
        self.design, self.picture = design, np.ascontiguousarray(design.image)
        self.mattes = [matte_of(layer) for layer in design.layers]

    @cached_property
    def _page(self) -> Example:
        design = self.design
        size = nearest_size(design.size, PAGE_SIZES)
        grid = size[0] // CELL, size[1] // CELL
        masks = np.zeros((MOST_LAYERS, grid[1], grid[0]), bool)
        owners, boxes = np.full(grid[::-1], MOST_LAYERS), np.tile(np.array([0, 0, 1, 1], np.float32), (MOST_LAYERS, 1))
        kinds, scale = np.full(MOST_LAYERS, UNKNOWN), np.tile(np.divide(grid, design.size), 2)
        for index, (layer, matte) in enumerate(list(zip(design.layers, self.mattes, strict=True))[-MOST_LAYERS:]):
            x0, y0, x1, y1 = cells = rescale(matte.body, design.size, grid)
            part = cut(matte.coverage, rescale(cells, grid, design.size), layer.box[:2])
            shares = resize(part, (x1 - x0, y1 - y0))
            if layer.kind == "text":  # The gaps between letters and lines belong to the text.
                shares = cv2.morphologyEx((shares > 12) * np.uint8(255), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
            masks[index, y0:y1, x0:x1] = shares > 0.35 * shares.max()
            owners[masks[index]], boxes[index], kinds[index] = index, matte.body * scale, _kind(layer)
        cells_of = masks.reshape(MOST_LAYERS, -1).astype(np.float32)
        under = np.triu(cells_of @ cells_of.T > 0, 1)  # [i, j]: layer i lies under layer j.
        return {"page": resize(self.picture, size), "owners": owners, "boxes": boxes, "kinds": kinds, "under": under}

    def page(self, rng: Generator) -> Example:
        """The page in random colours and perhaps mirrored, with each cell's layer and each layer's box and kind."""
        example = dict(self._page)
        example["page"] = example["page"].take(rng.permutation(3), -1)
        if rng.random() < 0.2:
            example["page"] = 255 - example["page"]
        for axis, chance in ((0, 0.4), (1, 0.15)):
            if rng.random() < chance:
                example |= {key: np.flip(example[key], 1 - axis) for key in ("page", "owners")}
                boxes = example["boxes"] = example["boxes"].copy()
                boxes[:, [axis, axis + 2]] = example["owners"].shape[1 - axis] - boxes[:, [axis + 2, axis]]
        return example

    def layer(self, rng: Generator) -> Example:
        """Return a random layer as the splitter would meet it, in an exact or a loose box, and its true matte."""
        odds = np.array([ATTENTION[layer.kind] for layer in self.design.layers])
        index = int(rng.choice(len(odds), p=odds / odds.sum()))
        layer, matte = self.design.layers[index], self.mattes[index]
        region = region_around(box := self._box(rng, index))
        picture, hidden = self._uncovered(rng, index, region)
        picture = cv2.transform(picture, np.eye(3)[rng.permutation(3)])
        box, page = (moved(x, region) for x in (box, (0, 0, *self.design.size)))
        crop = crop_of(picture, hidden, box, page)
        truth = cv2.merge([cut(x, region, layer.box[:2]) for x in (matte.coverage, matte.shadow)])
        if crop.is_tall or (rng.random() < 0.2 and picture.shape[1] < 2 * picture.shape[0]):
            crop, truth = crop.transposed(), cv2.transpose(truth)
        if rng.random() < 0.5:
            width = truth.shape[1]
            box, page = ((width - x1, y0, width - x0, y1) for x0, y0, x1, y1 in (crop.box, crop.page))
            crop, truth = Crop(cv2.flip(crop.pixels, 1), box, page), cv2.flip(truth, 1)
        cues = cues_of(crop)
        small = resize(truth, size_of(cues))
        scalars = {"kind": np.array(_kind(layer)), "opacity": np.array(matte.opacity, np.float32)}
        return {"cues": cues, "truth": small, **scalars, **_patches(rng, crop, truth[..., 0], small[..., 0])}

    def _box(self, rng: Generator, index: int) -> Box:
        box, body = self.design.layers[index].box, self.mattes[index].body
        if rng.random() < 0.5:
            return box if rng.random() < 0.8 else body
        sides = np.tile(np.subtract(body[2:], body[:2]), 2)
        spread = (0.03 * sides + 0.03 * sides.min() + 3) * rng.uniform(0.2, 1)
        # A person draws a box too large, while the finder errs both ways.
        grown = rng.uniform(0, 2, 4) * spread if rng.random() < 0.45 else rng.normal(0.1, 0.6, 4) * spread
        grown = np.maximum(grown, -0.2 * sides) * [-1, -1, 1, 1]
        return snap((body + grown).round().tolist(), self.design.size, 1)

    def _uncovered(self, rng: Generator, index: int, region: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return a region of the picture after the upper layers were peeled off, and the mask of what they hide."""
        picture = cut(self.picture, region)
        hidden, veiled = np.zeros((2, *picture.shape[:2]), np.uint8)
        for layer, matte in zip(self.design.layers[index + 1 :], self.mattes[index + 1 :], strict=True):
            is_missed = rng.random() < 0.04  # As if nobody had given its box.
            if is_missed or not overlap(layer.box, region):
                continue
            coverage = cut(matte.coverage, region, layer.box[:2])
            if matte.opacity < 0.9:  # A translucent layer is taken out by arithmetic, and only its edge is lost.
                veiled |= coverage
                coverage = cv2.morphologyEx(coverage, cv2.MORPH_GRADIENT, SQUARE)
            elif matte.shadow.any():
                veiled |= cut(matte.shadow, region, layer.box[:2])
            hidden |= coverage > 24
        if veiled.any():
            unveiled = self._stack(index, region)
            share = rng.uniform(0.8, 1.05)
            cv2.copyTo(cv2.addWeighted(unveiled, share, picture, 1 - share, 0), veiled, picture)
        return picture, cv2.dilate(hidden, SQUARE, iterations=int(rng.integers(1, 3)))

    def _stack(self, index: int, region: Box) -> np.ndarray:
        canvas = Image.fromarray(cut(self.design.background, region)).copy()
        for layer in self.design.layers[: index + 1]:
            if overlap(layer.box, region):
                canvas.alpha_composite(Image.fromarray(cut(layer.pixels, region, layer.box[:2])))
        return np.ascontiguousarray(on_grey(np.asarray(canvas)))


def _patches(rng: Generator, crop: Crop, coverage: np.ndarray, small: np.ndarray) -> Example:
    """Windows at full resolution, mostly on the layer's edge, and their pixels' places in the crop from −1 to 1."""
    size = np.array(size_of(coverage))
    if (zoom := (coverage.size / small.size) ** 0.5) > MAX_ZOOM:
        crop = crop.shrunk(MAX_ZOOM / zoom)
        coverage, size = resize(coverage, size_of(crop.pixels)), np.array(size_of(crop.pixels))
    edge = np.argwhere(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, SQUARE) > 60)[:, ::-1] / size_of(small)
    details, truths, places = [], [], []
    for _ in range(PATCHES):
        centre = edge[rng.integers(len(edge))] if len(edge) and rng.random() < 0.8 else rng.random(2)
        x, y = np.clip(centre * size + rng.uniform(-0.9, -0.1, 2) * PATCH, 0, np.maximum(size - PATCH, 0)).astype(int)
        window = x, y, x + PATCH, y + PATCH
        details.append(crop.detail(window))
        truths.append(cut(coverage, window))
        steps = (np.arange(PATCH)[:, None] + (x + 0.5, y + 0.5)) / size * 2 - 1
        places.append(np.stack(np.meshgrid(steps[:, 0], steps[:, 1]), -1))
    return {"details": np.stack(details), "fine_truth": np.stack(truths), "places": np.stack(places, dtype=np.float32)}
