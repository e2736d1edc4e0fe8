"""The original's checkpoints, as models and as exports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lsgm_utils.config import PATH_KEYS, PriorTrainConfig, TrainConfig
from lsgm_utils.models.building import build_prior, build_sde, build_vae
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.original.arguments import SDE_FIELDS, data_keys, field, prior_keys, vae_keys
from lsgm_utils.stored import NO_DATA, PARTS, describe
from trainkeel.checkpoints import write_export
from trainkeel.commands import Weights
from trainkeel.config import Overrides, absolute_paths, load_config, named_keys, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, refuse_url
from trainkeel.torch import read_torch

IMPORT_KEYS = ("data.", "eval.", "likelihood.", "sampling.")
OUR_BUFFERS = ("prior.active", "prior.mean", "prior.std")  # The original saves no mask, and does not standardise.


def load_original(path: PathLike, *, ema: bool = True) -> LSGM:
    """A checkpoint of the original, in eval mode on the CPU. `ema=False` takes the prior's raw weights, if any."""
    return _convert(Path(refuse_url(path)).expanduser(), ema, ())[0]


def import_original(path: PathLike, out: PathLike, *, weights: Weights = "auto", overrides: Overrides = ()) -> Path:
    """Write a checkpoint of the original as an export in the folder `out`.

    Args:
        overrides: Of the `data.`, `eval.`, `likelihood.` and `sampling.` keys, such as `data.source`.
    """
    if idle := sorted(key for key in named_keys(overrides) if not key.startswith(IMPORT_KEYS)):
        raise UserError(f"{idle[0]} cannot change in this command; only {', '.join(IMPORT_KEYS)} can")
    check_output(out, folder=True, inputs=[path])
    model, config, used, step = _convert(Path(refuse_url(path)).expanduser(), weights != "raw", overrides)
    if weights not in ("auto", used):
        raise UserError(f"{path} holds only {used} weights; leave out --weights")
    state = {part: network for part in PARTS if (network := getattr(model, part)) is not None}
    info = describe(model, weights=used)
    return write_export(out, state, step=step, config=to_dict(absolute_paths(config, PATH_KEYS)), info=info)


def _convert(path: Path, ema: bool, overrides: Overrides) -> tuple[LSGM, TrainConfig | PriorTrainConfig, str, int]:
    """The model, its config, which weights it has, and its step."""
    saved = _read(path)
    try:
        args, weights = saved["args"], _tensors(saved["vae_state_dict"], "vae.")
        vae, data = load_config(VAEConfig, vae_keys(args)), data_keys(args)
        shape = data["channels"], data["image_size"], data["image_size"]
        keys: dict[str, Any] = {"data": data | {"source": NO_DATA, "intensity_range": (0, 255)}, "model": vae}
        used = "raw"
        if "dae_state_dict" in saved:
            prior, used = _prior_weights(saved, ema)
            solver = {"ode_eps": getattr(args, "eval_ode_eps", 1e-5), "tol": getattr(args, "eval_ode_solver_tol", 1e-5)}
            keys |= {"model": prior_keys(args), "sde": {name: field(args, name) for name in SDE_FIELDS}}
            keys |= {"sampling": solver, "likelihood": solver}
            weights |= prior
        if args.dataset == "celeba_256":  # As its samples were published.
            keys |= {"sampling.batch_statistics": True, "eval.batch_size": 16}
        config: Any = load_config(PriorTrainConfig if "sde" in keys else TrainConfig, keys, overrides=overrides)

        def build() -> LSGM:
            first = build_vae(vae, shape)
            second = build_prior(config.model, build_sde(config.sde), first.modelled_shape) if "sde" in keys else None
            return LSGM(first, second, config.sampling, config.likelihood).eval()

        with torch.device("meta"):  # Sizes that the weights do not bear out must not take memory.
            _require_fit(build().state_dict(), weights)
        with torch.random.fork_rng(devices=[]):
            model = build()
    except (UserError, NotImplementedError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: {error}") from error
    model.load_state_dict(weights, strict=False)
    return model, config, used, step if isinstance(step := saved.get("global_step"), int) else 0


def _read(path: Path) -> Mapping[str, Any]:
    scalar = np.float64(0).__reduce__()[0]  # NumPy 2 moved it, and files may name it in either place.
    names = ((scalar, f"numpy.{place}.multiarray.scalar") for place in ("core", "_core"))
    saved = read_torch(path, [np.dtype, np.dtypes.Float64DType, *names])
    if not isinstance(saved, Mapping) or not {"args", "vae_state_dict"} <= saved.keys():
        raise UserError(f"{path} is not a checkpoint of LSGM: it lacks args or vae_state_dict")
    return saved


def _tensors(state: object, prefix: str) -> dict[str, Tensor]:
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise UserError("a state dict holds other things than tensors")
    return {f"{prefix}{name}": x for name, x in state.items() if not str(name).endswith(".weight_normalized")}


def _prior_weights(saved: Mapping[str, Any], ema: bool) -> tuple[dict[str, Tensor], str]:
    """Beside an optimizer the weights are raw, and its state has their averages; without one they are averages."""
    weights, used = _tensors(saved["dae_state_dict"], ""), "raw" if "dae_optimizer" in saved else "ema"
    if ema and used == "raw":
        state = dict(saved["dae_optimizer"]).get("state", {})
        averages = {name: state[i]["ema"] for i, name in enumerate(weights) if i in state and "ema" in state[i]}
        weights, used = weights | _tensors(averages, ""), "ema" if averages else "raw"
    return {("prior." if name == "mixing_logit" else "prior.network.") + name: x for name, x in weights.items()}, used


def _require_fit(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    for name in (name for name in [*own, *weights] if name not in OUR_BUFFERS):
        shapes = [list(tensors[name].shape) if name in tensors else "nothing" for tensors in (weights, own)]
        if shapes[0] != shapes[1]:
            raise UserError(f"its weights do not fit its args: {name} is {shapes[0]}, and they call for {shapes[1]}")
