"""NVAE's regularisers, which keep a deep network smooth (Vahdat and Kautz, 2020, section 3.2)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lsgm_utils.models.convolution import NormalisedConv

ITERATIONS = 4
FIRST_ITERATIONS = 40


class SpectralPenalty:
    """The sum of all convolutions' largest singular values, by a power iteration that continues across steps."""

    def __init__(self, model: nn.Module) -> None:
        self.by_shape: dict[str, list[nn.Conv2d | nn.ConvTranspose2d]] = {}  # Equal shapes form one batch.
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                self.by_shape.setdefault(f"{len(layer.weight)}x{layer.weight[0].numel()}", []).append(layer)
        self.vectors = {
            shape: torch.randn(len(layers), len(layers[0].weight), 1).to(layers[0].weight)
            for shape, layers in self.by_shape.items()
        }

    def __call__(self, first: bool = False) -> Tensor:
        """Advance the power iteration and return the penalty. The `first` call iterates longer, from random vectors."""
        values = []
        for shape, layers in self.by_shape.items():
            kernels = [x.kernel() if isinstance(x, NormalisedConv) else x.weight for x in layers]
            matrices = torch.stack([kernel.flatten(1) for kernel in kernels])  # [layers, outputs, inputs]
            left = self.vectors[shape]  # [layers, outputs, 1]
            with torch.no_grad():
                for _ in range(FIRST_ITERATIONS if first else ITERATIONS):
                    right = F.normalize(matrices.mT @ left, dim=1, eps=1e-30)
                    left = F.normalize(matrices @ right, dim=1, eps=1e-30)
                # A kernel that is zero, or that overflows, would otherwise lose its vector for good.
                self.vectors[shape] = torch.where(left.norm(dim=1, keepdim=True) > 0, left, self.vectors[shape])
            values.append((left.mT @ matrices @ right).sum())
        return torch.stack(values).sum()

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.vectors

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.vectors = {shape: state[shape].to(vector) for shape, vector in self.vectors.items()}


def norm_gains(model: nn.Module) -> list[Tensor]:
    """Return the learned scales of all normalisation layers."""
    layers = (x for x in model.modules() if isinstance(x, _NormBase | nn.GroupNorm | nn.LayerNorm))
    return [layer.weight for layer in layers if layer.weight is not None]


def gain_penalty(gains: list[Tensor]) -> Tensor:
    """Return the sum, over the normalisation layers, of each one's largest absolute gain."""
    return torch.stack([gain.abs().amax() for gain in gains]).sum()
