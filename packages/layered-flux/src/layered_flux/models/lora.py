"""Low-rank adaptation (LoRA): adding it to a model through peft, and reading and writing its files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainkeel.errors import UserError
from trainkeel.io import reading

M = TypeVar("M", bound=nn.Module)
FILE = "pytorch_lora_weights.safetensors"
PREFIX, METADATA = "transformer.", "lora_adapter_metadata"
TARGETS = r".*\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)|single_transformer_blocks\.\d+\.proj_out"


class Factors(NamedTuple):
    """The LoRA of one linear layer, which adds scale·B·A to its weight."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


Lora = Mapping[str, Factors]  # The keys are the names of the linear layers.
NamedLoras = Sequence[tuple[object, Lora]]  # Each LoRA comes with its name for messages.


def set_lora_into_transformer(model: M, lora_rank: int, lora_alpha: float = 1.0, lora_dropout: float = 0.1) -> M:
    """Add a LoRA to all attention projections and to the single blocks' `proj_out`, as the peft adapter `default`.

    Args:
        model: A FLUX transformer or ControlNet. It is changed in place.
        lora_rank: The rank.
        lora_alpha: The update is scaled by `lora_alpha / lora_rank`.
        lora_dropout: The dropout on the LoRA's inputs.

    Returns:
        The same model.
    """
    from peft import LoraConfig, inject_adapter_in_model

    options: dict[str, Any] = {"r": lora_rank, "lora_alpha": lora_alpha, "lora_dropout": lora_dropout}
    config = LoraConfig(**options, init_lora_weights="gaussian", target_modules=TARGETS)
    # A diffusers model must add the adapter itself, because it keeps its own record of adapters.
    add_adapter = getattr(model, "add_adapter", partial(inject_adapter_in_model, model=model))
    add_adapter(config)
    return model


def lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the name and the module of each layer that has the adapter `default`."""
    return ((name, module) for name, module in model.named_modules() if "default" in getattr(module, "lora_A", ()))


def lora_of(model: nn.Module) -> dict[str, Factors]:
    """Return the model's LoRA. The factors are its own parameters, not copies."""
    return {
        name: Factors(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])
        for name, layer in lora_layers(model)
    }


def lora_tensors(lora: Lora, prefix: str) -> dict[str, Tensor]:
    """Flatten a LoRA into float32 tensors named `{prefix}{layer}.lora_A.weight` and `...lora_B.weight`."""
    tensors: dict[str, Tensor] = {}
    for name, (a, b, _) in lora.items():
        tensors |= {f"{prefix}{name}.lora_A.weight": a, f"{prefix}{name}.lora_B.weight": b}
    return {key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}


def lora_from(tensors: Mapping[str, Tensor], prefix: str, scale: float, origin: object) -> dict[str, Factors]:
    """Invert `lora_tensors`. A tensor NAME.alpha, as kohya's tools write it, sets that layer's scale."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        found = re.fullmatch(r"(.+)\.(lora_A|lora_B|alpha)(\.weight)?", key.removeprefix(prefix))
        if found is None:
            raise UserError(f"{origin}: {key} is not a key of the form {prefix}MODULE.lora_A.weight")
        parts.setdefault(found[1], {})[found[2]] = tensor
    lora = {}
    for name, part in parts.items():
        a, b = part.get("lora_A"), part.get("lora_B")
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise UserError(f"{origin}: {name} needs lora_A [rank, in] and lora_B [out, rank]")
        lora[name] = Factors(a, b, float(part["alpha"]) / len(a) if "alpha" in part else scale)
    return lora


def read_lora(path: Path) -> dict[str, Factors]:
    """Read a LoRA file, or the one in a folder. The scale is 1 unless the file holds an alpha."""
    path = path / FILE if path.is_dir() else path
    with reading(path, "a LoRA"), safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        stored = json.loads((file.metadata() or {}).get(METADATA, "{}"))
        metadata = {key.removeprefix(PREFIX): value for key, value in stored.items()}
        lora = lora_from(tensors, PREFIX, 1.0, path)
        if not lora:
            raise UserError(f"{path} holds no tensors")
        if "lora_alpha" not in metadata:
            return lora
        power = 0.5 if metadata.get("use_rslora") else 1
        patterns = metadata.get("alpha_pattern") or {}
        for name, factors in lora.items():
            matches = (alpha for ending, alpha in patterns.items() if f".{name}".endswith(f".{ending}"))
            alpha = float(next(matches, metadata["lora_alpha"]))
            lora[name] = factors._replace(scale=alpha / len(factors.a) ** power)
        return lora


def write_lora(lora: Lora, folder: Path) -> None:
    """Write a LoRA file into `folder`, with alpha in the header, where diffusers looks for it."""
    alphas = {name: x.scale * len(x.a) for name, x in lora.items()}
    first = next(iter(lora))
    metadata = {"r": len(lora[first].a), "lora_alpha": alphas[first], "target_modules": list(lora)}
    metadata["alpha_pattern"] = {name: alpha for name, alpha in alphas.items() if alpha != alphas[first]}
    metadata["rank_pattern"] = {name: len(x.a) for name, x in lora.items() if len(x.a) != metadata["r"]}
    header = {"format": "pt", METADATA: json.dumps({PREFIX + key: value for key, value in metadata.items()})}
    save_file({key: x.cpu() for key, x in lora_tensors(lora, PREFIX).items()}, folder / FILE, header)
