"""Which cells of which slots are tokens, and in what order."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layered_flux.designs.boxes import Size, Slots, snap
from trainkeel.errors import UserError


class Layout:
    """The grid cells that each slot's box touches: row by row, slot after slot.

    Attributes:
        ids: The slot, row and column of each token, [N, 3].
        boxes: Whole pixels, not snapped to the grid, [L, 4]; zero for an absent slot.
    """

    def __init__(self, boxes: Slots, size: Size, grid: int) -> None:
        self.size, self.rows, self.columns = size, size[1] // grid, size[0] // grid
        covered = np.zeros((len(boxes), self.rows, self.columns), bool)
        for slot, box in enumerate(boxes):
            if box is not None:
                x0, y0, x1, y1 = (edge // grid for edge in snap(box, size, grid))
                covered[slot, y0:y1, x0:x1] = True
        self.ids = torch.from_numpy(np.argwhere(covered)).contiguous()
        self.boxes = torch.tensor([(0, 0, 0, 0) if box is None else snap(box, size, 1) for box in boxes])

    @property
    def places(self) -> Tensor:
        """Each token's number among the cells of one canvas, [N]."""
        return self.ids[:, 1] * self.columns + self.ids[:, 2]

    def pack(self, canvases: Tensor) -> Tensor:
        """[L, C, rows·p, columns·p] → [N, C·p·p]."""
        if canvases.ndim != 4 or len(canvases) != len(self.boxes) or canvases.shape[2] % self.rows:
            raise UserError(f"expected [{len(self.boxes)}, C, h, w] for these boxes, got {list(canvases.shape)}")
        slot, row, column = self.ids.to(canvases.device).unbind(1)
        cells: Tensor = canvases.unflatten(3, (self.columns, -1)).unflatten(2, (self.rows, -1))
        return cells[slot, :, row, :, column].flatten(1)

    def unpack(self, tokens: Tensor, channels: int) -> Tensor:
        """The inverse of `pack`, with zero outside the boxes."""
        patch = math.isqrt(tokens.shape[1] // channels)
        slot, row, column = self.ids.to(tokens.device).unbind(1)
        cells = tokens.new_zeros(len(self.boxes), channels, self.rows, patch, self.columns, patch)
        cells[slot, :, row, :, column] = tokens.reshape(-1, channels, patch, patch)
        return cells.flatten(4).flatten(2, 3)


def patches(canvas: Tensor, patch: int) -> Tensor:
    """All cells of one canvas, row by row: [C, h, w] → [h·w / p², C·p·p]."""
    cells: Tensor = canvas.unflatten(2, (-1, patch)).unflatten(1, (-1, patch))
    return cells.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)


def build_layer_mask(n_layers: int, H_lat: int, W_lat: int, list_layer_box: Sequence[Sequence[float] | None]) -> Tensor:
    """float32 [n, 1, H_lat, W_lat]: 1 in each layer's box // 8."""
    if len(list_layer_box) > n_layers:
        raise UserError(f"there are {len(list_layer_box)} boxes for {n_layers} layers")
    mask = torch.zeros(n_layers, 1, H_lat, W_lat, dtype=torch.float32)
    for layer, box in enumerate(list_layer_box):
        if box is not None:
            x0, y0, x1, y1 = (max(int(edge // 8), 0) for edge in box)
            mask[layer, :, y0:y1, x0:x1] = 1
    return mask
