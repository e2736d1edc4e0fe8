"""Training examples from a layered design: its whole page for the finder, and single layers for matting."""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from layered_flux.designs.boxes import Box, overlap, rescale, snap
from layered_flux.designs.design import KINDS, Design, Layer
from layered_flux.designs.pictures import on_grey, size_of
from layered_flux.posters.image_ops import cut_out, largest_channel, relative_to, resize
from layered_flux.posters.network_inputs import (
    MAX_ZOOM,
    PAGE_SIZES,
    Crop,
    crop_of,
    cues_of,
    nearest_size,
    region_around,
)
from layered_flux.posters.networks import CELL

Example = dict[str, np.ndarray]
LAYER_SLOTS = 48  # The finder learns at most this many layers of a page, the topmost ones.
PATCH, PATCHES = 48, 2  # The side and the number of the windows that the fine stage is trained on.
UNKNOWN = -100  # The kind that `cross_entropy` ignores.
# The sampling weight of a layer of each kind, for matting. Clip art is the hardest, and text the commonest.
KIND_WEIGHTS = {"text": 0.6, "shape": 1.0, "art": 2.4, "photo": 1.4, "": 1.5}
SQUARE = np.ones((3, 3), np.uint8)


class Matte(NamedTuple):
    """A layer's alpha, split into what the network predicts. The maps are uint8 [H, W] and cover the layer's box."""

    coverage: np.ndarray
    shadow: np.ndarray
    opacity: float
    body: Box  # The box without the shadow.


def matte_of(layer: Layer) -> Matte:
    """Return a layer's coverage, shadow and opacity. Whatever is dark, translucent and smooth counts as shadow."""
    alpha = np.ascontiguousarray(layer.pixels[..., 3])
    opacity = max(int(alpha.max()), 1) / 255
    shadow = np.zeros_like(alpha)
    coverage = cv2.convertScaleAbs(alpha, alpha=1 / opacity)
    if opacity > 0.95:
        is_dim = (alpha > 0) & (alpha < 205) & (largest_channel(layer.pixels) < 45)
        is_dim &= cv2.morphologyEx(alpha, cv2.MORPH_GRADIENT, SQUARE) < 100
        core = cv2.morphologyEx(is_dim.view(np.uint8), cv2.MORPH_OPEN, SQUARE)
        if 0.01 * alpha.size < cv2.countNonZero(core) < 8 * np.count_nonzero(alpha > 240):
            # The shadow is extended under the body's edge, and then divided out of the alpha.
            reach = cv2.dilate(alpha * core, SQUARE, iterations=3)
            shadow = np.where(is_dim & (reach > 0), alpha, np.minimum(reach, alpha))
            coverage = cv2.divide(alpha - shadow, 255 - shadow, scale=255)
    x, y, width, height = cv2.boundingRect((coverage > 80).view(np.uint8))
    x, y = x + layer.box[0], y + layer.box[1]
    return Matte(coverage, shadow, opacity, (x, y, x + width, y + height) if width else layer.box)


def _kind(layer: Layer) -> int:
    """Return the class index of a layer's kind."""
    return KINDS.index(layer.kind) if layer.kind else UNKNOWN


class DesignExamples:
    """The source of one design's training examples. It keeps what they share, since a design is used several times."""

    def __init__(self, design: Design) -> None:
        self.design, self.picture = design, np.ascontiguousarray(design.image)
        self.mattes = [matte_of(layer) for layer in design.layers]

    @cached_property
    def _page(self) -> Example:
        """The finder's example before augmentation."""
        design = self.design
        size = nearest_size(design.size, PAGE_SIZES)
        grid = size[0] // CELL, size[1] // CELL
        to_cells = np.tile(np.divide(grid, design.size), 2)
        masks = np.zeros((LAYER_SLOTS, grid[1], grid[0]), bool)
        owners = np.full(grid[::-1], LAYER_SLOTS)
        boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (LAYER_SLOTS, 1))
        kinds = np.full(LAYER_SLOTS, UNKNOWN)
        for index, (layer, matte) in enumerate(list(zip(design.layers, self.mattes, strict=True))[-LAYER_SLOTS:]):
            x0, y0, x1, y1 = cells = rescale(matte.body, design.size, grid)
            part = cut_out(matte.coverage, rescale(cells, grid, design.size), layer.box[:2])
            shares = resize(part, (x1 - x0, y1 - y0))
            if layer.kind == "text":  # The gaps between letters and lines belong to the text.
                shares = cv2.morphologyEx((shares > 12) * np.uint8(255), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
            masks[index, y0:y1, x0:x1] = shares > 0.35 * shares.max()
            owners[masks[index]] = index
            boxes[index] = matte.body * to_cells
            kinds[index] = _kind(layer)
        cells_of = masks.reshape(LAYER_SLOTS, -1).astype(np.float32)
        under = np.triu(cells_of @ cells_of.T > 0, 1)
        return {"page": resize(self.picture, size), "owners": owners, "boxes": boxes, "kinds": kinds, "under": under}

    def page(self, rng: Generator) -> Example:
        """Return an example for the finder, with random colour changes and flips.

        Returns:
            These arrays, where L is `LAYER_SLOTS`:
            page: The picture, uint8 [H, W, 3].
            owners: The index of the topmost layer in each cell, or L for the background, [h, w].
            boxes: Each layer's box, in cells, [L, 4].
            kinds: Each layer's class index, [L].
            under: Whether layer i lies under layer j, [L, L].
        """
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
        """Return an example for matting: a random layer as the splitter would meet it, in an exact or a loose box.

        Returns:
            These arrays, where P is `PATCH`:
            cues: The coarse stage's input, [h, w, CUES].
            truth: The coverage and the shadow, uint8 [h, w, 2].
            kind, opacity: The layer's class index and its opacity.
            details: The fine stage's input, [PATCHES, P, P, 5].
            fine_truth: The coverage in those windows, uint8 [PATCHES, P, P].
            places: Where their pixels lie in the crop, from −1 to 1, [PATCHES, P, P, 2].
        """
        odds = np.array([KIND_WEIGHTS[layer.kind] for layer in self.design.layers])
        index = int(rng.choice(len(odds), p=odds / odds.sum()))
        layer, matte = self.design.layers[index], self.mattes[index]
        box = self._box(rng, index)
        region = region_around(box)
        picture, hidden = self._uncovered(rng, index, region)
        picture = cv2.transform(picture, np.eye(3)[rng.permutation(3)])
        box, page = (relative_to(x, region) for x in (box, (0, 0, *self.design.size)))
        crop = crop_of(picture, hidden, box, page)
        truth = cv2.merge([cut_out(x, region, layer.box[:2]) for x in (matte.coverage, matte.shadow)])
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
        """Return a box for a layer: half of the time an exact one, otherwise one with random errors."""
        box, body = self.design.layers[index].box, self.mattes[index].body
        if rng.random() < 0.5:
            return box if rng.random() < 0.8 else body
        sides = np.tile(np.subtract(body[2:], body[:2]), 2)
        scale = (0.03 * sides + 0.03 * sides.min() + 3) * rng.uniform(0.2, 1)
        # A person draws a box too large, while the finder errs both ways.
        growth = rng.uniform(0, 2, 4) * scale if rng.random() < 0.45 else rng.normal(0.1, 0.6, 4) * scale
        growth = np.maximum(growth, -0.2 * sides) * [-1, -1, 1, 1]
        return snap((body + growth).round().tolist(), self.design.size, 1)

    def _uncovered(self, rng: Generator, index: int, region: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return a region of the picture as peeling the upper layers would leave it, and the mask of what they hide."""
        picture = cut_out(self.picture, region)
        hidden, tinted = np.zeros((2, *picture.shape[:2]), np.uint8)
        for layer, matte in zip(self.design.layers[index + 1 :], self.mattes[index + 1 :], strict=True):
            is_missed = rng.random() < 0.04  # As if nobody had given its box.
            if is_missed or not overlap(layer.box, region):
                continue
            coverage = cut_out(matte.coverage, region, layer.box[:2])
            if matte.opacity < 0.9:  # A translucent layer is divided out, and hides only what is under its edge.
                tinted |= coverage
                coverage = cv2.morphologyEx(coverage, cv2.MORPH_GRADIENT, SQUARE)
            elif matte.shadow.any():
                tinted |= cut_out(matte.shadow, region, layer.box[:2])
            hidden |= coverage > 24
        if tinted.any():  # The splitter never removes a tint or a shadow exactly, so a little of it is left here too.
            untinted = self._stack(index, region)
            share = rng.uniform(0.8, 1.05)
            cv2.copyTo(cv2.addWeighted(untinted, share, picture, 1 - share, 0), tinted, picture)
        return picture, cv2.dilate(hidden, SQUARE, iterations=int(rng.integers(1, 3)))

    def _stack(self, index: int, region: Box) -> np.ndarray:
        """Return a region of the composite of the background and the layers up to `index`."""
        canvas = Image.fromarray(cut_out(self.design.background, region)).copy()
        for layer in self.design.layers[: index + 1]:
            if overlap(layer.box, region):
                canvas.alpha_composite(Image.fromarray(cut_out(layer.pixels, region, layer.box[:2])))
        return np.ascontiguousarray(on_grey(np.asarray(canvas)))


def _patches(rng: Generator, crop: Crop, coverage: np.ndarray, small: np.ndarray) -> Example:
    """Return the fine stage's windows, mostly on the layer's edge. `small` is the coverage at the coarse size."""
    zoom = (coverage.size / small.size) ** 0.5
    if zoom > MAX_ZOOM:
        crop = crop.scaled(MAX_ZOOM / zoom)
        coverage = resize(coverage, size_of(crop.pixels))
    size = np.array(size_of(coverage))
    edge = np.argwhere(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, SQUARE) > 60)[:, ::-1] / size_of(small)
    details, truths, places = [], [], []
    for _ in range(PATCHES):
        centre = edge[rng.integers(len(edge))] if len(edge) and rng.random() < 0.8 else rng.random(2)
        x, y = np.clip(centre * size + rng.uniform(-0.9, -0.1, 2) * PATCH, 0, np.maximum(size - PATCH, 0)).astype(int)
        window = x, y, x + PATCH, y + PATCH
        details.append(crop.detail(window))
        truths.append(cut_out(coverage, window))
        steps = (np.arange(PATCH)[:, None] + (x + 0.5, y + 0.5)) / size * 2 - 1
        places.append(np.stack(np.meshgrid(steps[:, 0], steps[:, 1]), -1))
    return {"details": np.stack(details), "fine_truth": np.stack(truths), "places": np.stack(places, dtype=np.float32)}
