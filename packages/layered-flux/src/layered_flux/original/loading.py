"""Load the model that the original project's `infer.yaml` describes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from layered_flux.config import TrainConfig, train_config
from layered_flux.models.lora import read_lora
from layered_flux.models.model import LayeredFlux
from layered_flux.models.pretrained import flux_model
from layered_flux.models.tuning import FineTuneWeights
from layered_flux.original.checkpoints import LAYER_PE, read_layer_pe
from layered_flux.original.settings import load_config
from trainkeel.errors import UserError, suggestion
from trainkeel.io import PathLike

log = logging.getLogger(__name__)
# The original's keys for frozen weights, and our `base` key for each.
BASE = {
    "pretrained_model_name_or_path": "flux",
    "transformer_varient": "transformer",
    "pretrained_adapter_path": "adapter",
    "transp_vae_path": "decoder",
}
MERGED = ("pretrained_lora_dir", "artplus_lora_dir")  # Frozen LoRAs, which become `base.loras`.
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
# The options of `decompose` replace these keys.
BATCH = ("source_size", "data_dir", "image_dir", "test_jsonl", "save_dir", "start_idx", "end_idx")


def load_original(
    config: PathLike | Mapping[str, Any],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    offload: bool = False,
) -> LayeredFlux:
    """Load a CLD or SynLayers model directly from its own files, with all LoRAs merged.

    Args:
        config: An `infer.yaml`, or a mapping with its keys.
        device: The device to put the model on.
        dtype: The dtype of the frozen weights.
        offload: Keep the blocks and the text encoders in CPU memory, and move each to `device` as it runs.

    Returns:
        The model, frozen and in eval mode.

    Raises:
        FileNotFoundError: If the config file does not exist.
        UserError: If a required key is missing, or a weight file is missing or does not fit the others.
    """
    with torch.random.fork_rng(devices=[]):
        return flux_model(*translate(config), torch.device(device), dtype, offload)


def translate(config: PathLike | Mapping[str, Any]) -> tuple[TrainConfig, FineTuneWeights]:
    """Return our config and the trained weights. A relative path is tried beside the file, then in the cwd."""
    if isinstance(config, Mapping):
        values, origin, roots = config, "the config", [Path()]
    else:
        values, origin, roots = load_config(config), str(config), [Path(config).parent, Path()]
    values = {key: value for key, value in values.items() if value not in (None, "", "None")}
    known = [*BASE, *MERGED, *TRAINED, *SETTINGS, *BATCH, *UNREAD, "max_layer_num"]
    if missing := [key for key in REQUIRED if key not in values]:
        raise UserError(f"{origin} does not set {missing[0]}")
    for key in (key for key in values if key not in known):
        log.warning("%s: the key %s is not used; %s", origin, key, suggestion(str(key), known))

    def path(key: str) -> Path:
        for root in roots:
            found = root / Path(str(values[key])).expanduser()
            if found.exists():
                return found.absolute()
        raise UserError(f"{origin}: {key}={values[key]} does not exist; it must be a local copy")

    base: dict[str, Any] = {name: str(path(key)) for key, name in BASE.items() if key in values}
    base["loras"] = [str(path(key)) for key in MERGED if key in values]
    backbone, adapter = (read_lora(path(key)) if key in values else {} for key in TRAINED[:2])
    layer_path = path("layer_ckpt")
    layer_pe = read_layer_pe(layer_path / LAYER_PE if layer_path.is_dir() else layer_path)
    slots = layer_pe.shape[1]
    if str(values.get("max_layer_num", slots)) != str(slots):
        raise UserError(f"{origin}: max_layer_num is {values['max_layer_num']}, but its {LAYER_PE} has {slots} slots")
    ours = {key: values[name] for name, key in SETTINGS.items() if name in values}
    ours |= {"base": base, "model.slots": slots}
    if backbone or adapter:
        first = next(iter((backbone or adapter).values()))
        ours["lora"] = {"rank": len(first.a), "alpha": len(first.a) * first.scale}
    return train_config("cld", ours), FineTuneWeights(backbone, adapter, layer_pe)
