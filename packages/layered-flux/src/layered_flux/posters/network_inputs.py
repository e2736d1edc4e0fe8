"""The networks' inputs. Training and splitting both build them here, so that the two cannot drift apart."""

from typing import NamedTuple

import cv2
import numpy as np

from layered_flux.designs.boxes import Box, Size
from layered_flux.designs.pictures import size_of
from layered_flux.posters.image_ops import cut_out, largest_channel, local_range, resize
from layered_flux.posters.pyramid import push_pull

# Pictures are stretched to the nearest of a few shapes, so that they can be batched.
PAGE_SIZES = ((288, 288), (224, 352), (352, 224), (512, 160), (160, 512))
CROP_SIZES = ((128, 128), (256, 64))
CUES = 16  # The number of input channels of the coarse stage. `cues_of` lists them.
COORDINATES = slice(13, 15)  # The cues that hold a pixel's x and y.
MAX_ZOOM = 7.0  # The largest factor by which the fine stage is trained to upsample the coarse matte.


def nearest_size(size: Size, sizes: tuple[Size, ...]) -> Size:
    """Return the one of `sizes` whose aspect is closest to that of `size`."""
    return min(sizes, key=lambda other: abs(np.log(other[0] / other[1] * size[1] / size[0])))


def region_around(box: Box) -> Box:
    """Return the box with a margin, which shows what surrounds the layer. It may reach past the page."""
    width, height = box[2] - box[0], box[3] - box[1]
    across, down = (max(6, round(0.04 * length + 0.06 * (width * height) ** 0.5)) for length in (width, height))
    return box[0] - across, box[1] - down, box[2] + across, box[3] + down


class Crop(NamedTuple):
    """The region around one box, with the layers above it removed.

    Attributes:
        pixels: uint8 [H, W, 4]. Alpha is 255 where the picture is visible. Elsewhere all four channels are zero.
        box: The layer's box, in the crop's coordinates.
        page: The whole picture's box, in the crop's coordinates.
    """

    pixels: np.ndarray
    box: Box
    page: Box

    @property
    def is_tall(self) -> bool:
        """Whether the crop must be transposed, since `CROP_SIZES` has a wide shape but no tall one."""
        width, height = size_of(self.pixels)
        return height > 2 * width

    def transposed(self) -> "Crop":
        box, page = ((y0, x0, y1, x1) for x0, y0, x1, y1 in (self.box, self.page))
        return Crop(cv2.transpose(self.pixels), box, page)

    def scaled(self, scale: float) -> "Crop":
        width, height = size_of(self.pixels)
        size = max(1, round(width * scale)), max(1, round(height * scale))
        scales = np.tile(np.divide(size, (width, height)), 2)
        box, page = (tuple(np.rint(x * scales).astype(int).tolist()) for x in (self.box, self.page))
        return Crop(resize(self.pixels, size), box, page)

    def detail(self, window: Box) -> np.ndarray:
        """Return a window at full resolution, float32 [h, w, 5]: RGB, the visible mask and the box's mask."""
        detail = np.zeros((window[3] - window[1], window[2] - window[0], 5), np.float32)
        detail[..., :4] = cut_out(self.pixels, window) / np.float32(255)
        x0, y0, x1, y1 = (max(value - window[i % 2], 0) for i, value in enumerate(self.box))
        detail[y0:y1, x0:x1, 4] = 1
        return detail


def crop_of(picture: np.ndarray, hidden: np.ndarray, box: Box, page: Box) -> Crop:
    """Return a crop, given a region of the picture [H, W, 3] and the uint8 mask [H, W] of what upper layers hide."""
    visible = np.zeros_like(hidden)
    on_page = slice(max(page[1], 0), page[3]), slice(max(page[0], 0), page[2])
    visible[on_page] = hidden[on_page] == 0
    pixels = cv2.cvtColor(picture, cv2.COLOR_RGB2RGBA)
    return Crop(cv2.bitwise_and(pixels, pixels, mask=visible), box, page)


def cues_of(crop: Crop) -> np.ndarray:
    """Return the input of the matting network's coarse stage, float32 [h, w, CUES], in one of `CROP_SIZES`.

    The channels are:
        0-2: The colours in [0, 1], with hidden pixels inpainted.
        3-5: The masks of what is visible, of the box, and of what lies off the page.
        6-9: The difference from a background that is interpolated from around the box, and its magnitude.
        10: The edge strength.
        11, 12: See `_colour_evidence` and `_enclosure`.
        13, 14: The pixel's x and y, from −1 to 1.
        15: The log of the factor by which the crop was scaled down.
    """
    size = size_of(crop.pixels)
    width, height = small_size = nearest_size(size, CROP_SIZES)
    small = resize(crop.pixels, small_size).astype(np.float32)
    visible = small[..., 3] / 255
    colours = small[..., :3] / np.maximum(small[..., 3:], 1)
    if visible.min() < 0.5:
        colours = push_pull(colours, visible >= 0.5)
    inside, on_page = (_box_mask(box, size, small_size) for box in (crop.box, crop.page))
    around = (visible >= 0.5) & (inside < 0.01)
    difference = colours - push_pull(colours, around)
    edges = local_range(colours, 2)

    cues = np.empty((height, width, CUES), np.float32)
    cues[..., :3] = colours
    cues[..., 3] = visible
    cues[..., 4] = 2 * inside - 1
    cues[..., 5] = 1 - on_page
    cues[..., 6:9] = 2 * difference
    cues[..., 9] = np.tanh(12 * largest_channel(np.abs(difference)))
    cues[..., 10] = np.tanh(10 * edges)
    cues[..., 11] = _colour_evidence(colours, around, visible * inside)
    cues[..., 12] = _enclosure(edges, visible >= 0.5, around)
    cues[..., COORDINATES] = np.dstack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
    cues[..., 15] = np.log(size[0] * size[1] / (width * height)) / 4
    return cues


def _box_mask(box: Box, size: Size, small: Size) -> np.ndarray:
    """Return the share of each pixel that lies in a box, once a picture of `size` is resized to `small`."""
    shares = []
    for axis in (0, 1):
        near, far = (box[axis + side] * small[axis] / size[axis] for side in (0, 2))
        starts = np.arange(small[axis], dtype=np.float32)
        shares.append((np.minimum(starts + 1, far) - np.maximum(starts, near)).clip(0))
    return np.outer(shares[1], shares[0])


def _colour_evidence(colours: np.ndarray, around: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return how much commoner each pixel's colour is inside the box than around it, from −1 to 1."""
    # Each colour falls into one of 12 × 12 × 12 histogram bins.
    bins = (colours.clip(0, 1) * 11.99).astype(np.int32) @ np.array([144, 12, 1], np.int32)
    within, outside = (np.bincount(bins.ravel(), x.ravel(), 12**3) / (x.sum() + 1) for x in (inside, around))
    return np.asarray(((within - outside) / (within + outside + 1e-4))[bins])


def _enclosure(edges: np.ndarray, visible: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Return how strong an edge a path from outside the box must cross to reach each pixel, from 0 to 1."""
    enclosed = np.zeros_like(edges)
    for strength in (0.02, 0.06, 0.18):
        count, labels = cv2.connectedComponents(((edges < strength) & visible).view(np.uint8), connectivity=4)
        is_open = np.bincount(labels[around], minlength=count) > 0
        is_open[0] = False  # Label 0 is the edges themselves.
        enclosed += ~is_open[labels]
    return np.asarray(enclosed / 3)
