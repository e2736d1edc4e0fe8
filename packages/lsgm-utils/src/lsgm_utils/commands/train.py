"""The `train` command: stage 1, which trains the VAE."""

from typing import Any

from lsgm_utils.config import PATH_KEYS, PRESETS, refuse_idle_keys, train_config
from lsgm_utils.models.building import Networks, own_network
from lsgm_utils.original.data_files import read_data
from lsgm_utils.stored import PACKAGE
from lsgm_utils.training.vae_stage import VAEStage
from trainkeel.commands import refuse_other_run
from trainkeel.config import Overrides, Sources, absolute_paths, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.training import fit
from trainkeel.vision.commands import check_run_folder, run_identity
from trainkeel.vision.data import open_run_data


@restores_settings
def train(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    networks: Networks = None,
) -> dict[str, Any]:
    """Train a VAE in the folder `out`, or continue the run that is there.

    Args:
        out: The run folder.
        preset: The name of a preset, such as `tiny` or `cpu`.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones override earlier ones and the preset.
        overrides: Single keys, applied last, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: An array or a dataset to train on, in place of `data.source`.
        networks: `{"vae": (encoder, decoder)}` replaces `model.backbone`. The modules are trained in place.

    Returns:
        The run's results, which are also written to `out`.

    Raises:
        UserError: If the config or the data is invalid, or `out` holds a different run.

    Example:
        >>> results = train("vae", preset="tiny", overrides=["run.steps=2"])
        >>> results["step"]
        2
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, data=data, networks=networks)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike,
    *,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    data: object = None,
    networks: Networks = None,
) -> VAEStage:
    """Check the arguments, which are those of `train`, and return the trainer without training it."""
    settings = absolute_paths(train_config(preset, config, overrides), PATH_KEYS)
    if own_network(networks, "prior") is not None:
        raise UserError("networks: a prior is trained by train_prior")
    if preset and not any(PRESETS.layers(preset, "train")):
        raise UserError(f"the preset {preset} trains no VAE; it is for train-prior")
    refuse_other_run(out, PACKAGE, stage=1)
    check_run_folder(out, settings, PATH_KEYS, data)
    runtime = command_runtime(settings.run)
    images = open_run_data(settings.data, data, read_data, run_identity(out))
    trainer = VAEStage(settings, images, runtime, own_network(networks, "vae"), preset)
    refuse_idle_keys(named_keys(overrides), trainer.config)
    return trainer
