"""What the networks are given besides the noisy tokens and σ.

B designs have up to N tokens in L slots, and T tokens of text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkeel.torch import to_device

# One design's tensors, on the CPU: `ids`, `boxes` and `places` of its `Layout`, and `image`, the codec's view of
# every cell of the flat picture. With a prompt there are `text` and `pooled`; for training, the clean `tokens`.
Example = dict[str, Tensor]


class Text(NamedTuple):
    tokens: Tensor  # [..., T, width], from T5.
    pooled: Tensor  # [..., width], from CLIP.


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [B, N, 3]
    boxes: Tensor  # [B, L, 4]
    image: Tensor  # [B, N, features]: the flat picture at each token's place.
    real: Tensor | None  # bool [B, N], false for padding; None if there is none.
    text: Text | None
    guidance: float
    adapter_scale: float


def collate(examples: Sequence[Example], device: torch.device, guidance: float, adapter_scale: float) -> Inputs:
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
    return to_device(pad_sequence(rows, batch_first=True), device)
