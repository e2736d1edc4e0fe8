"""The inputs of the networks other than the noisy tokens and σ.

Shapes: a batch has B designs, each with up to N image tokens in L slots and with T text tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkeel.torch import to_device

# One design's tensors, on the CPU. `ids`, `boxes` and `places` come from its `Layout`, and `image` is the codec's view
# of every cell of the flat picture. A model with text encoders adds `text` and `pooled`, and training adds the clean
# `tokens`.
Example = dict[str, Tensor]


class Text(NamedTuple):
    tokens: Tensor  # [..., T, width], from T5.
    pooled: Tensor  # [..., width], from CLIP.


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [B, N, 3]: each token's slot, row and column.
    boxes: Tensor  # [B, L, 4]
    image: Tensor  # [B, N, features]: the flat picture at each token's place.
    real: Tensor | None  # bool [B, N], which is false for padding; None if there is no padding.
    text: Text | None
    guidance: float
    adapter_scale: float


def collate(examples: Sequence[Example], device: torch.device, guidance: float, adapter_scale: float) -> Inputs:
    """Pad examples into a batch on `device`."""

    def joined(key: str) -> Tensor:
        return padded([example[key] for example in examples], device)

    lengths = [len(example["ids"]) for example in examples]
    real = None
    if min(lengths) < max(lengths):
        real = to_device(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], device)
    image = padded([example["image"].index_select(0, example["places"]) for example in examples], device).float()
    text = Text(joined("text"), joined("pooled")) if "text" in examples[0] else None
    return Inputs(joined("ids"), joined("boxes"), image, real, text, guidance, adapter_scale)


def padded(rows: list[Tensor], device: torch.device) -> Tensor:
    """Stack tensors of different lengths, padded with zeros, and move them to `device`."""
    return to_device(pad_sequence(rows, batch_first=True), device)
