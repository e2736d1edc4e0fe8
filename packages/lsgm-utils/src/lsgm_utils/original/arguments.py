"""Translating the original's command-line arguments, as its checkpoints store them, to config keys."""

import dataclasses
from typing import Any

import torch
from torch import nn

from lsgm_utils.config import NO_DATA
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
    """Return one of the original's arguments, or its default if old checkpoints lack it. Lists are copied."""
    if not hasattr(args, name) and name not in LATE_FIELDS:
        raise UserError(f"the arguments lack {name}")
    value = getattr(args, name, LATE_FIELDS.get(name))
    return list(value) if isinstance(value, list) else value


def override_architecture_fields(args: Any, stored_args: Any, logging: Any) -> None:
    """Copy the arguments that define the VAE's architecture from a checkpoint's arguments.

    Args:
        args: The arguments to change in place.
        stored_args: The arguments that a checkpoint holds.
        logging: An object whose `info` method is told of each change.

    Raises:
        UserError: If `stored_args` lacks one of the fields. `args` is then unchanged.
    """
    stored = {name: field(stored_args, name) for name in (*NVAE_FIELDS, *VAE_FIELDS, "num_postprocess_blocks")}
    for name, value in stored.items():
        if not hasattr(args, name) or getattr(args, name) != value:
            logging.info("Setting %s from the loaded checkpoint: %s", name, value)
            setattr(args, name, value)


def config_keys(args: Any, has_prior: bool) -> dict[str, Any]:
    """Return the keys of a `PriorTrainConfig` if the checkpoint has a prior, and otherwise of a `TrainConfig`."""
    dataset = str(field(args, "dataset"))
    side, channels = (28, 1) if dataset in DIGITS else (get_input_size(dataset), 3)
    data = {"source": NO_DATA, "image_size": side, "channels": channels, "intensity_range": (0, 255)}
    keys: dict[str, Any] = {"data": data, "model": prior_keys(args) if has_prior else vae_keys(args)}
    if has_prior:
        solver = {"ode_eps": getattr(args, "eval_ode_eps", 1e-5), "tol": getattr(args, "eval_ode_solver_tol", 1e-5)}
        keys |= {"sde": {name: field(args, name) for name in SDE_FIELDS}, "sampling": solver, "likelihood": solver}
    if dataset == "celeba_256":  # Its published samples were drawn with these settings.
        keys |= {"sampling.batch_statistics": True, "eval.batch_size": 16}
    return keys


def vae_keys(args: Any) -> dict[str, Any]:
    """Return the `model.` keys of stage 1."""
    if field(args, "num_postprocess_blocks") != field(args, "num_preprocess_blocks"):
        raise UserError("num_postprocess_blocks differs from num_preprocess_blocks, so the output has another size")
    keys = {name: field(args, name) for name in VAE_FIELDS}
    nvae = {name: field(args, name) for name in NVAE_FIELDS}
    return keys | {"backbone": "nvae", "padding": 2 if field(args, "dataset") in DIGITS else 0, "nvae": nvae}


def prior_keys(args: Any) -> dict[str, Any]:
    """Return the `model.` keys of stage 2."""
    arch = field(args, "dae_arch")
    if arch != "ncsnpp":
        raise NotImplementedError(f"unknown dae_arch {arch!r}; only ncsnpp is built")
    for name in ("progressive", "progressive_input"):
        if (value := getattr(args, name, "none")) != "none":
            raise UserError(f"{name}={value} was not published and is not built; only none is")
    levels = field(args, "num_scales_dae")
    widths = get_channel_multiplier(field(args, "dataset"), levels)
    if len(widths) < levels:
        raise UserError(f"num_scales_dae={levels}: the prior for {args.dataset} has at most {len(widths)} levels")
    return {name: field(args, name) for name in PRIOR_FIELDS} | {
        "backbone": arch,
        "num_channels": field(args, "num_channels_dae"),
        "num_blocks": field(args, "num_cell_per_scale_dae"),
        "channel_mult": widths[:levels],
        "mixed_prediction": getattr(args, "mixed_prediction", True),
    }


def get_dae_model(args: Any, num_input_channels: int) -> nn.Module:
    """Build the original's NCSN++ from its command-line arguments.

    Args:
        args: The original's arguments, such as those that a checkpoint holds.
        num_input_channels: The number of channels of the latents.

    Returns:
        A network of (x, t) with the original's state dict. It holds `mixing_logit`, but leaves the mixing to
        `get_mixed_prediction`.

    Raises:
        NotImplementedError: If the architecture or the data set is unknown.
        UserError: If an argument is missing or asks for a variant that is not built.
    """
    config = load_config(PriorConfig, prior_keys(args))
    halvings = field(args, "num_preprocess_blocks") + field(args, "num_latent_scales") - 1
    model = NCSNpp(config, num_input_channels, get_input_size(args.dataset) >> halvings)
    logit = torch.full((1, num_input_channels, 1, 1), config.mixing_logit_init)
    model.mixed_prediction = config.mixed_prediction  # type: ignore[assignment]
    model.register_parameter("mixing_logit", nn.Parameter(logit) if config.mixed_prediction else None)
    return model
