"""Load safetensors into a network on the meta device, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from layered_flux.models.lora import NamedLoras
from trainkeel.errors import UserError
from trainkeel.io import read_json, reading

STEM = "diffusion_pytorch_model.safetensors"


class WeightFiles:
    """The tensors of a diffusers model folder, in one file or in shards."""

    def __init__(self, folder: Path) -> None:
        self.folder, index = folder, folder / f"{STEM}.index.json"
        self.config: dict[str, Any] = read_json(folder / "config.json")
        with reading(index, "an index of shards"):
            names = {Path(name).name for name in read_json(index)["weight_map"].values()} if index.exists() else {STEM}
        self.files: dict[str, Path] = {}
        for path in (folder / name for name in sorted(names)):
            with reading(path, "safetensors"), safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, key: str) -> Tensor:
        # The file is reopened each time, because the pages of one that stayed mapped would double the memory in use.
        with safe_open(self.files[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


@torch.no_grad()
def load_weights(
    model: nn.Module,
    source: WeightFiles,
    loras: NamedLoras,
    device: torch.device,
    dtype: torch.dtype,
    unused: Callable[[str], bool],
) -> None:
    """Give every parameter that is still on the meta device its stored value, with the LoRAs merged in float32.

    A stored key without a place in the model is an error, unless `unused(key)` is true.
    """
    shapes = {key: p.shape for key, p in model.named_parameters() if p.is_meta}
    if missing := sorted(shapes.keys() - source.files.keys()):
        raise UserError(f"{source.folder} lacks the weight {missing[0]}")
    if foreign := sorted(key for key in source.files if key not in shapes and not unused(key)):
        raise UserError(f"{source.folder} holds the weight {foreign[0]}, for which its config.json has no place")
    check_loras(model, loras, unused)
    for key, shape in shapes.items():
        tensor = source[key]
        if tensor.shape != shape:
            raise UserError(f"{source.folder}: {key} is {list(tensor.shape)}, but its config.json says {list(shape)}")
        module, _, name = key.rpartition(".")
        weight = merge_loras(tensor.to(device), key, loras).to(dtype, copy=True)
        setattr(model.get_submodule(module), name, nn.Parameter(weight, requires_grad=False))


def check_loras(model: nn.Module, loras: NamedLoras, unused: Callable[[str], bool] = lambda key: False) -> None:
    """Refuse a LoRA for a linear layer that the model lacks or has in another size, unless that key is `unused`."""
    shapes = {key: p.shape for key, p in model.named_parameters()}
    for origin, lora in loras:
        for name, (a, b, _) in lora.items():
            if not unused(f"{name}.weight") and shapes.get(f"{name}.weight") != (len(b), a.shape[1]):
                raise UserError(f"{origin}: the model has no linear layer {name} of {a.shape[1]} → {len(b)}")


def merge_loras(weight: Tensor, key: str, loras: NamedLoras) -> Tensor:
    """Return the weight `key` with every LoRA for it added, in float32. The given tensor is not changed."""
    name = key.removesuffix(".weight")
    for index, (a, b, scale) in enumerate(lora[name] for _, lora in loras if name in lora):
        weight = weight.to(torch.float32, copy=index == 0)
        weight.addmm_(b.to(weight), a.to(weight), alpha=scale)
    return weight
