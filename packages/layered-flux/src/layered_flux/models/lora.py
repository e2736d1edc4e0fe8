"""Low-rank adaptation: adding it through peft, and its files."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainkeel.errors import UserError
from trainkeel.io import reading

M = TypeVar("M", bound=nn.Module)
FILE, PREFIX, METADATA = "pytorch_lora_weights.safetensors", "transformer.", "lora_adapter_metadata"
TARGETS = r".*\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)|single_transformer_blocks\.\d+\.proj_out"


class Factors(NamedTuple):
    """A linear layer's weight grows by scale·B·A."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


Lora = Mapping[str, Factors]  # By the name of the linear layer.


def set_lora_into_transformer(model: M, lora_rank: int, lora_alpha: float = 1.0, lora_dropout: float = 0.1) -> M:
    """Add the peft adapter `default` to all attention projections and the single blocks' `proj_out`, in place."""
    from peft import LoraConfig, inject_adapter_in_model

    options: dict[str, Any] = {"r": lora_rank, "lora_alpha": lora_alpha, "lora_dropout": lora_dropout}
    config = LoraConfig(**options, init_lora_weights="gaussian", target_modules=TARGETS)
    stock: Any = model
    if hasattr(model, "add_adapter"):  # diffusers keeps a record of its own.
        stock.add_adapter(config)
    else:
        inject_adapter_in_model(config, model)
    return model


def lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if "default" in getattr(module, "lora_A", ()))


def lora_of(model: nn.Module) -> dict[str, Factors]:
    return {
        name: Factors(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])
        for name, layer in lora_layers(model)
    }


def lora_tensors(lora: Lora, prefix: str) -> dict[str, Tensor]:
    pairs = ((name, letter, x) for name, (a, b, _) in lora.items() for letter, x in zip("AB", (a, b), strict=True))
    return {f"{prefix}{name}.lora_{letter}.weight": x.detach().float().contiguous() for name, letter, x in pairs}


def lora_from(tensors: Mapping[str, Tensor], prefix: str, scale: float, origin: object) -> dict[str, Factors]:
    """The inverse of `lora_tensors`. A tensor NAME.alpha, as kohya's tools write it, sets that layer's scale."""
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
    """A LoRA file, or the one in a folder. Its scale is 1 unless it holds an alpha."""
    path = path / FILE if path.is_dir() else path
    with reading(path, "a LoRA"), safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        stored = json.loads((file.metadata() or {}).get(METADATA, "{}"))
        about = {key.removeprefix(PREFIX): value for key, value in stored.items()}
        lora = lora_from(tensors, PREFIX, 1.0, path)
        if not lora:
            raise UserError(f"{path} holds no tensors")
        if "lora_alpha" not in about:
            return lora
        power, patterns = 0.5 if about.get("use_rslora") else 1, about.get("alpha_pattern") or {}

        def alpha(name: str) -> float:
            return float(
                next((x for end, x in patterns.items() if f".{name}".endswith(f".{end}")), about["lora_alpha"])
            )

        return {name: x._replace(scale=alpha(name) / len(x.a) ** power) for name, x in lora.items()}


def write_lora(lora: Lora, folder: Path) -> None:
    """With alpha in the file's header, where diffusers looks for it."""
    alphas = {name: x.scale * len(x.a) for name, x in lora.items()}
    first = next(iter(lora))
    about = {"r": len(lora[first].a), "lora_alpha": alphas[first], "target_modules": list(lora)}
    about["alpha_pattern"] = {name: alpha for name, alpha in alphas.items() if alpha != alphas[first]}
    about["rank_pattern"] = {name: len(x.a) for name, x in lora.items() if len(x.a) != about["r"]}
    header = {"format": "pt", METADATA: json.dumps({PREFIX + key: value for key, value in about.items()})}
    save_file({key: x.cpu() for key, x in lora_tensors(lora, PREFIX).items()}, folder / FILE, header)
