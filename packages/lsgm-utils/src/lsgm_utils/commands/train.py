"""`train` and `train-prior`."""

from typing import Any

from lsgm_utils.configure import PATH_KEYS, refuse_idle_keys, train_config
from lsgm_utils.models.building import Networks, own_network
from lsgm_utils.stored import PACKAGE, read_data
from lsgm_utils.training.origin import open_origin, resolve_request, saved_key
from lsgm_utils.training.prior_stage import PriorStage
from lsgm_utils.training.vae_stage import VAEStage
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, absolute_paths, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import Runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, run_identity
from trainkeel.vision.data import open_run_data


def train(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    networks: Networks = None,
) -> dict[str, Any]:
    """Train a VAE in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Replaces `data.source`: an array or a dataset.
        networks: `{"vae": (encoder, decoder)}` replaces `model.backbone`. They are trained in place.
    """
    settings = absolute_paths(train_config(preset, config, overrides), PATH_KEYS)
    if own_network(networks, "prior") is not None:
        raise UserError("networks: a prior is trained by train_prior")
    refuse_other_run(out, PACKAGE, stage=1)
    check_run_folder(out, settings, PATH_KEYS, data)
    runtime, own = Runtime(settings.run), own_network(networks, "vae")
    stage = VAEStage(settings, open_run_data(settings.data, data, read_data, run_identity(out)), runtime, own, preset)
    refuse_idle_keys(named_keys(overrides), stage.config)
    return fit(stage, stage.config, out)


def train_prior(
    source: object,
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    networks: Networks = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Train a score-based prior in `out`; the rest is as for `train`.

    Args:
        source: A VAE's run or export; an outside autoencoder (a diffusers folder, a `module:factory`, a module with
            `encode` and `decode`, or an (encoder, decoder) pair); or latents (an .npy or .npz file, an array or a
            tensor). None takes the config's, or the copy that a continued run holds.
        preset: By default the VAE's, if no `config` is given.
        networks: `{"prior": module}` replaces `model.backbone`; "vae" is a pair like the one that trained the VAE.
        allow_code: Import the `module:factory` that the VAE names as its backbone or its data.
    """
    refuse_other_run(out, PACKAGE, stage=2)
    request = resolve_request(source, out, preset, config, overrides, data is not None, allow_code)
    check_run_folder(out, request.config, PATH_KEYS, data, source, request.config.autoencoder.source)
    runtime = Runtime(request.config.run)
    origin = open_origin(request, data, own_network(networks, "vae"), run_identity(out))
    sigma2_max = saved_key(out, "sde", "sigma2_max") or "auto"
    stage = PriorStage(origin, runtime, own_network(networks, "prior"), request.preset, sigma2_max)
    refuse_idle_keys(named_keys(overrides), stage.config)
    return fit(stage, stage.config, out)
