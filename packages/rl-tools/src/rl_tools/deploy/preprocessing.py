"""The conversions of `Input.convert` and `Actions.for_env`, as tensor operations that ONNX can hold."""

import numpy as np
import PIL.Image
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_tools.models.observations import Input
from rl_tools.spaces.actions import Actions, box_range
from rl_tools.spaces.trees import choices, leaves

FIXED_POINT = 2**22  # Pillow resizes pixels with weights of this precision.


class ObservationIn(nn.Module):
    """Converts one leaf of an observation, in the shape and type of its space, to what the networks take."""

    def __init__(self, kind: Input) -> None:
        super().__init__()
        self.kind = kind
        sides = (kind.space.shape or ())[kind.height_axis : kind.height_axis + 2]
        self.resizes = kind.is_image and sides != kind.shape[:2]
        if self.resizes:
            resampling = _bilinear_weights if kind.is_pixels else _nearest_indices
            self.rows, self.columns = (resampling(old, new) for old, new in zip(sides, kind.shape, strict=False))

    def forward(self, x: Tensor) -> Tensor:
        kind = self.kind
        if isinstance(kind.space, spaces.Discrete | spaces.MultiDiscrete):
            entries = zip(x.reshape(-1).long(), *choices(kind.space), strict=True)
            return torch.cat([value == torch.arange(first, first + n) for value, n, first in entries]).float()
        if not kind.is_image:
            return x.reshape(-1).float()
        x = x.float().movedim((kind.height_axis, kind.height_axis + 1), (0, 1))
        x = x.reshape(*x.shape[:2], -1)  # [H, W, C]
        if not kind.is_pixels:
            x = torch.where(x.isfinite(), x, 0)
        if not self.resizes:
            return x
        if not kind.is_pixels:
            return x[self.rows][:, self.columns]
        # Pillow resizes along the width and then along the height, and rounds to whole pixel values after each.
        x = x.permute(2, 0, 1).double()
        x = (x @ self.columns.T + 0.5).floor()
        return (self.rows @ x + 0.5).floor().permute(1, 2, 0).float()


def _bilinear_weights(old: int, new: int) -> Tensor:
    """Return the weights [new, old] of a triangle filter that widens when it shrinks a picture."""
    scale = old / new
    distances = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * scale)
    weights = (1 - distances / max(scale, 1)).clip(min=0)
    weights /= weights.sum(1, keepdims=True)
    return torch.from_numpy(np.floor(weights * FIXED_POINT + 0.5) / FIXED_POINT)


def _nearest_indices(old: int, new: int) -> Tensor:
    """Return the positions [new] that Pillow picks, by letting it resize a row of all positions."""
    positions = PIL.Image.fromarray(np.arange(old, dtype=np.float32)[None])
    return torch.tensor(np.asarray(positions.resize((new, 1), PIL.Image.Resampling.NEAREST))[0]).long()


def action_out(action: Tensor, actions: Actions) -> list[Tensor]:
    """Convert an action [A] to a value for each leaf of the action space, in that leaf's shape, type and units."""
    values = []
    box_at, choice_at = 0, actions.continuous  # Where the next leaf of each kind starts in the vector.
    for _, leaf in leaves(actions.space):
        if isinstance(leaf, spaces.Box):
            low, high = (torch.tensor(end.ravel(), dtype=torch.float32) for end in box_range(leaf))
            value = low + (action[box_at : box_at + len(low)].clamp(-1, 1) + 1) / 2 * (high - low)
            value = (value if leaf.low.dtype.kind == "f" else value.round()).maximum(low).minimum(high)
            box_at += len(low)
        else:
            picks = []
            for n, first in zip(*choices(leaf), strict=True):
                picks.append(action[choice_at : choice_at + n].argmax() + first)
                choice_at += n
            value = torch.stack(picks)
        values.append(value.reshape(leaf.shape or ()).to(torch.from_numpy(np.zeros(0, leaf.dtype)).dtype))
    return values
