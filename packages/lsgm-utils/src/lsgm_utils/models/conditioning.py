"""The embedding of what a prior is conditioned on: a class or a vector."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainkeel.errors import UserError


class ClassEmbedding(nn.Module):
    """Embeds labels [B] as [B, width]. The label `len(classes)` is the null class, whose embedding stays zero."""

    def __init__(self, classes: Sequence[str], width: int) -> None:
        super().__init__()
        self.classes, self.width = tuple(classes), width
        self.table = nn.Embedding(len(classes) + 1, width, padding_idx=len(classes))
        nn.init.zeros_(self.table.weight)  # A prior that starts from an unconditional one then predicts as that did.

    def forward(self, labels: Tensor) -> Tensor:
        embedded: Tensor = self.table(labels)
        return embedded

    def checked(self, labels: Tensor, count: int) -> Tensor:
        """Return a caller's labels on this module's device, if there are `count` of them and all are known."""
        if labels.shape != (count,) or labels.is_floating_point():
            raise UserError(f"conditions: expected integer labels [{count}], got {labels.dtype} {list(labels.shape)}")
        # Labels on another device are not checked, because that would wait for it.
        if labels.is_cpu and ((labels < 0) | (labels > len(self.classes))).any():
            raise UserError(f"conditions: labels must be from 0 to {len(self.classes)}, which is the null class")
        return labels.to(self.table.weight.device, torch.int64)


class VectorEmbedding(nn.Module):
    """Embeds vectors [B, size] as [B, width], after standardising each element by `mean` and `std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size, self.width = size, width
        self.into, self.out = nn.Linear(size, width), nn.Linear(width, width)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def forward(self, vectors: Tensor) -> Tensor:
        embedded: Tensor = self.out(nn.functional.silu(self.into((vectors - self.mean) / self.std)))
        return embedded

    def fit_scale(self, vectors: Tensor) -> None:
        """Measure `mean` and `std` on training vectors [n, size]. An element that never varies keeps its scale."""
        std, mean = torch.std_mean(vectors.double(), 0, correction=0)
        self.mean.copy_(mean.float())
        self.std.copy_(std.masked_fill(std == 0, 1).float())

    def checked(self, vectors: Tensor, count: int) -> Tensor:
        """Return a caller's vectors on this module's device, if they are [count, size]."""
        if vectors.shape != (count, self.size):
            raise UserError(f"conditions: expected vectors [{count}, {self.size}], got {list(vectors.shape)}")
        return vectors.to(self.mean)


Embedding = ClassEmbedding | VectorEmbedding
