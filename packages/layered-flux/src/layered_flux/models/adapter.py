"""The ControlNet through which a fine-tuned FLUX sees the flat picture."""

import re
from dataclasses import replace

from torch import Tensor, nn

from layered_flux.models.backbone import Residuals
from layered_flux.models.inputs import Inputs
from layered_flux.models.trunk import FluxShape, Trunk


class Adapter(Trunk):
    """Blocks of `shape` whose residuals are spread evenly over the blocks of `backbone`.

    Those whose result would reach none of them are not built: of 6 blocks before FLUX's 19, the last.
    """

    def __init__(self, shape: FluxShape, backbone: FluxShape, extra_channels: int = 4) -> None:
        double = _spread(shape.num_layers, backbone.num_layers)
        single = _spread(shape.num_single_layers, backbone.num_single_layers)
        live = shape.num_layers if single else len(set(double))  # Single blocks need all double ones before them.
        super().__init__(replace(shape, num_layers=live, num_single_layers=len(set(single))))
        self.sources = dict(enumerate(double)) | {backbone.num_layers + j: live + i for j, i in enumerate(single)}
        self.controlnet_x_embedder = _zero(shape.in_channels + extra_channels, shape.dim)
        self.controlnet_blocks = nn.ModuleList(_zero(shape.dim, shape.dim) for _ in self.transformer_blocks)
        self.controlnet_single_blocks = nn.ModuleList(
            _zero(shape.dim, shape.dim) for _ in self.single_transformer_blocks
        )
        self._declared = shape.num_layers, shape.num_single_layers

    def is_dead(self, key: str) -> bool:
        """Whether the key of a stored weight belongs to a block that was not built."""
        found = re.match(r"(transformer|controlnet|single_transformer|controlnet_single)_blocks\.(\d+)\.", key)
        if found is None:
            return False
        single = "single" in found[1]
        return (self.shape.num_layers, self.shape.num_single_layers)[single] <= int(found[2]) < self._declared[single]

    def forward(self, tokens: Tensor, sigma: Tensor, inputs: Inputs, slot_embedding: Tensor) -> Residuals:
        projections, outputs = [*self.controlnet_blocks, *self.controlnet_single_blocks], []

        def after(index: int, h: Tensor) -> Tensor:
            outputs.append(inputs.adapter_scale * projections[index](h))
            return h

        added = self.controlnet_x_embedder(inputs.image.to(self.dtype)) + slot_embedding
        self.run_blocks(tokens, added, sigma, inputs, after)
        return {block: outputs[source] for block, source in self.sources.items()}


def _spread(residuals: int, blocks: int) -> list[int]:
    """Each block's residual."""
    return [block // -(-blocks // residuals) for block in range(blocks)] if residuals else []


def _zero(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
