"""The parts of a transformer block.

Shapes: B batch, L length, D width, H heads, d head size, E the condition's size.
A condition that the whole batch shares has B = 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import BlocksConfig
from tokenizer_train.models.fused import dropout
from trainkeel.torch.kernels import Linear, attention, linear, rotate


def full_precision(x: Tensor) -> torch.autocast:
    """Turn mixed precision off on x's device."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def unit(x: Tensor) -> Tensor:
    """Scale x to unit length along its last axis, in float32."""
    return F.normalize(x.float(), dim=-1)


class Norm(nn.Module):
    """RMS norm, whose gain is learnt or comes from a condition. `gain` stands apart so that sampling calls it once."""

    def __init__(self, dim: int, condition_dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim
        self.affine = nn.Linear(condition_dim, dim) if condition_dim else None
        if self.affine is None:
            self.weight = nn.Parameter(torch.zeros(dim))

    def gain(self, c: Tensor | None = None) -> Tensor:
        """What multiplies the unit vector: [D], or [B, 1, D] from c [B, 1, E]."""
        offset = self.weight if self.affine is None else self.affine(c)
        gain: Tensor = (1 + offset.float()) * self.dim**0.5
        return gain

    def forward(self, x: Tensor, c: Tensor | None = None) -> Tensor:
        return unit(x) * self.gain(c)


class Modulation(NamedTuple):
    """All that a block takes from the condition."""

    attention_gain: Tensor
    attention_gate: Tensor | None
    mlp_gain: Tensor
    mlp_gate: Tensor | None


@dataclass
class LayerCache:
    """Preallocated keys and values of one layer, [B, H, longest, d], of which `length` are filled."""

    keys: Tensor
    values: Tensor
    length: int = 0
    # Set for a step whose shapes must not change: its index [1], and which positions it sees, [1, longest].
    position: Tensor | None = None
    visible: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.position is not None:
            return self.keys.index_copy_(2, self.position, k), self.values.index_copy_(2, self.position, v)
        start, self.length = self.length, self.length + k.shape[2]
        self.keys[:, :, start : self.length] = k
        self.values[:, :, start : self.length] = v
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


def _normed_linears(x: Tensor, gain: Tensor, *layers: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    """Each (weight, bias) applied to unit(x)·gain. A shared gain goes into the weights if they are far smaller."""
    if gain.numel() == x.shape[-1] and sum(weight.numel() for weight, _ in layers) < x.numel() / 4:
        x = unit(x)
        return [linear(x, weight * gain.flatten(), bias) for weight, bias in layers]
    x = unit(x) * gain
    return [linear(x, weight, bias) for weight, bias in layers]


class Attention(nn.Module):
    """It and `GatedMLP` include the norm before them, whose gain they are given."""

    def __init__(self, config: BlocksConfig, bias: bool, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal, self.dropout = config.heads, causal, config.attention_dropout
        self.to_q = nn.Linear(config.dim, config.dim, bias=False)
        self.to_kv = nn.Linear(config.dim, 2 * config.dim, bias=False)
        self.q_norm, self.k_norm = Norm(config.head_dim), Norm(config.head_dim)
        self.proj = Linear(config.dim, config.dim, bias=bias)

    def forward(self, x: Tensor, gain: Tensor, rotation: Tensor, cache: LayerCache | None) -> Tensor:
        weights = self.to_q.weight, *self.to_kv.weight.chunk(2)
        q, k, v = (y.unflatten(-1, (self.heads, -1)) for y in _normed_linears(x, gain, *((w, None) for w in weights)))
        q = rotate(self.q_norm(q), rotation).to(v.dtype).transpose(1, 2)  # [B, H, L, d]
        k = rotate(self.k_norm(k), rotation).to(v.dtype).transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        # A cache takes a whole prefix first and single tokens after it, which may see every key.
        causal, mask = self.causal and q.shape[2] > 1, None if cache is None else cache.visible
        y = attention(q, k, v, mask, self.dropout * self.training, causal)
        out: Tensor = self.proj(y.transpose(1, 2).flatten(2))
        return out


class GatedMLP(nn.Module):
    def __init__(self, config: BlocksConfig, bias: bool) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.dim, 2 * config.hidden_dim, bias=bias)
        self.fc2 = Linear(config.hidden_dim, config.dim, bias=bias)

    def forward(self, x: Tensor, gain: Tensor) -> Tensor:
        # Two products, not one that is split: the activation is much faster on contiguous halves.
        biases = (None, None) if self.fc1.bias is None else self.fc1.bias.chunk(2)
        a, g = _normed_linears(x, gain, *zip(self.fc1.weight.chunk(2), biases, strict=True))
        out: Tensor = self.fc2(a * F.gelu(g, approximate="tanh"))
        return out


class Block(nn.Module):
    def __init__(self, config: BlocksConfig, condition_dim: int | None, bias: bool, causal: bool) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.adaln_1, self.adaln_mlp = Norm(config.dim, condition_dim), Norm(config.dim, condition_dim)
        self.attn1, self.ffn = Attention(config, bias, causal), GatedMLP(config, bias)
        if condition_dim:
            self.gate1 = nn.Linear(condition_dim, config.dim, bias=bias)
            self.gate_mlp = nn.Linear(condition_dim, config.dim, bias=bias)

    def modulation(self, c: Tensor | None) -> Modulation:
        gates = (None, None) if c is None else (self.gate1(c), self.gate_mlp(c))
        return Modulation(self.adaln_1.gain(c), gates[0], self.adaln_mlp.gain(c), gates[1])

    def forward(self, x: Tensor, m: Modulation, rotation: Tensor, cache: LayerCache | None = None) -> Tensor:
        x = self._add(x, self.attn1(x, m.attention_gain, rotation, cache), m.attention_gate)
        return self._add(x, self.ffn(x, m.mlp_gain), m.mlp_gate)

    def _add(self, x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
        if self.training and self.dropout:
            branch = dropout(branch, self.dropout)
        return x + branch if gate is None else torch.addcmul(x, branch, gate)
