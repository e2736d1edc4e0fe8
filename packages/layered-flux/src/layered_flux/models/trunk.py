"""The part that the backbone and the adapter share: diffusers' FLUX embedders and blocks, under its names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import CombinedTimestepGuidanceTextProjEmbeddings, CombinedTimestepTextProjEmbeddings
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from layered_flux.models.attention import HeadNorm, SlotAttention, rope
from layered_flux.models.inputs import Inputs
from trainkeel.torch.kernels import with_fast_linears


@dataclass(frozen=True)
class FluxShape:
    """The sizes of a FLUX transformer. All but the last two have the names and defaults of diffusers' config.json."""

    in_channels: int = 64
    num_layers: int = 19
    num_single_layers: int = 38
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    joint_attention_dim: int = 4096  # 0 means that the model takes no text.
    pooled_projection_dim: int = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)
    theta: float = 10_000
    mlp_ratio: float = 4  # It applies to the single blocks only.

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Take the sizes from the content of a config.json."""
        known = {key: config[key] for key in cls.__dataclass_fields__ if key in config}
        known["axes_dims_rope"] = tuple(known.get("axes_dims_rope", cls.axes_dims_rope))
        return cls(**known)

    @property
    def dim(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class Trunk(nn.Module):
    """The input embedders, the double-stream blocks and the single-stream blocks."""

    def __init__(self, shape: FluxShape) -> None:
        super().__init__()
        self.shape, self.gradient_checkpointing = shape, False
        sizes = shape.dim, shape.num_attention_heads, shape.attention_head_dim
        embedder = (
            CombinedTimestepGuidanceTextProjEmbeddings if shape.guidance_embeds else CombinedTimestepTextProjEmbeddings
        )
        self.time_text_embed = embedder(shape.dim, shape.pooled_projection_dim)
        if shape.joint_attention_dim:
            self.context_embedder = nn.Linear(shape.joint_attention_dim, shape.dim)
        self.x_embedder = nn.Linear(shape.in_channels, shape.dim)
        double = [FluxTransformerBlock(*sizes) for _ in range(shape.num_layers)]
        single = [FluxSingleTransformerBlock(*sizes, shape.mlp_ratio) for _ in range(shape.num_single_layers)]
        self.transformer_blocks, self.single_transformer_blocks = nn.ModuleList(double), nn.ModuleList(single)
        for block in self.blocks:
            block.attn.set_processor(SlotAttention())
            block.attn.norm_q, block.attn.norm_k = HeadNorm(block.attn.norm_q), HeadNorm(block.attn.norm_k)
        with_fast_linears(self)

    @property
    def blocks(self) -> list[Any]:
        return [*self.transformer_blocks, *self.single_transformer_blocks]

    @property
    def dtype(self) -> torch.dtype:
        return self.x_embedder.weight.dtype

    def run_blocks(
        self, tokens: Tensor, added: Tensor, sigma: Tensor, inputs: Inputs, after: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Embed tokens [B, N, C] at σ [B], add `added` [B, N, D], and run the blocks.

        `after(index, h)` is called with each block's image tokens, and returns the input of the next block.

        Returns:
            The image tokens [B, N, D] and the modulation vector [B, D].
        """
        shape, h = self.shape, self.x_embedder(tokens.to(self.dtype))
        h = h + added.to(h.dtype)
        if inputs.text is None:
            text, pooled = h.new_zeros(len(h), 0, shape.dim), h.new_zeros(len(h), shape.pooled_projection_dim)
        else:
            text, pooled = self.context_embedder(inputs.text.tokens.to(self.dtype)), inputs.text.pooled.to(self.dtype)
        guidance = [torch.full_like(sigma, 1000 * inputs.guidance)] if shape.guidance_embeds else []
        modulation = self.time_text_embed(1000 * sigma, *guidance, pooled)
        # The text tokens come first in the sequence. They are all at position 0, and are never masked.
        rotation = rope(F.pad(inputs.ids, (0, 0, text.shape[1], 0)), shape.axes_dims_rope, shape.theta)
        mask = None if inputs.real is None else F.pad(inputs.real, (text.shape[1], 0), value=True)[:, None, None]
        for index, block in enumerate(self.blocks):
            arguments = h, text, modulation, rotation, {"attention_mask": mask}
            if self.gradient_checkpointing and torch.is_grad_enabled():
                text, h = checkpoint(block, *arguments, use_reentrant=False)
            else:
                text, h = block(*arguments)
            h = after(index, h)
        return h, modulation
