"""The parts of a transformer block.

Shapes: B batch, L length, D width, H heads, d head size, E width of the condition.
A condition that the whole batch shares has B = 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import BlocksConfig
from tokenizer_train.models.unit_length import unit
from trainkeel.torch.kernels import Linear, attention, linear, rotate


def full_precision(x: Tensor) -> torch.autocast:
    """Turn mixed precision off on x's device."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which matmuls currently run on x's device."""
    is_mixed = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_mixed else torch.float32


class Norm(nn.Module):
    """RMS norm with a gain that is either learnt or computed from a condition.

    `gain` is a method of its own so that sampling can compute it once for all positions.
    """

    def __init__(self, dim: int, condition_dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim
        self.affine = nn.Linear(condition_dim, dim) if condition_dim else None
        if self.affine is None:
            self.weight = nn.Parameter(torch.zeros(dim))

    def gain(self, condition: Tensor | None = None) -> Tensor:
        """Return the factor for the unit vector: [D], or [B, 1, D] for a condition [B, 1, E]."""
        offset = self.weight if self.affine is None else self.affine(condition)
        gain: Tensor = (1 + offset.float()) * self.dim**0.5
        return gain

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        return unit(x) * self.gain(condition)


class Modulation(NamedTuple):
    """The gains and gates that one block computes from the condition."""

    attention_gain: Tensor
    attention_gate: Tensor | None
    mlp_gain: Tensor
    mlp_gate: Tensor | None


@dataclass
class LayerCache:
    """One layer's preallocated keys and values, [B, H, capacity, d]. The first `length` positions are filled."""

    keys: Tensor
    values: Tensor
    length: int = 0
    # A CUDA graph needs fixed shapes. Its step sets its position [1], and a mask of what it may see, [1, capacity].
    position: Tensor | None = None
    visible: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all those that attention should look at."""
        if self.position is not None:
            return self.keys.index_copy_(2, self.position, k), self.values.index_copy_(2, self.position, v)
        start, self.length = self.length, self.length + k.shape[2]
        self.keys[:, :, start : self.length] = k
        self.values[:, :, start : self.length] = v
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class Attention(nn.Module):
    """Self-attention with QK-norm and RoPE. It includes the norm before it, whose gain it is given."""

    def __init__(self, config: BlocksConfig, bias: bool, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal, self.dropout = config.heads, causal, config.attention_dropout
        self.to_q = nn.Linear(config.dim, config.dim, bias=False)
        self.to_kv = nn.Linear(config.dim, 2 * config.dim, bias=False)
        self.q_norm, self.k_norm = Norm(config.head_dim), Norm(config.head_dim)
        self.proj = Linear(config.dim, config.dim, bias=bias)

    def forward(self, x: Tensor, gain: Tensor, rotation: Tensor, cache: LayerCache | None) -> Tensor:
        x = unit(x) * gain
        weights = self.to_q.weight, *self.to_kv.weight.chunk(2)
        q, k, v = (linear(x, weight).unflatten(-1, (self.heads, -1)) for weight in weights)  # [B, L, H, d]
        q = rotate(self.q_norm(q), rotation).to(v.dtype).transpose(1, 2)  # [B, H, L, d]
        k = rotate(self.k_norm(k), rotation).to(v.dtype).transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        # A cache is given a whole prefix first, and then single tokens. A single token may see every key.
        causal = self.causal and q.shape[2] > 1
        mask = None if cache is None else cache.visible
        y = attention(q, k, v, mask, self.dropout * self.training, causal)
        out: Tensor = self.proj(y.transpose(1, 2).flatten(2))
        return out


class GatedMLP(nn.Module):
    """A GEGLU feed-forward layer. It includes the norm before it, whose gain it is given."""

    def __init__(self, config: BlocksConfig, bias: bool) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.dim, 2 * config.hidden_dim, bias=bias)
        self.fc2 = Linear(config.hidden_dim, config.dim, bias=bias)

    def forward(self, x: Tensor, gain: Tensor) -> Tensor:
        x = unit(x) * gain
        # Two matmuls give contiguous halves, on which the activation is much faster than on a split result.
        biases = (None, None) if self.fc1.bias is None else self.fc1.bias.chunk(2)
        value, gate = (linear(x, weight, bias) for weight, bias in zip(self.fc1.weight.chunk(2), biases, strict=True))
        out: Tensor = self.fc2(value * F.gelu(gate, approximate="tanh"))
        return out


class Block(nn.Module):
    """A pre-norm transformer block. With a condition, its norms are adaptive and its branches are gated."""

    def __init__(self, config: BlocksConfig, condition_dim: int | None, bias: bool, causal: bool) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.adaln_1, self.adaln_mlp = Norm(config.dim, condition_dim), Norm(config.dim, condition_dim)
        self.attn1, self.ffn = Attention(config, bias, causal), GatedMLP(config, bias)
        if condition_dim:
            self.gate1 = nn.Linear(condition_dim, config.dim, bias=bias)
            self.gate_mlp = nn.Linear(condition_dim, config.dim, bias=bias)

    def modulation(self, condition: Tensor | None) -> Modulation:
        if condition is None:
            return Modulation(self.adaln_1.gain(), None, self.adaln_mlp.gain(), None)
        attention_gate, mlp_gate = self.gate1(condition), self.gate_mlp(condition)
        return Modulation(self.adaln_1.gain(condition), attention_gate, self.adaln_mlp.gain(condition), mlp_gate)

    def forward(self, x: Tensor, modulation: Modulation, rotation: Tensor, cache: LayerCache | None = None) -> Tensor:
        x = self._add(x, self.attn1(x, modulation.attention_gain, rotation, cache), modulation.attention_gate)
        return self._add(x, self.ffn(x, modulation.mlp_gain), modulation.mlp_gate)

    def _add(self, x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
        branch = F.dropout(branch, self.dropout, self.training)
        return x + branch if gate is None else torch.addcmul(x, branch, gate)
