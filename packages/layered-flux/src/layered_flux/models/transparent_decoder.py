"""The transparent decoder, a ViT that maps the latent cells of all slots to RGBA patches."""

from collections.abc import Mapping
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from layered_flux.models.attention import rope
from trainkeel.torch.kernels import rotate

HEAD_DIM = 64
AXES = (8, 28, 28)


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.self_attention = nn.MultiheadAttention(width, width // HEAD_DIM)  # Only its weights are used.
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Identity(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        attention, heads, u = self.self_attention, (-1, HEAD_DIM), self.ln_1(x)
        rotated = rotate(u.unflatten(-1, heads), rotation).flatten(-2)  # Unlike in FLUX, RoPE precedes the projections.
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        projected = map(F.linear, (rotated, rotated, u), weights, biases)
        q, k, v = (part.unflatten(-1, heads).transpose(0, 1)[None] for part in projected)  # [1, heads, M, HEAD_DIM]
        x = x + attention.out_proj(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        out: Tensor = x + self.mlp(self.ln_2(x))
        return out


class _Encoder(nn.Module):
    def __init__(self, width: int, blocks: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({f"encoder_layer_{i}": _Block(width, hidden) for i in range(blocks)})
        self.ln = nn.LayerNorm(width, eps=1e-6)


class TransparentDecoder(nn.Module):
    """The names of the modules are those in the original project's weight file."""

    def __init__(self, width: int = 768, blocks: int = 12, hidden: int = 3072, channels: int = 16) -> None:
        super().__init__()
        self.fc_in = nn.Linear(channels, width)
        self.encoder = _Encoder(width, blocks, hidden)
        self.fc_out = nn.Linear(width, 4 * 8 * 8)

    @classmethod
    def sized_for(cls, weights: Mapping[str, Tensor]) -> Self:
        """Build a decoder whose sizes fit these weights."""
        width, channels = weights["fc_in.weight"].shape
        blocks = sum(key.endswith(".ln_1.weight") for key in weights)
        return cls(width, blocks, len(weights["encoder.layers.encoder_layer_0.mlp.0.weight"]), channels)

    def forward(self, cells: Tensor, ids: Tensor) -> Tensor:
        """Map latent cells [M, 16], at slot, row and column `ids` [M, 3], to patches [M, 4·8·8] in about [-1, 1]."""
        x, rotation = self.fc_in(cells.to(self.fc_in.weight.dtype)), rope(ids, AXES, 10_000)
        for block in self.encoder.layers.values():
            x = block(x, rotation)
        out: Tensor = self.fc_out(self.encoder.ln(x))
        return out
