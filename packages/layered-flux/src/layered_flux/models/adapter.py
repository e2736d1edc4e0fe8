"""The ControlNet through which a fine-tuned FLUX sees the flat picture."""

import math
import re
from dataclasses import replace

from torch import Tensor, nn

from layered_flux.models.backbone import Residuals
from layered_flux.models.inputs import Inputs
from layered_flux.models.trunk import FluxShape, Trunk


class Adapter(Trunk):
    """A ControlNet of the size `shape`, whose residuals are spread evenly over the blocks of a backbone.

    Blocks whose output would reach no backbone block are not built. With 6 blocks for FLUX's 19, that is the last.

    Attributes:
        sources: For each backbone block, the index of the adapter block that gives its residual.
    """

    def __init__(self, shape: FluxShape, backbone: FluxShape, extra_channels: int = 4) -> None:
        double = _spread(shape.num_layers, backbone.num_layers)
        single = _spread(shape.num_single_layers, backbone.num_single_layers)
        # The single blocks follow the double ones, so with any single block all double blocks are needed.
        n_double = shape.num_layers if single else len(set(double))
        n_single, dim = len(set(single)), shape.dim
        super().__init__(replace(shape, num_layers=n_double, num_single_layers=n_single))
        self.sources = dict(enumerate(double)) | {backbone.num_layers + j: n_double + i for j, i in enumerate(single)}
        self.controlnet_x_embedder = _zero_linear(shape.in_channels + extra_channels, dim)
        self.controlnet_blocks = nn.ModuleList(_zero_linear(dim, dim) for _ in range(n_double))
        self.controlnet_single_blocks = nn.ModuleList(_zero_linear(dim, dim) for _ in range(n_single))
        self._declared = shape

    def is_unbuilt(self, key: str) -> bool:
        """Return whether a stored weight belongs to a block that the config declares but that was not built."""
        found = re.match(r"(transformer|controlnet|single_transformer|controlnet_single)_blocks\.(\d+)\.", key)
        if found is None:
            return False
        count = "num_single_layers" if "single" in found[1] else "num_layers"
        return int(found[2]) in range(getattr(self.shape, count), getattr(self._declared, count))

    def forward(self, tokens: Tensor, sigma: Tensor, inputs: Inputs, slot_embedding: Tensor) -> Residuals:
        """Return the residual [B, N, D] for each block of the backbone."""
        projections, outputs = [*self.controlnet_blocks, *self.controlnet_single_blocks], []

        def after(index: int, h: Tensor) -> Tensor:
            outputs.append(inputs.adapter_scale * projections[index](h))
            return h

        added = self.controlnet_x_embedder(inputs.image.to(self.dtype)) + slot_embedding
        self.run_blocks(tokens, added, sigma, inputs, after)
        return {block: outputs[source] for block, source in self.sources.items()}


def _spread(residuals: int, blocks: int) -> list[int]:
    """Return for each of `blocks` the index of its residual, as diffusers assigns them."""
    return [block // math.ceil(blocks / residuals) for block in range(blocks)] if residuals else []


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
