"""A model that the original's `infer.yaml` describes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from layered_flux.config import TrainConfig
from layered_flux.configure import train_config
from layered_flux.models.lora import read_lora
from layered_flux.models.model import LayeredFlux
from layered_flux.models.pretrained import flux_model
from layered_flux.models.tuning import Tuning
from layered_flux.original.checkpoints import LAYER_PE, read_layer_pe
from layered_flux.original.settings import load_config
from trainkeel.errors import UserError, suggestion
from trainkeel.io import PathLike

log = logging.getLogger(__name__)
BASE = {
    "pretrained_model_name_or_path": "flux",
    "transformer_varient": "transformer",
    "pretrained_adapter_path": "adapter",
    "transp_vae_path": "decoder",
}
MERGED = ("pretrained_lora_dir", "artplus_lora_dir")
TRAINED = ("lora_ckpt", "adapter_lora_dir", "layer_ckpt")
REQUIRED = ("pretrained_model_name_or_path", "pretrained_adapter_path", "transp_vae_path", "layer_ckpt")
SETTINGS = {
    "cfg": "sampling.guidance",
    "adapter_scale": "sampling.adapter_scale",
    "target_size": "model.size",
    "seed": "run.seed",
}
# The original's inference never reads this key and uses 512 tokens, whatever its file says.
UNREAD = ("max_sequence_length",)
# Options of `decompose` take their place.
BATCH = ("source_size", "data_dir", "image_dir", "test_jsonl", "save_dir", "start_idx", "end_idx")


def load_original(
    config: PathLike | Mapping[str, Any],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    offload: bool = False,
) -> LayeredFlux:
    """The model of a CLD or SynLayers `infer.yaml`, or of a mapping with its keys, with all LoRAs merged.

    Args:
        offload: Keep the blocks and text encoders in the host's memory, and bring each to `device` as it runs.
    """
    with torch.random.fork_rng(devices=[]):
        return flux_model(*translate(config), torch.device(device), dtype, offload)


def translate(config: PathLike | Mapping[str, Any]) -> tuple[TrainConfig, Tuning]:
    """Our config, and the trained weights. A file's relative paths are tried beside it, then in the working folder."""
    values, roots = (
        (config, [Path()]) if isinstance(config, Mapping) else (load_config(config), [Path(config).parent, Path()])
    )
    origin = "the config" if isinstance(config, Mapping) else str(config)
    values = {key: value for key, value in values.items() if value not in (None, "", "None")}
    known = [*BASE, *MERGED, *TRAINED, *SETTINGS, *BATCH, *UNREAD, "max_layer_num"]
    if missing := [key for key in REQUIRED if key not in values]:
        raise UserError(f"{origin} does not set {missing[0]}")
    for key in (key for key in values if key not in known):
        log.warning("%s: the key %s is not used; %s", origin, key, suggestion(str(key), known))

    def path(key: str) -> Path:
        for root in roots:
            if (found := root / Path(str(values[key])).expanduser()).exists():
                return found.absolute()
        raise UserError(f"{origin}: {key}={values[key]} does not exist; it must be a local copy")

    base: dict[str, Any] = {name: str(path(key)) for key, name in BASE.items() if key in values}
    base["loras"] = [str(path(key)) for key in MERGED if key in values]
    backbone, adapter = (read_lora(path(key)) if key in values else {} for key in TRAINED[:2])
    layer_pe = read_layer_pe(path("layer_ckpt") / LAYER_PE if path("layer_ckpt").is_dir() else path("layer_ckpt"))
    if str(values.get("max_layer_num", slots := layer_pe.shape[1])) != str(slots):
        raise UserError(f"{origin}: max_layer_num is {values['max_layer_num']}, but its {LAYER_PE} has {slots} slots")
    ours = {key: values[name] for name, key in SETTINGS.items() if name in values} | {
        "base": base,
        "model.slots": slots,
    }
    if first := next(iter((backbone or adapter).values()), None):
        ours["lora"] = {"rank": len(first.a), "alpha": len(first.a) * first.scale}
    return train_config("cld", ours), Tuning(backbone, adapter, layer_pe)
