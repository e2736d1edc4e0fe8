"""From the original's command-line arguments, as its checkpoints store them, to our config keys."""

import dataclasses
from typing import Any

import torch
from torch import nn

from lsgm_utils.models.config import NVAEConfig, PriorConfig
from lsgm_utils.models.ncsnpp import NCSNpp
from lsgm_utils.original.named_data import DIGITS, get_channel_multiplier, get_input_size
from trainkeel.config import load_config
from trainkeel.errors import UserError

LATE_FIELDS = {"num_x_bits": 8, "channel_mult": [1, 2], "mixing_logit_init": -3.0}  # Old checkpoints lack them.
NVAE_FIELDS = tuple(field.name for field in dataclasses.fields(NVAEConfig))
VAE_FIELDS = ("decoder_dist", "num_x_bits", "log_sig_q_scale")
SDE_FIELDS = ("sde_type", "beta_start", "beta_end", "sigma2_min", "sigma2_max", "sigma2_0")
PRIOR_FIELDS = ("fir", "dropout", "embedding_type", "embedding_dim", "embedding_scale", "mixing_logit_init")


def field(args: Any, name: str) -> Any:
    if not hasattr(args, name) and name not in LATE_FIELDS:
        raise UserError(f"the arguments lack {name}")
    value = getattr(args, name, LATE_FIELDS.get(name))
    return list(value) if isinstance(value, list) else value


def override_architecture_fields(args: Any, stored_args: Any, logging: Any) -> None:
    """Give `args` the VAE's architecture from `stored_args`, and tell `logging` of each change."""
    for name, value in {
        name: field(stored_args, name) for name in (*NVAE_FIELDS, *VAE_FIELDS, "num_postprocess_blocks")
    }.items():
        if not hasattr(args, name) or getattr(args, name) != value:
            logging.info("Setting %s from the loaded checkpoint: %s", name, value)
            setattr(args, name, value)


def data_keys(args: Any) -> dict[str, Any]:
    dataset = str(field(args, "dataset"))
    return (
        {"image_size": 28, "channels": 1}
        if dataset in DIGITS
        else {"image_size": get_input_size(dataset), "channels": 3}
    )


def vae_keys(args: Any) -> dict[str, Any]:
    if field(args, "num_postprocess_blocks") != field(args, "num_preprocess_blocks"):
        raise UserError("num_postprocess_blocks differs from num_preprocess_blocks, so the output has another size")
    keys = {name: field(args, name) for name in VAE_FIELDS}
    nvae = {name: field(args, name) for name in NVAE_FIELDS}
    return keys | {"backbone": "nvae", "padding": 2 * (field(args, "dataset") in DIGITS), "nvae": nvae}


def prior_keys(args: Any) -> dict[str, Any]:
    if (arch := field(args, "dae_arch")) != "ncsnpp":
        raise NotImplementedError(f"unknown dae_arch {arch!r}; only ncsnpp is built")
    for name in ("progressive", "progressive_input"):
        if (value := getattr(args, name, "none")) != "none":
            raise UserError(f"{name}={value} was not published and is not built; only none is")
    levels = field(args, "num_scales_dae")
    if len(widths := get_channel_multiplier(field(args, "dataset"), levels)) < levels:
        raise UserError(f"num_scales_dae={levels}: the prior for {args.dataset} has at most {len(widths)} levels")
    return {name: field(args, name) for name in PRIOR_FIELDS} | {
        "backbone": arch,
        "num_channels": field(args, "num_channels_dae"),
        "num_blocks": field(args, "num_cell_per_scale_dae"),
        "channel_mult": widths[:levels],
        "mixed_prediction": getattr(args, "mixed_prediction", True),
    }


def get_dae_model(args: Any, num_input_channels: int) -> nn.Module:
    """The original's NCSN++, with its state dict. Called as (x, t), it leaves mixing to `get_mixed_prediction`."""
    config = load_config(PriorConfig, prior_keys(args))
    halvings = field(args, "num_preprocess_blocks") + field(args, "num_latent_scales") - 1
    model: Any = NCSNpp(config, num_input_channels, get_input_size(args.dataset) >> halvings)
    logit = torch.full((1, num_input_channels, 1, 1), config.mixing_logit_init)
    model.mixed_prediction = config.mixed_prediction
    model.mixing_logit = nn.Parameter(logit) if config.mixed_prediction else None
    network: nn.Module = model
    return network
