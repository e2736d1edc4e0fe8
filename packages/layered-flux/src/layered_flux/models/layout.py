"""The token layout: which grid cells of which slots become tokens, and in what order."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layered_flux.designs.boxes import Size, Slots, snap
from trainkeel.errors import UserError


class Layout:
    """The tokens of one design: the grid cells that each slot's box touches, row by row and slot after slot.

    Attributes:
        ids: The slot, row and column of each token, [N, 3].
        boxes: The boxes in whole pixels, not snapped to the grid, [L, 4]. An absent slot has zeros.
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
        """The index of each token's cell within one canvas, [N]."""
        return self.ids[:, 1] * self.columns + self.ids[:, 2]

    def pack(self, canvases: Tensor) -> Tensor:
        """Gather the tokens [N, C·p·p] from canvases [L, C, rows·p, columns·p]."""
        if canvases.ndim != 4 or len(canvases) != len(self.boxes) or canvases.shape[2] % self.rows:
            raise UserError(f"expected [{len(self.boxes)}, C, h, w] for these boxes, got {list(canvases.shape)}")
        slot, row, column = self.ids.to(canvases.device).unbind(1)
        cells: Tensor = canvases.unflatten(3, (self.columns, -1)).unflatten(2, (self.rows, -1))
        return cells[slot, :, row, :, column].flatten(1)

    def unpack(self, tokens: Tensor, channels: int) -> Tensor:
        """Invert `pack`. The canvases are zero outside the boxes."""
        patch = math.isqrt(tokens.shape[1] // channels)
        slot, row, column = self.ids.to(tokens.device).unbind(1)
        cells = tokens.new_zeros(len(self.boxes), channels, self.rows, patch, self.columns, patch)
        cells[slot, :, row, :, column] = tokens.reshape(-1, channels, patch, patch)
        return cells.flatten(4).flatten(2, 3)


def patches(canvas: Tensor, patch: int) -> Tensor:
    """Cut one canvas [C, h, w] into all its cells, row by row, [h·w / p², C·p·p]."""
    cells: Tensor = canvas.unflatten(2, (-1, patch)).unflatten(1, (-1, patch))
    return cells.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)


def build_layer_mask(n_layers: int, H_lat: int, W_lat: int, list_layer_box: Sequence[Sequence[float] | None]) -> Tensor:
    """Build the mask of each layer's box at the resolution of the latents, which is an eighth of the pixels'.

    Args:
        n_layers: The number of masks.
        H_lat: The height of the latents.
        W_lat: The width of the latents.
        list_layer_box: Each layer's (x0, y0, x1, y1) in pixels, or None for an empty mask.

    Returns:
        float32 [n_layers, 1, H_lat, W_lat], which is 1 inside the boxes and 0 elsewhere.

    Raises:
        UserError: If there are more boxes than layers.

    Example:
        >>> build_layer_mask(1, 2, 3, [(8, 0, 24, 8)])[0, 0]
        tensor([[0., 1., 1.],
                [0., 0., 0.]])
    """
    if len(list_layer_box) > n_layers:
        raise UserError(f"there are {len(list_layer_box)} boxes for {n_layers} layers")
    mask = torch.zeros(n_layers, 1, H_lat, W_lat, dtype=torch.float32)
    for layer, box in enumerate(list_layer_box):
        if box is not None:
            x0, y0, x1, y1 = (max(int(edge // 8), 0) for edge in box)
            mask[layer, :, y0:y1, x0:x1] = 1
    return mask
