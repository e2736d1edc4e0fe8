"""The FLUX transformer, applied to the tokens of all slots at once."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import Tensor, nn

from layered_flux.models.inputs import Inputs
from layered_flux.models.trunk import FluxShape, Trunk

Residuals = Mapping[int, Tensor]  # What to add to the image tokens after each block, by the block's index.


class Backbone(Trunk):
    """Has the weights of diffusers' `FluxTransformer2DModel`, plus `layer_pe`, a learned embedding for each slot."""

    def __init__(self, shape: FluxShape, slots: int) -> None:
        super().__init__(shape)
        self.layer_pe = nn.Parameter(0.02 * torch.randn(1, slots, 1, 1, shape.dim))
        self.norm_out = AdaLayerNormContinuous(shape.dim, shape.dim, elementwise_affine=False, eps=1e-6)
        self.proj_out = nn.Linear(shape.dim, shape.in_channels)

    def slot_embedding(self, inputs: Inputs) -> Tensor:
        """Return the embedding of each token's slot, [B, N, D]."""
        return F.embedding(inputs.ids[..., 0], self.layer_pe.flatten(0, 3))

    def forward(
        self, tokens: Tensor, sigma: Tensor, inputs: Inputs, residuals: Residuals, added: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output tokens [B, N, C], and the features [B, N, D] that they were projected from."""
        embedding = self.slot_embedding(inputs)
        added = embedding if added is None else embedding + added

        def after(index: int, h: Tensor) -> Tensor:
            return h + residuals[index] if index in residuals else h

        features = self.norm_out(*self.run_blocks(tokens, added, sigma, inputs, after))
        return self.proj_out(features), features
