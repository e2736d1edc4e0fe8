"""What a fine-tune learns: a LoRA for the backbone, one for the adapter, and the slots' embedding."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from layered_flux.config import LoraConfig
from layered_flux.models.lora import Lora, lora_from, lora_of, lora_tensors, set_lora_into_transformer
from layered_flux.models.network import Network
from trainkeel.errors import UserError

PARTS = ("backbone", "adapter")


@dataclass(frozen=True)
class Tuning:
    backbone: Lora
    adapter: Lora
    layer_pe: Tensor  # [1, slots, 1, 1, D]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], config: LoraConfig, origin: object) -> Self:
        def lora(prefix: str) -> Lora:
            own = {key: x for key, x in tensors.items() if key.startswith(prefix)}
            return lora_from(own, prefix, config.alpha / config.rank, origin)

        return cls(lora("backbone."), lora("adapter."), tensors["layer_pe"])

    def tensors(self, config: LoraConfig) -> dict[str, Tensor]:
        """With B rescaled, so that the config's alpha and rank give the same weights."""
        tensors, scale = {"layer_pe": self.layer_pe.detach()}, config.alpha / config.rank
        for part in PARTS:
            lora: Lora = getattr(self, part)
            rescaled = {
                name: x if x.scale == scale else x._replace(b=x.b * (x.scale / scale)) for name, x in lora.items()
            }
            tensors |= lora_tensors(rescaled, f"{part}.")
        return tensors


class Tuned:
    """Freezes a network and gives it float32 LoRAs. As a part of a checkpoint, it holds only what learns."""

    def __init__(self, network: Network, config: LoraConfig) -> None:
        self.network, self.config = network.requires_grad_(False), config
        for part in PARTS:
            set_lora_into_transformer(getattr(network, part), config.rank, config.alpha, config.dropout)
        network.backbone.layer_pe.requires_grad_(True)
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def under_autocast(self) -> AbstractContextManager[Any]:
        """Around forward and backward. peft would widen each input to float32, only for autocast to narrow it again."""
        from peft.helpers import disable_input_dtype_casting

        return disable_input_dtype_casting(self.network)

    def state_dict(self) -> dict[str, Tensor]:
        backbone, adapter = (lora_of(getattr(self.network, part)) for part in PARTS)
        return Tuning(backbone, adapter, self.network.backbone.layer_pe).tensors(self.config)

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    @torch.no_grad()
    def start_from(self, tuning: Tuning, origin: object) -> None:
        """Take over all of another fine-tune. Layers and slots that it lacks stay new."""
        own, given, adapter = self.state_dict(), tuning.tensors(self.config), self.network.adapter
        slots = min(own["layer_pe"].shape[1], given["layer_pe"].shape[1])
        own["layer_pe"], given["layer_pe"] = own["layer_pe"][:, :slots], given["layer_pe"][:, :slots]
        for key, tensor in given.items():
            if key.startswith("adapter.") and adapter is not None and adapter.is_dead(key.removeprefix("adapter.")):
                continue
            if key not in own or own[key].shape != tensor.shape:
                found = f"has {key} {list(tensor.shape)}"
                raise UserError(f"run.init_from={origin} {found}, which does not fit lora.rank={self.config.rank} here")
            own[key].copy_(tensor)
