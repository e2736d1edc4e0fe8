"""A convolutional encoder or decoder on the grid of patches. Shapes: B batch, N patches, D width."""

import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.layers import full_precision


class _Block(nn.Module):
    """A residual block of two 3 × 3 convolutions, on features [B, rows, columns, D]."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        first, second = (nn.Conv2d(dim, dim, 3, padding=1) for _ in range(2))
        second.weight.detach().mul_(0.1)  # The block starts near the identity.
        self.convolutions = nn.ModuleList([first, second])

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.convolutions
        # The permutation is a view, in the channels-last layout that convolutions are fastest in.
        change: Tensor = second(F.silu(first(self.norm(x).permute(0, 3, 1, 2))))
        return x + change.permute(0, 2, 3, 1)


class ConvolutionalNetwork(nn.Module):
    """Stands in for a `Transformer` that has one input for each patch.

    No norm looks across positions, so an output depends only on the patches within 2 · `layers` of it. A picture can
    therefore be cut into overlapping tiles without changing its tokens.
    """

    def __init__(self, grid: tuple[int, int], layers: int, dim: int, input_dim: int, output_dim: int | None) -> None:
        super().__init__()
        self.grid = grid
        self.input_layer = nn.Linear(input_dim, dim)
        self.layers = nn.Sequential(*(_Block(dim) for _ in range(layers)))
        self.out = nn.Linear(dim, output_dim) if output_dim else None

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map [B, N, input_dim] to [B, N, output_dim or D]. The labels are not read."""
        x = self.layers(self.input_layer(x).float().unflatten(1, self.grid)).flatten(1, 2)
        with full_precision(x):
            return x if self.out is None else self.out(x)  # type: ignore[no-any-return]
