"""Run a model of one fixed size over a picture of any size, in overlapping tiles. This module needs torch.

The model maps a tile of pixels to a grid of codes, with one cell for each square of `stride` pixels. Tiles overlap by
half. A cell takes its code from the tile in which it is most central, so a picture has exactly one code for each cell.
Decoded tiles are blended, with weights that fall towards their edges.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # Height, width.
MIN_WEIGHT = 1e-6  # Tiles of a single cell cannot overlap.
MAX_BATCH_PIXELS = 2**18  # The tiles of one batch hold at most about this many pixels.


class TileCodec(ABC):
    """A model that turns tiles into grids of codes and back.

    Attributes:
        shape: The shape of a tile, (C, H, W).
        stride: The side of a cell, in pixels. It divides H and W.
        bits_per_cell: The size of a cell's codes, or None if they are continuous.
        fingerprint: Identifies the weights, so that codes are not decoded by another model.
    """

    shape: tuple[int, int, int]
    stride: int
    bits_per_cell: float | None
    fingerprint: str

    @abstractmethod
    def encode(self, tiles: Tensor) -> Tensor:
        """Map tiles [B, C, H, W] in [-1, 1] to codes [B, H / stride, W / stride, depth]."""

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor:
        """Map such codes to tiles."""

    @abstractmethod
    def check(self, codes: np.ndarray, name: str) -> None:
        """Raise a `UserError` unless codes [rows, columns, depth] from the file `name` can be decoded."""

    @property
    def cells(self) -> Size:
        """The size of a tile, in cells."""
        return self.shape[1] // self.stride, self.shape[2] // self.stride

    def grid_of(self, size: Size) -> Size:
        """Return the rows and columns of codes for a picture. It is padded to whole cells, and to at least one tile."""
        rows, columns = (max(-(-side // self.stride), least) for side, least in zip(size, self.cells, strict=True))
        return rows, columns


def encode_picture(codec: TileCodec, picture: np.ndarray) -> np.ndarray:
    """Return the codes [rows, columns, depth] of a picture [C, H, W] in [-1, 1]."""
    (height, width), stride = codec.cells, codec.stride
    grid = codec.grid_of((picture.shape[1], picture.shape[2]))
    padding = [(0, cells * stride - side) for cells, side in zip(grid, picture.shape[1:], strict=True)]
    padded = np.pad(picture, [(0, 0), *padding], mode="edge")
    own_rows, own_columns = _central_parts(grid[0], height), _central_parts(grid[1], width)
    codes = None
    for places in _batches(codec, grid):
        tiles = [padded[:, y * stride : (y + height) * stride, x * stride : (x + width) * stride] for y, x in places]
        encoded = codec.encode(torch.from_numpy(np.stack(tiles))).cpu().numpy()
        codes = np.empty((*grid, encoded.shape[-1]), encoded.dtype) if codes is None else codes
        for (y, x), tile in zip(places, encoded, strict=True):
            codes[y : y + height, x : x + width][own_rows[y], own_columns[x]] = tile[own_rows[y], own_columns[x]]
    assert codes is not None
    return codes


def decode_picture(codec: TileCodec, codes: np.ndarray, size: Size) -> np.ndarray:
    """Return the picture [C, H, W] in [-1, 1] of that size, from its codes [rows, columns, depth]."""
    (height, width), stride = codec.cells, codec.stride
    grid = codes.shape[0], codes.shape[1]
    total = np.zeros((codec.shape[0], grid[0] * stride, grid[1] * stride), np.float32)
    weights = np.zeros(total.shape[1:], np.float32)
    for places in _batches(codec, grid):
        batch = np.stack([codes[y : y + height, x : x + width] for y, x in places])
        for (y, x), tile in zip(places, codec.decode(torch.from_numpy(batch)).float().cpu().numpy(), strict=True):
            rows, columns = slice(y * stride, (y + height) * stride), slice(x * stride, (x + width) * stride)
            weight = _window(rows, total.shape[1])[:, None] * _window(columns, total.shape[2])
            total[:, rows, columns] += weight * tile
            weights[rows, columns] += weight
    total /= weights
    return total.clip(-1, 1, out=total)[:, : size[0], : size[1]]


def tile_starts(length: int, tile: int) -> list[int]:
    """Return the first cell of each tile along one axis. The last tile ends with the axis."""
    return [*range(0, length - tile, max(1, tile // 2)), length - tile]


def _central_parts(length: int, tile: int) -> dict[int, slice]:
    """Return, for each tile's start, the cells within that tile that are nearer to its middle than to another's."""
    starts = tile_starts(length, tile)
    borders = [0, *((before + after + tile) // 2 for before, after in pairwise(starts)), length]
    return {start: slice(borders[i] - start, borders[i + 1] - start) for i, start in enumerate(starts)}


def _batches(codec: TileCodec, grid: Size) -> Iterator[list[Size]]:
    """Yield the first row and column of each tile, a batch at a time."""
    places = list(product(tile_starts(grid[0], codec.cells[0]), tile_starts(grid[1], codec.cells[1])))
    count = max(1, MAX_BATCH_PIXELS // (codec.shape[1] * codec.shape[2]))
    for first in range(0, len(places), count):
        yield places[first : first + count]


def _window(tile: slice, length: int) -> np.ndarray:
    """Return a tile's weights along an axis of `length` pixels.

    They are 1 in its middle, and fall to 0 an eighth from each end, unless that end is the picture's own.
    """
    side = tile.stop - tile.start
    from_start = np.arange(side) + (0.5 if tile.start > 0 else np.inf)
    from_end = np.arange(side)[::-1] + (0.5 if tile.stop < length else np.inf)
    return np.asarray((4 * np.minimum(from_start, from_end) / side - 0.5).clip(MIN_WEIGHT, 1), np.float32)
