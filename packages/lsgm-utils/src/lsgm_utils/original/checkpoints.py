"""Reading the original's checkpoints as models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.config import PriorTrainConfig, TrainConfig
from lsgm_utils.models.building import build_prior, build_sde, build_vae
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.original.arguments import config_keys, vae_keys
from trainkeel.config import Overrides, load_config
from trainkeel.errors import UserError
from trainkeel.io import PathLike, refuse_url
from trainkeel.torch import read_torch

OUR_BUFFERS = ("prior.active", "prior.mean", "prior.std")  # The original saves no mask, and does not standardise.


def load_original(path: PathLike, *, ema: bool = True) -> LSGM:
    """Load a checkpoint of NVlabs/LSGM.

    Args:
        path: The checkpoint, such as checkpoint.pt or checkpoint_fid.pt.
        ema: Whether to prefer the prior's EMA weights to its raw ones, if the file holds both.

    Returns:
        The model, in eval mode on the CPU.

    Raises:
        UserError: If the file is no such checkpoint, or holds objects that are unsafe to load.
    """
    return convert(path, ema, ())[0]


def convert(path: PathLike, ema: bool, overrides: Overrides) -> tuple[LSGM, TrainConfig | PriorTrainConfig, str, int]:
    """Return a checkpoint's model, its config, which weights it has ("ema" or "raw"), and its step."""
    path = Path(refuse_url(path)).expanduser()
    saved = read_checkpoint(path)
    has_prior = "dae_state_dict" in saved
    try:
        weights = _tensors(saved["vae_state_dict"], "vae.")
        vae_config = load_config(VAEConfig, vae_keys(saved["args"]))
        keys = config_keys(saved["args"], has_prior)
        shape = keys["data"]["channels"], keys["data"]["image_size"], keys["data"]["image_size"]
        prior_weights, used = _prior_weights(saved, ema) if has_prior else ({}, "raw")
        weights |= prior_weights
        config: Any = load_config(PriorTrainConfig if has_prior else TrainConfig, keys, overrides=overrides)

        def build() -> LSGM:
            vae = build_vae(vae_config, shape)
            prior = build_prior(config.model, build_sde(config.sde), vae.modelled_shape) if has_prior else None
            return LSGM(vae, prior, config.sampling, config.likelihood).eval()

        with torch.device("meta"):  # The file's arguments may claim huge sizes, so check them before allocating.
            _require_fit(build().state_dict(), weights)
        with torch.random.fork_rng(devices=[]):
            model = build()
    except (UserError, NotImplementedError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: {error}") from error
    model.load_state_dict(weights, strict=False)
    step = saved.get("global_step")
    return model, config, used, step if isinstance(step, int) else 0


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Unpickle a checkpoint, allowing only tensors, `argparse.Namespace` and NumPy scalars."""
    scalar = np.float64(0).__reduce__()[0]  # NumPy 2 moved it, and files may name it in either place.
    names = ((scalar, f"numpy.{place}.multiarray.scalar") for place in ("core", "_core"))
    saved = read_torch(path, [np.dtype, np.dtypes.Float64DType, *names])
    if not isinstance(saved, Mapping) or not {"args", "vae_state_dict"} <= saved.keys():
        raise UserError(f"{path} is not a checkpoint of LSGM: it lacks args or vae_state_dict")
    return saved


def _tensors(state: object, prefix: str) -> dict[str, Tensor]:
    """Return a state dict with prefixed names, and without the normalised kernels that the original caches."""
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise UserError("a state dict holds other things than tensors")
    return {f"{prefix}{name}": x for name, x in state.items() if not str(name).endswith(".weight_normalized")}


def _prior_weights(saved: Mapping[str, Any], ema: bool) -> tuple[dict[str, Tensor], str]:
    """Return the prior's weights under our names, and whether they are "ema" or "raw".

    In a file with an optimizer, the state dict is raw and the optimizer's state holds the EMA, by position. In a file
    without one, the state dict is the EMA.
    """
    weights = _tensors(saved["dae_state_dict"], "")
    used = "raw" if "dae_optimizer" in saved else "ema"
    if ema and used == "raw":
        state = dict(saved["dae_optimizer"]).get("state", {})
        averages = {name: state[i]["ema"] for i, name in enumerate(weights) if i in state and "ema" in state[i]}
        weights |= _tensors(averages, "")
        used = "ema" if averages else "raw"
    return {("prior." if name == "mixing_logit" else "prior.network.") + name: x for name, x in weights.items()}, used


def _require_fit(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Refuse weights whose names or shapes differ from those of the model's `own` state dict."""
    for name in [*own, *weights]:
        found, expected = (list(tensors[name].shape) if name in tensors else "nothing" for tensors in (weights, own))
        if found != expected and name not in OUR_BUFFERS:
            raise UserError(f"its weights do not fit its args: {name} is {found}, and they call for {expected}")
