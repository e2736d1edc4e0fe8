"""FLUX's attention for batches whose designs differ in their positions and lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkeel.torch.kernels import attention, rms_norm, rotate


def rope(ids: Tensor, axes: Sequence[int], theta: float) -> Tensor:
    """Return the cosine and sine for each pair of features, [..., 1, head width / 2, 2], at positions [..., 3]."""
    frequencies = (theta ** -(torch.arange(0, width, 2, device=ids.device) / width) for width in axes)
    angles = torch.cat([ids[..., axis, None] * frequency for axis, frequency in enumerate(frequencies)], -1)
    return torch.stack([angles.cos(), angles.sin()], -1).unsqueeze(-3)


class HeadNorm(nn.Module):
    """Replaces the `nn.RMSNorm` of queries or keys, under the same weight's name, with the core's faster one."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class SlotAttention:
    """An attention processor for diffusers' FLUX blocks that takes separate positions for each design in a batch."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        assert image_rotary_emb is not None
        image, text, heads = hidden_states, encoder_hidden_states, (attn.heads, -1)
        q, k, v = (linear(image).unflatten(-1, heads) for linear in (attn.to_q, attn.to_k, attn.to_v))
        q, k = attn.norm_q(q), attn.norm_k(k)
        if text is not None:
            q = torch.cat([attn.norm_added_q(attn.add_q_proj(text).unflatten(-1, heads)), q], 1)
            k = torch.cat([attn.norm_added_k(attn.add_k_proj(text).unflatten(-1, heads)), k], 1)
            v = torch.cat([attn.add_v_proj(text).unflatten(-1, heads), v], 1)
        q, k = rotate(q, image_rotary_emb), rotate(k, image_rotary_emb)
        q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))  # [B, heads, T + N, head width]
        mixed = attention(q, k, v, attention_mask).transpose(1, 2).flatten(2)
        if text is None:
            return mixed
        return attn.to_out[0](mixed[:, text.shape[1] :]), attn.to_add_out(mixed[:, : text.shape[1]])
