"""The one transformer that serves as encoder, decoder and prior. Shapes are named as in `layers`."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import BlocksConfig
from tokenizer_train.models.fused import dropout
from tokenizer_train.models.layers import Block, LayerCache, Modulation, Norm, full_precision, unit
from trainkeel.torch.kernels import Linear

INIT_STD = 0.02
NEAR_ZERO = 1e-5  # Branches start almost closed, so that a deep stack begins as the identity.


class Conditioning(NamedTuple):
    """What a transformer derives from its labels; the same at every position."""

    blocks: list[Modulation]
    out_gain: Tensor | None


class Transformer(nn.Module):
    """Blocks over the projected inputs, followed by `queries` learnt ones.

    Args:
        rotation: RoPE table of the inputs and then the queries, [L, d/2, 2].
        input_dim: None takes the inputs as they are.
        output_dim: None adds no output layer.
        classes: The number of labels, the null class included; None for plain norms and no gates.
        causal: The prior's form: masked attention, no biases, and a last norm even without an output layer.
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
        dim, e = config.dim, condition_dim if classes else None
        self.cond_proj = nn.ModuleList([nn.Linear(classes, condition_dim), Norm(condition_dim)]) if classes else None
        self.input_layer = Linear(input_dim, dim) if input_dim else None
        self.learnable_query = nn.Parameter(INIT_STD * torch.randn(1, queries, dim)) if queries else None
        self.blocks = [Block(config, e, not causal, causal) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.blocks)
        self.out_norm = Norm(dim, e) if output_dim or causal else None
        self.out = Linear(dim, output_dim, bias=not causal) if output_dim else None
        self.register_buffer("rotation", rotation[:, None], persistent=False)  # The same for every head.

        closed = ("affine", "gate1", "gate_mlp") if classes else ("proj", "fc2")
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                near_zero = name.rpartition(".")[2] in closed or (name == "out" and not causal)
                nn.init.normal_(module.weight, std=INIT_STD * (NEAR_ZERO if near_zero else 1))
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def conditioning(self, labels: Tensor | None, batch: int = 1) -> Conditioning:
        """From labels [B]; None is the null class, computed once unless dropout needs `batch` rows."""
        c = None
        if self.cond_proj is not None:
            linear, norm = self.cond_proj
            assert isinstance(linear, nn.Linear)
            c = (linear.weight.T[-1:] if labels is None else F.embedding(labels, linear.weight.T)) + linear.bias
            if self.training and self.config.embedding_dropout:
                c = F.dropout(c.expand(max(batch, len(c)), -1), self.config.embedding_dropout)
            c = F.gelu(norm(c), approximate="tanh")[:, None]  # [B, 1, E]
        out_gain = None if self.out_norm is None else self.out_norm.gain(c)
        return Conditioning([block.modulation(c) for block in self.blocks], out_gain)

    def hidden(self, x: Tensor, conditioning: Conditioning, cache: list[LayerCache] | None = None) -> Tensor:
        """Everything before the output layer: [B, L, input_dim] to [B, L + queries, D]."""
        if self.input_layer is not None:
            x = self.input_layer(x).float()  # The residual stream stays float32 under mixed precision.
        if self.learnable_query is not None:
            x = torch.cat([x, self.learnable_query.expand(len(x), -1, -1)], 1)
        if self.training and self.config.embedding_dropout:
            x = dropout(x, self.config.embedding_dropout)
        start, position = (cache[0].length, cache[0].position) if cache else (0, None)
        rotation = self.rotation[start : start + x.shape[1]] if position is None else self.rotation[position]
        for i, (block, modulation) in enumerate(zip(self.blocks, conditioning.blocks, strict=True)):
            x = block(x, modulation, rotation, cache[i] if cache else None)
        return x if conditioning.out_gain is None else unit(x) * conditioning.out_gain

    def hidden_at(self, x: Tensor, position: Tensor, conditioning: Conditioning, cache: list[LayerCache]) -> Tensor:
        """`hidden` of one input [B, 1, D] at `position` [1], by the same kernels for every position."""
        visible = torch.arange(cache[0].keys.shape[2], device=x.device)[None] <= position
        return self.hidden(x, conditioning, [replace(layer, position=position, visible=visible) for layer in cache])

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        x = self.hidden(x, self.conditioning(labels, len(x)))
        with full_precision(x):
            return x if self.out is None else self.out(x)

    def new_cache(self, batch: int, length: int) -> list[LayerCache]:
        """Room for `length` positions, in the dtype that attention runs in."""
        device = self.rotation.device
        mixed = device.type != "meta" and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if mixed else torch.float32
        shape = 2, batch, self.config.heads, length, self.config.head_dim
        # Zeros, since a mask does not hide a NaN.
        return [LayerCache(*torch.zeros(shape, dtype=dtype, device=device)) for _ in self.blocks]
