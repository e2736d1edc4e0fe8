"""The transformer that serves as encoder, decoder and prior. `layers.py` explains the shapes' letters."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import BlocksConfig
from tokenizer_train.models.layers import Block, LayerCache, Modulation, Norm, full_precision, matmul_dtype
from tokenizer_train.models.unit_length import unit
from trainkeel.torch.kernels import Linear

INIT_STD = 0.02
NEAR_ZERO = 1e-5  # Residual branches start near zero, so that a deep stack begins as the identity.


class Conditioning(NamedTuple):
    """The gains and gates that a transformer computes from its labels. They are the same at every position."""

    blocks: list[Modulation]
    out_gain: Tensor | None


class Transformer(nn.Module):
    """A stack of blocks that reads the projected inputs, followed by some learnt queries.

    Args:
        config: The sizes of the blocks.
        rotation: The RoPE table of the inputs and then the queries, [L, d/2, 2].
        input_dim: The width of the inputs. With None, they are not projected.
        output_dim: The width of the outputs. With None, there is no output layer.
        queries: The number of learnt queries.
        classes: The number of labels, including the null class. With None, norms are plain and there are no gates.
        condition_dim: The width of a label's embedding.
        causal: Whether this is a prior, which has causal attention, no biases, and always a final norm.
    """

    rotation: Tensor

    def __init__(
        self,
        config: BlocksConfig,
        rotation: Tensor,
        *,
        input_dim: int | None = None,
        output_dim: int | None = None,
        queries: int = 0,
        classes: int | None = None,
        condition_dim: int = 32,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.classes = config, classes
        dim = config.dim
        adaptive_dim = condition_dim if classes else None
        self.cond_proj = nn.ModuleList([nn.Linear(classes, condition_dim), Norm(condition_dim)]) if classes else None
        self.input_layer = Linear(input_dim, dim) if input_dim else None
        self.learnable_query = nn.Parameter(INIT_STD * torch.randn(1, queries, dim)) if queries else None
        self.blocks = [Block(config, adaptive_dim, bias=not causal, causal=causal) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.blocks)
        self.out_norm = Norm(dim, adaptive_dim) if output_dim or causal else None
        self.out = Linear(dim, output_dim, bias=not causal) if output_dim else None
        self.register_buffer("rotation", rotation[:, None], persistent=False)  # All heads share it.

        near_zero_layers = ("affine", "gate1", "gate_mlp") if classes else ("proj", "fc2")
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                near_zero = name.rpartition(".")[2] in near_zero_layers or (name == "out" and not causal)
                nn.init.normal_(module.weight, std=INIT_STD * (NEAR_ZERO if near_zero else 1))
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def conditioning(self, labels: Tensor | None, batch: int = 1) -> Conditioning:
        """Compute the gains and gates for labels [B].

        None stands for the null class. It is computed for one row only, unless dropout needs `batch` different rows.
        """
        condition = None
        if self.cond_proj is not None:
            linear, norm = self.cond_proj
            assert isinstance(linear, nn.Linear)
            table = linear.weight.T  # The original project embeds a one-hot label with a linear layer.
            embedded = (table[-1:] if labels is None else F.embedding(labels, table)) + linear.bias
            if self.training and self.config.embedding_dropout:
                embedded = F.dropout(embedded.expand(max(batch, len(embedded)), -1), self.config.embedding_dropout)
            condition = F.gelu(norm(embedded), approximate="tanh")[:, None]  # [B, 1, E]
        out_gain = None if self.out_norm is None else self.out_norm.gain(condition)
        return Conditioning([block.modulation(condition) for block in self.blocks], out_gain)

    def hidden(self, x: Tensor, conditioning: Conditioning, cache: list[LayerCache] | None = None) -> Tensor:
        """Run everything before the output layer, from [B, L, input_dim] to [B, L + queries, D]."""
        if self.input_layer is not None:
            x = self.input_layer(x).float()  # The residual stream stays float32 under mixed precision.
        if self.learnable_query is not None:
            x = torch.cat([x, self.learnable_query.expand(len(x), -1, -1)], 1)
        x = F.dropout(x, self.config.embedding_dropout, self.training)
        start = cache[0].length if cache else 0
        position = cache[0].position if cache else None
        rotation = self.rotation[start : start + x.shape[1]] if position is None else self.rotation[position]
        for i, (block, modulation) in enumerate(zip(self.blocks, conditioning.blocks, strict=True)):
            x = block(x, modulation, rotation, cache[i] if cache else None)
        return x if conditioning.out_gain is None else unit(x) * conditioning.out_gain

    def hidden_at(self, x: Tensor, position: Tensor, conditioning: Conditioning, cache: list[LayerCache]) -> Tensor:
        """Run `hidden` on one input [B, 1, D] at `position` [1], with the fixed shapes that a CUDA graph needs."""
        visible = torch.arange(cache[0].keys.shape[2], device=x.device)[None] <= position
        return self.hidden(x, conditioning, [replace(layer, position=position, visible=visible) for layer in cache])

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        x = self.hidden(x, self.conditioning(labels, len(x)))
        with full_precision(x):
            return x if self.out is None else self.out(x)

    def new_cache(self, batch: int, length: int) -> list[LayerCache]:
        """Allocate a KV cache for `length` positions, in the dtype in which attention runs."""
        shape = 2, batch, self.config.heads, length, self.config.head_dim
        dtype = matmul_dtype(self.rotation)
        # The cache starts as zeros, because an attention mask would not hide a NaN in uninitialised memory.
        return [LayerCache(*self.rotation.new_zeros(shape, dtype=dtype)) for _ in self.blocks]
