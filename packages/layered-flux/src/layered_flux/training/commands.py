"""`train`."""

from dataclasses import replace
from typing import Any

from layered_flux.configure import refuse_idle_for_codec, train_config, with_absolute_paths
from layered_flux.sources import open_data
from layered_flux.stored import PACKAGE
from layered_flux.training.trainer import LayerTrainer
from trainkeel.factories import PYTHON_OBJECT
from trainkeel.files import PathLike, check_output
from trainkeel.keys import Overrides, Sources, named_keys, refuse_idle
from trainkeel.loop import fit
from trainkeel.stored import refuse_other_run
from trainkeel.torch import Runtime


def train(
    out: PathLike, *, preset: str | None = None, config: Sources = (), overrides: Overrides = (), data: object = None
) -> dict[str, Any]:
    """Train in the folder `out`, or continue the run there, and return its results.

    Args:
        config: One or more YAML files, mappings or `TrainConfig`s; later ones win.
        overrides: Such as `["run.steps=100"]` or `{"run.steps": 100}`.
        data: Replaces `data.source`: a sequence of `Design`s.
    """
    settings = with_absolute_paths(train_config(preset, config, overrides))
    if data is not None:
        settings = replace(settings, data=replace(settings.data, source=PYTHON_OBJECT))
    if settings.data.source:
        refuse_idle(named_keys(overrides), ["synth"], "when data.source is set")
    refuse_idle_for_codec(named_keys(overrides), settings)
    refuse_other_run(check_output(out, folder=True), PACKAGE)
    trainer = LayerTrainer(settings, *open_data(settings, data), Runtime(settings.run))
    return fit(trainer, trainer.config, out)
