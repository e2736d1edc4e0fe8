"""What a fine-tune learns: a LoRA for the backbone, a LoRA for the adapter, and the slot embedding."""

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
class FineTuneWeights:
    """The trained weights of a fine-tune, apart from any network."""

    backbone: Lora
    adapter: Lora
    layer_pe: Tensor  # [1, slots, 1, 1, D]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], config: LoraConfig, origin: object) -> Self:
        """Invert `tensors`. Messages name the file `origin`."""

        def lora(prefix: str) -> Lora:
            own = {key: x for key, x in tensors.items() if key.startswith(prefix)}
            return lora_from(own, prefix, config.alpha / config.rank, origin)

        return cls(lora("backbone."), lora("adapter."), tensors["layer_pe"])

    def tensors(self, config: LoraConfig) -> dict[str, Tensor]:
        """Flatten the weights, rescaling each B so that the config's alpha and rank give the same update."""
        tensors, scale = {"layer_pe": self.layer_pe.detach()}, config.alpha / config.rank
        for part in PARTS:
            lora: Lora = getattr(self, part)
            # An unscaled B must stay the parameter itself, since `load_state_dict` writes through it.
            rescaled = {name: x._replace(b=x.b * (x.scale / scale)) for name, x in lora.items() if x.scale != scale}
            tensors |= lora_tensors({**lora, **rescaled}, f"{part}.")
        return tensors


class TrainableLoras:
    """Freezes a network and adds float32 LoRAs to it. Its state dict holds only the weights that learn."""

    def __init__(self, network: Network, config: LoraConfig) -> None:
        self.network, self.config = network.requires_grad_(False), config
        for part in PARTS:
            set_lora_into_transformer(getattr(network, part), config.rank, config.alpha, config.dropout)
        network.backbone.layer_pe.requires_grad_(True)
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def under_autocast(self) -> AbstractContextManager[Any]:
        """Stop peft from casting each input to float32, which autocast would only undo. Wrap forward and backward."""
        from peft.helpers import disable_input_dtype_casting

        return disable_input_dtype_casting(self.network)

    def state_dict(self) -> dict[str, Tensor]:
        backbone, adapter = (lora_of(getattr(self.network, part)) for part in PARTS)
        return FineTuneWeights(backbone, adapter, self.network.backbone.layer_pe).tensors(self.config)

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    @torch.no_grad()
    def start_from(self, tuning: FineTuneWeights, origin: object) -> None:
        """Copy all weights of another fine-tune. Layers and slots that it lacks keep their initial values."""
        own, given, adapter = self.state_dict(), tuning.tensors(self.config), self.network.adapter
        slots = min(own["layer_pe"].shape[1], given["layer_pe"].shape[1])
        own["layer_pe"], given["layer_pe"] = own["layer_pe"][:, :slots], given["layer_pe"][:, :slots]
        for key, tensor in given.items():
            if key.startswith("adapter.") and adapter is not None and adapter.is_unbuilt(key.removeprefix("adapter.")):
                continue
            if key not in own or own[key].shape != tensor.shape:
                found = f"has {key} {list(tensor.shape)}"
                raise UserError(f"run.init_from={origin} {found}, which does not fit lora.rank={self.config.rank} here")
            own[key].copy_(tensor)
