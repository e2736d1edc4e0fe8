"""FLUX over the tokens of many slots."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import Tensor, nn

from layered_flux.models.inputs import Inputs
from layered_flux.models.trunk import FluxShape, Trunk

Residuals = Mapping[int, Tensor]  # What is added to the image tokens after a block, by the block's number.


class Backbone(Trunk):
    """It has the keys of diffusers' `FluxTransformer2DModel`, and `layer_pe`, a learned vector for each slot."""

    def __init__(self, shape: FluxShape, slots: int) -> None:
        super().__init__(shape)
        self.layer_pe = nn.Parameter(0.02 * torch.randn(1, slots, 1, 1, shape.dim))
        self.norm_out = AdaLayerNormContinuous(shape.dim, shape.dim, elementwise_affine=False, eps=1e-6)
        self.proj_out = nn.Linear(shape.dim, shape.in_channels)

    def slot_embedding(self, inputs: Inputs) -> Tensor:
        """[B, N, D]."""
        return F.embedding(inputs.ids[..., 0], self.layer_pe.flatten(0, 3))

    def forward(
        self, tokens: Tensor, sigma: Tensor, inputs: Inputs, residuals: Residuals, added: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output tokens [B, N, C], and the features [B, N, D] that they were projected from."""
        slots = self.slot_embedding(inputs)

        def after(index: int, h: Tensor) -> Tensor:
            return h + residuals[index] if index in residuals else h

        features = self.norm_out(
            *self.run_blocks(tokens, slots if added is None else slots + added, sigma, inputs, after)
        )
        return self.proj_out(features), features
