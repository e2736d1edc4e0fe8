"""The `train` command."""

from dataclasses import replace
from typing import Any

from layered_flux.config import TrainConfig, input_paths, refuse_idle_for_codec, train_config, with_absolute_paths
from layered_flux.data.sources import open_data
from layered_flux.stored import PACKAGE
from trainkeel.commands import PYTHON_OBJECT, refuse_other_run
from trainkeel.config import Overrides, Sources, named_keys, refuse_idle
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.training import fit


@restores_settings
def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> dict[str, Any]:
    """Train a model, or continue the run that is already in `out`.

    Args:
        out: The run's folder.
        preset: The name of a preset to start from.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Applied last, such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: A sequence of `Design`s to use instead of `data.source`.

    Returns:
        The run's results, which include its last `metrics`.

    Raises:
        UserError: If the config or the data is invalid, or `out` holds a different run.
    """
    trainer = build_trainer(out, preset=preset, config=config, overrides=overrides, data=data)
    return fit(trainer, trainer.config, out)


def build_trainer(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> Any:
    """Check the arguments of `train`, and return its trainer without training it or writing anything."""
    settings = with_absolute_paths(train_config(preset, config, overrides))
    if data is not None:
        settings = replace(settings, data=replace(settings.data, source=PYTHON_OBJECT))
    if settings.data.source and not settings.poster.generated:
        refuse_idle(named_keys(overrides), ["synth"], "when data.source is set")
    if not settings.data.source:
        refuse_idle(named_keys(overrides), ["poster.generated"], "without data.source")
    refuse_idle_for_codec(named_keys(overrides), settings)
    refuse_other_run(check_output(out, folder=True, inputs=input_paths(settings)), PACKAGE)
    return _trainer_class(settings)(settings, *open_data(settings, data), command_runtime(settings.run))


def _trainer_class(config: TrainConfig) -> Any:
    # The imports are local because FLUX's libraries take seconds to load, and the poster splitter needs none of them.
    if config.model.codec == "poster":
        from layered_flux.training.poster.trainer import PosterTrainer

        return PosterTrainer
    from layered_flux.training.trainer import LayerTrainer

    return LayerTrainer
