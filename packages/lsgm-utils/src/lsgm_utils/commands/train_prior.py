"""The `train-prior` command: stage 2, which trains the score-based prior."""

from typing import Any

from lsgm_utils.config import PATH_KEYS, refuse_idle_keys
from lsgm_utils.models.building import Networks, own_network
from lsgm_utils.stored import PACKAGE
from lsgm_utils.training.origin import add_conditions, note_batch_size, open_origin, resolve_request, saved_value
from lsgm_utils.training.prior_stage import PriorStage
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, named_keys
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, run_identity


@restores_settings
def train_prior(
    source: object,
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    conditions: object = None,
    networks: Networks = None,
    allow_code: bool = False,
) -> dict[str, Any]:
    """Train a score-based prior in the folder `out`, or continue the run that is there.

    Args:
        source: Where the latents come from. This is a VAE's run or export; an external autoencoder (a diffusers
            folder, a `module:factory`, a module with `encode` and `decode`, or an (encoder, decoder) pair); or the
            latents themselves (an .npy or .npz file, an array or a tensor). None takes the source that the config
            names, or the copy that a continued run holds.
        out: The run folder.
        preset: The name of a preset. If no `config` is given, it defaults to the preset that trained the VAE.
        config: One or more YAML files, mappings or `PriorTrainConfig`s. Later ones override earlier ones.
        overrides: Single keys, applied last, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: An array or a dataset of images to train on, in place of `data.source`.
        conditions: An array or a tensor with a row for each example, in place of `conditions.source`.
        networks: `{"prior": module}` replaces `model.backbone`. If the VAE was trained with your own networks,
            "vae" is an (encoder, decoder) pair of the same architecture.
        allow_code: Whether to import a `module:factory` that the VAE names as its backbone or its data.

    Returns:
        The run's results, which are also written to `out`.

    Raises:
        UserError: If the source, the config or the data is invalid, or `out` holds a different run.
    """
    settings: dict[str, Any] = {"preset": preset, "config": config, "overrides": overrides}
    trainer = build_trainer(
        source, out, **settings, data=data, conditions=conditions, networks=networks, allow_code=allow_code
    )
    return fit(trainer, trainer.config, out)


def build_trainer(
    source: object,
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    conditions: object = None,
    networks: Networks = None,
    allow_code: bool = False,
) -> PriorStage:
    """Check the arguments, which are those of `train_prior`, and return the trainer without training it."""
    refuse_other_run(out, PACKAGE, stage=2)
    request = resolve_request(source, out, preset, config, overrides, allow_code, own_data=data is not None)
    check_run_folder(out, request.config, PATH_KEYS, data, source, request.config.autoencoder.source)
    runtime = command_runtime(request.config.run)
    origin = open_origin(request, data, own_network(networks, "vae"), run_identity(out))
    origin = add_conditions(origin, conditions)
    sigma2_max = saved_value(out, "config.sde.sigma2_max") or "auto"
    trainer = PriorStage(origin, runtime, own_network(networks, "prior"), request.preset, sigma2_max)
    refuse_idle_keys(named_keys(overrides), trainer.config)
    note_batch_size(request, overrides)
    return trainer
